"""Makes the 8-byte fingerprints by which duplicate examples are found."""

from __future__ import annotations

import marshal
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from shardwright.schema.field import Example, Field, walk

if TYPE_CHECKING:
    import pyarrow as pa

    from shardwright.formats.row_writers import Node


class Fingerprinter:
    """Hashes the given fields. A row has the same fingerprint alone and in a stored batch."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._content = operator.itemgetter(*(field.name for field in fields))
        self._irregular = [
            field.name
            for field in fields
            if any(part.kind in ("tensor", "bytes", "map") for part in walk([field]))
        ]
        self._takes_columns = all(map(_can_hash_column, walk(fields)))

    def of_example(self, example: Example) -> bytes:
        if self._irregular:
            example = example | {name: _digested(example[name]) for name in self._irregular}
        # Version 2 serializes equal values identically, whichever objects hold them.
        return xxhash.xxh3_64_digest(marshal.dumps(self._content(example), 2))

    def of_batch(self, batch: pa.RecordBatch) -> bytes:
        # Late: only a batch needs pyarrow.
        from shardwright.formats import row_writers
        from shardwright.schema import batch_rows

        if not (row_writers.native and self._takes_columns):
            wanted = batch.select([field.name for field in self._fields])
            return b"".join(map(self.of_example, batch_rows.to_examples(wanted, self._fields)))
        fields = [_sorted(f) if f.name in self._irregular else f for f in self._fields]
        row = row_writers.record(fields, [batch[f.name] for f in fields], _digested_column)
        row = row._replace(kind=row_writers.Kind.TUPLE) if len(fields) > 1 else row.children[0]
        return bytes(row_writers.content(row_writers.write("fingerprint", row, len(batch))))


def _can_hash_column(field: Field) -> bool:
    """A map's keys need sorting, and `_digested_column` finds only a tensor's first size."""
    if field.kind == "tensor":
        return bool(field.shape) and None not in (field.shape or ())[1:]
    return field.kind != "map"


def _digested(value: Any) -> Any:
    """Returns the value with a hash in place of each array or byte string, and with sorted keys."""
    if isinstance(value, np.ndarray):
        return value.shape, xxhash.xxh3_64_intdigest(value.tobytes())
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value)
    if isinstance(value, dict):
        return {key: _digested(value[key]) for key in sorted(value)}
    return list(map(_digested, value)) if isinstance(value, list | tuple) else value


def _digested_column(field: Field, values: pa.Array) -> pa.Array | Node:
    """Does what `_digested` does, for the leaves of a batch."""
    from shardwright.formats import record_arrays
    from shardwright.formats.row_writers import Kind, Node
    from shardwright.schema import batches

    if field.kind == "bytes":  # The hash of a null is never used.
        return Node(Kind.UINT, values=record_arrays.hashes(values))
    if field.kind != "tensor":
        return values
    others = (np.full(len(values), size) for size in (field.shape or ())[1:])
    sizes = tuple(Node(Kind.INT, values=n) for n in (batches.first_sizes(field, values), *others))
    hashes = Node(Kind.UINT, values=record_arrays.hashes(batches.tensor_bytes(values)))
    return Node(Kind.TUPLE, children=(Node(Kind.TUPLE, children=sizes), hashes))


def _sorted(field: Field) -> Field:
    children = sorted(map(_sorted, field.children), key=lambda child: child.name)
    return field.replace(children=tuple(children))
