"""Gathers a user's examples of text and integers into Arrow batches.

A batch is checked, measured and serialized without a Python call for each value, which for a list
of tokens costs more than the tokenizer. Any other example passes through unchanged.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from shardwright.errors import BadInputError
from shardwright.schema import batches
from shardwright.schema.encoding import make_encoder
from shardwright.schema.field import Example, Field
from shardwright.sources.base import Item, Loaded, Loader
from shardwright.storage.input_file import InputFile

_TYPES = {"text": pa.string(), "int": pa.int64()}
# These count the characters and the list elements of the examples, and a few more for each value.
_MIN_BATCH_SIZE, _BATCH_SIZE, _VALUE_SIZE = 2_000, 200_000, 16


class BatchingLoader:
    """Is the `BatchLoader` of any loader. The stored bytes and the errors stay the same."""

    def __init__(self, loader: Loader, fields: Sequence[Field]) -> None:
        self._loader, self._fields = loader, fields
        self._types = {field.name: _plain_type(field) for field in fields}
        self.has_batches = batches.can_hold(fields) and None not in self._types.values()

    def load(self, item: Item, files: Sequence[InputFile]) -> Loaded:
        return self._loader.load(item, files)

    def prefetch(self, item: Item, files: Sequence[InputFile]) -> None:
        for file in files:
            file.prefetch()

    def load_batches(self, item: Item, files: Sequence[InputFile]) -> Iterator[Any]:
        rows: list[Example] = []
        size, names = 0, self._types.keys()
        try:
            for given in self.load(item, files):
                if type(given) is dict and given.keys() == names and (copied := _copy(given)):
                    rows.append(copied[0])
                    if (size := size + copied[1]) < _BATCH_SIZE:
                        continue
                    rest = []
                else:
                    rest = [self._as_single(given)]
                full, rows, full_size, size = rows, [], size, 0
                yield from (*self._gathered(full, full_size), *rest)
        except BadInputError:  # The examples before it are kept, if the rest is skipped.
            yield from self._gathered(rows, size)
            raise
        yield from self._gathered(rows, size)

    def _as_single(self, given: Any) -> Any:
        """The build would take anything but a dict or an error for a batch."""
        if isinstance(given, dict | BadInputError):
            return given
        return dict(given) if isinstance(given, Mapping) else make_encoder(self._fields)(given)

    def _gathered(self, rows: list[Example], size: int) -> Iterable[Any]:
        """Returns one batch or, if Arrow infers any other type than the plain ones, the rows."""
        if size >= _MIN_BATCH_SIZE:
            # The rows' own encoder accepts such a value, or names the fault.
            with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
                columns = {name: pa.array([row[name] for row in rows]) for name in self._types}
                if all(columns[name].type == plain for name, plain in self._types.items()):
                    batch = batches.as_stored(pa.record_batch(columns), self._fields)
                    return rows if batch is None else [batch]
        return rows


def _plain_type(field: Field) -> pa.DataType | None:
    if field.kind != "list":
        return _TYPES.get(field.kind)
    element = _TYPES.get(field.element.kind)
    return None if element is None else pa.list_(element)


def _copy(example: Example) -> tuple[Example, int] | None:
    """Returns a copy, which the generator cannot change, and its size; or None if not plain."""
    copy, size = example.copy(), 0
    for name, value in example.items():
        if type(value) is list:
            copy[name] = value.copy()
        elif type(value) is int:
            value = ""
        elif type(value) is not str:
            return None
        size += _VALUE_SIZE + len(value)
    return copy, size
