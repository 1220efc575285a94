"""Makes the hashes by which `--split-fractions` divides rows, a column at a time.

The hashed text of a row is `str(sorted(row.items()))`, as Python 3.11 writes it, and that of a
split key is `_key_text`. Changing either would move rows between splits. Arrow writes the values
whose text is plain, and Python the others.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.formats import record_arrays, row_writers
from shardwright.formats.row_writers import Kind, Node
from shardwright.schema import batches, splits
from shardwright.schema.arrow import LIST_TYPES
from shardwright.schema.stable_repr import as_on_python_3_11
from shardwright.sources.table.row_batch import RowBatch, has_exact_values

_TEXT = (pa.string(), pa.large_string())
_UNESCAPED = bytes(code for code in range(32, 127) if code not in b"'\\")
# In this range Arrow and Python both write a fraction without an exponent.
_MIN_PLAIN, _MAX_PLAIN = 1e-4, 1e9


class _Piece(NamedTuple):
    """A part of the text of each row: a constant, and then a value."""

    before: bytes
    values: pa.LargeBinaryArray


def of_rows(batch: RowBatch) -> np.ndarray:
    """Returns the hash of each whole row."""
    columns = batch.columns
    if columns is None or not columns.num_columns:
        return _of_dicts(batch)
    is_doubtful = _doubtful_rows(columns) if batch.parse else np.zeros(batch.size, bool)
    if is_doubtful.all():
        return _of_dicts(batch)
    pieces, before = [], "["
    for name in sorted(columns.schema.names):
        quote, values = _reprs(batch.column(name))
        [shown] = as_on_python_3_11([repr(name)])
        pieces.append(_Piece(f"{before}({shown}, {quote}".encode(), values))
        before = f"{quote}), "
    nothing = record_arrays.in_buffer(b"", np.zeros(batch.size + 1, np.int64))
    hashes = _hashed([*pieces, _Piece(f"{quote})]".encode(), nothing)])
    if is_doubtful.any():
        hashes[is_doubtful] = _of_dicts(batch.select(np.flatnonzero(is_doubtful)))
    return hashes


def of_keys(batch: RowBatch, name: str, parse: Callable[[str], Any] | None) -> np.ndarray:
    """Returns the hash of each row's split key. `parse` gives the value of a CSV file's cell."""
    column = batch.column(name)
    if column is not None and (pa.types.is_integer(column.type) or column.type in _TEXT):
        if not parse:
            return _hashed([_Piece(b"", _as_texts(column))])
        distinct = column.dictionary_encode(null_encoding="encode")
        values = map(parse, distinct.dictionary.to_pylist())
        return _of_texts(map(_key_text, values))[distinct.indices.to_numpy()]
    return _of_texts(
        map(_key_text, map(parse, batch.values(name)) if parse else batch.values(name))
    )


def are_plain_integers(cells: pa.Array) -> bool:
    """Whether each cell is what `str` makes of an integer."""
    matches = pc.match_substring_regex(cells, "^(?:0|-?[1-9][0-9]{0,14})$")
    return bool(matches.true_count == len(cells))


def _key_text(value: object) -> str:
    if type(value) in (str, int):
        return str(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # 7.0 goes to the same split as 7.
    [text] = as_on_python_3_11([str(value)])  # A list or a dict shows the `repr` of its text.
    return text


def _doubtful_rows(columns: pa.RecordBatch) -> np.ndarray:
    """Flags the rows of JSON whose columns do not say what the line held.

    A null may be a missing key, and a whole number may have been written as an integer.
    """
    return np.logical_or.reduce([_doubtful_values(column) for column in columns.columns])


def _doubtful_values(column: pa.Array) -> np.ndarray:
    if pa.types.is_floating(column.type):
        values = batches.numbers(column)
        return values == np.floor(values)
    is_null = column.is_null().to_numpy(zero_copy_only=False)
    if _is_list(column):
        running = np.append(0, np.cumsum(_doubtful_values(column.flatten())))
        return is_null | (np.diff(running[_item_offsets(column)]) > 0)
    return is_null | (not has_exact_values(column))


def _is_list(column: pa.Array) -> bool:
    return type(column.type) in LIST_TYPES  # A map is a kind of list, and has another text.


def _item_offsets(lists: pa.Array) -> np.ndarray:
    """Returns where each list begins in `lists.flatten()`, which has nothing for a null."""
    return np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0), dtype=np.int64))


def _reprs(column: Any) -> tuple[str, pa.LargeBinaryArray]:
    """Returns the `repr` of each value, as a quote that they all have and what it encloses."""
    of = column.type
    if of in _TEXT:
        return _string_reprs(column.cast(pa.large_string()))
    if pa.types.is_integer(of):
        return "", _as_texts(column)
    if of == pa.bool_():
        return "", _as_texts(pc.if_else(column, "True", "False"))
    if of in (pa.float32(), pa.float64()):
        reals = column.cast(pa.float64())
        sizes = np.abs(batches.numbers(reals))
        is_plain = (sizes >= _MIN_PLAIN) & (sizes < _MAX_PLAIN) & (sizes != np.floor(sizes))
        return "", _with_python_reprs(_as_texts(reals), reals, ~is_plain)
    return "", _list_reprs(column) if _is_list(column) else _python_reprs(column)


def _list_reprs(lists: pa.Array) -> pa.LargeBinaryArray:
    def text(value: str) -> pa.Scalar:
        return pa.scalar(value.encode(), pa.large_binary())

    quote, items = _reprs(lists.flatten())
    offsets = _item_offsets(lists)
    joined = pc.binary_join(
        pa.LargeListArray.from_arrays(offsets, items), text(f"{quote}, {quote}")
    )
    enclosed = pc.binary_join_element_wise(text(f"[{quote}"), joined, text(f"{quote}]"), text(""))
    return _with_python_reprs(enclosed, lists, np.diff(offsets) == 0)


def _string_reprs(strings: pa.Array) -> tuple[str, pa.LargeBinaryArray]:
    """Most strings are only put in quotes. One look at all their bytes finds the exceptions."""
    rest = bytes(row_writers.content(strings)).translate(None, _UNESCAPED).decode(errors="replace")
    escaped = list(filter(_needs_escapes, set(rest))) if _needs_escapes(rest) else []
    if not (escaped or strings.null_count):
        return "'", strings.view(pa.large_binary())
    quote, nothing = (pa.scalar(each, pa.large_string()) for each in ("'", ""))
    quoted = _as_texts(pc.binary_join_element_wise(quote, strings, quote, nothing))
    if not escaped:
        return "", quoted
    pattern = "[{}]".format("".join(rf"\x{{{ord(character):x}}}" for character in escaped))
    is_special = pc.match_substring_regex(strings, pattern).fill_null(False)
    return "", _with_python_reprs(quoted, strings, is_special.to_numpy(zero_copy_only=False))


def _needs_escapes(text: str) -> bool:
    [shown] = as_on_python_3_11([repr(text)])
    return shown != f"'{text}'"


def _as_texts(column: pa.Array) -> pa.LargeBinaryArray:
    return column.cast(pa.large_string()).fill_null("None").view(pa.large_binary())


def _with_python_reprs(
    texts: pa.LargeBinaryArray, column: pa.Array, chosen: np.ndarray
) -> pa.LargeBinaryArray:
    if not chosen.any():
        return texts
    return pc.replace_with_mask(texts, chosen, _python_reprs(column.filter(chosen)))


def _python_reprs(column: pa.Array) -> pa.LargeBinaryArray:
    return _encoded(as_on_python_3_11(map(repr, column.to_pylist())))


def _of_dicts(batch: RowBatch) -> np.ndarray:
    return _of_texts(as_on_python_3_11(str(sorted(row.items())) for row in batch.rows))


def _of_texts(texts: Iterable[str]) -> np.ndarray:
    return _hashed([_Piece(b"", _encoded(texts))])


def _encoded(texts: Iterable[str]) -> pa.LargeBinaryArray:
    return record_arrays.of([text.encode(errors="surrogatepass") for text in texts])


def _hashed(pieces: Sequence[_Piece]) -> np.ndarray:
    """Returns `splits.hash_of` the text of each row."""
    rows = len(pieces[0].values)
    if row_writers.native:
        children = (row_writers.leaf(values)._replace(name=before) for before, values in pieces)
        node = Node(Kind.RECORD, splits.SALT, children=tuple(children))
        return row_writers.numbers("split_hash", node, rows)
    parts = (([before] * rows, values.to_pylist()) for before, values in pieces)
    texts = map(b"".join, zip(*itertools.chain.from_iterable(parts), strict=True))
    return np.fromiter(map(splits.hash_of, texts), np.uint64, rows)
