"""Reads the examples that an update keeps of a shard, as batches where the fields allow it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardwright.formats.manifest import Shard
from shardwright.readers.view import DatasetView, Selection, Span
from shardwright.schema.field import MEDIA, Field, walk
from shardwright.writer.updating.versions import Parent


def read(parent: Parent, shard: Shard, ranges: Sequence[Sequence[int]]) -> Iterator[Any]:
    """Yields stored examples or stored batches."""
    fields, spans = parent.dataset.fields, [Span(shard, start, stop) for start, stop in ranges]
    selection = Selection(*parent, spans, fields)
    view = DatasetView(selection, range(len(selection)), decodes_media=False)
    return _in_batches(view) if all(map(_is_one_column, fields)) else view.read_all()


def _is_one_column(field: Field) -> bool:
    """Whether a reader's batch holds it as a writer's does, apart from a column of null marks."""
    _, *inner = parts = list(walk([field]))
    is_nested = any(part.kind in ("record", "map", "tensor", *MEDIA) for part in parts)
    return not (is_nested or field.packing or field.omits_null or any(p.nullable for p in inner))


def _in_batches(view: DatasetView) -> Iterator[Any]:
    # Late: only a batch needs pyarrow.
    import pyarrow as pa
    import pyarrow.compute as pc

    from shardwright.readers.record_batches import RecordBatchReader, group_size
    from shardwright.schema import batches

    if not batches.can_hold(view.fields):
        yield from view.read_all()
        return
    reader, size = RecordBatchReader(view), group_size(view, 1)
    for start in range(0, len(view), size):
        indexes = np.arange(start, min(start + size, len(view)))
        given, columns = iter(reader.read(indexes).columns), {}
        for field in view.fields:
            values = next(given)
            null = pa.scalar(None, values.type)
            columns[field.name] = (
                pc.if_else(next(given), null, values) if field.nullable else values
            )
        stored = batches.as_stored(pa.RecordBatch.from_pydict(columns), view.fields)
        yield from view.read_many(indexes) if stored is None else [stored]
