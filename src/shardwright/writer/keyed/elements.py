"""Tells apart the elements of a PCollection: (key, example) pairs, bare rows and Arrow batches."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa

from shardwright.schema.encoding import named_values
from shardwright.sources.table.arrow_columns import Layout

NO_KEY: Any = object()
_BATCH_ROWS, _BATCH_BYTES = 1 << 14, 4 << 20


@dataclasses.dataclass(frozen=True)
class Gathered:
    """Elements that travel as one, since a runner's cost for each would exceed our own."""

    elements: list[Any]


def is_arrow(element: object) -> bool:
    return isinstance(element, pa.RecordBatch | pa.Table)


def batches_of(element: pa.RecordBatch | pa.Table) -> Iterator[pa.RecordBatch]:
    """Yields the rows in batches of a bounded size, without dictionaries, views or extensions."""
    layout = Layout(element.schema)
    for batch in element.to_batches() if isinstance(element, pa.Table) else [element]:
        batch.validate(full=True)  # Arrow's readers do not check that text is UTF-8.
        batch = layout.expand(batch)
        step = max(1, min(_BATCH_ROWS, len(batch) * _BATCH_BYTES // max(1, batch.nbytes)))
        for start in range(0, len(batch), step):
            yield batch.slice(start, step)


def unpack(element: Any, names: Collection[str] | None) -> tuple[Any, Any] | None:
    """Returns the key, which may be `NO_KEY`, and the example. Returns None for anything else.

    Args:
      names: those of the features, if they are known. A NamedTuple of two other names is a pair.
    """
    if type(element) is dict:
        return NO_KEY, element
    values = named_values(element)
    is_pair = isinstance(element, tuple | list) and len(element) == 2
    if is_pair and values is not None:
        is_row = names is None or all(name in names for name in values)
        is_pair = not is_row and named_values(element[1]) is not None
    if is_pair:
        return element[0], element[1]
    return None if values is None else (NO_KEY, values)
