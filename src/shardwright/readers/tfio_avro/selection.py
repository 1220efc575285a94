"""Follows a key through a column of records, for all of the records at once."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import UsageError
from shardwright.formats.avro import arrays
from shardwright.formats.avro.types import Type
from shardwright.readers.tfio_avro import keys
from shardwright.readers.tfio_avro.keys import Path, Side, Step

# These conversions are lossless.
_WIDER = {"int": (pa.int64(), pa.float64()), "float": (pa.float64(),)}
_TF_NAMES = {pa.float32(): "float32", pa.float64(): "float64", arrays.TEXT: "string"}


@dataclasses.dataclass(frozen=True)
class Selector:
    """Gives values of type `leaf`, in a list for each `[*]` or filter. What is absent is null.

    A key that does not fit the schema raises UsageError, even when there are no records.
    """

    records: pa.Array
    root: Type
    leaf: pa.DataType

    def select(self, path: Path) -> pa.Array:
        return self._follow(self.records, self.root, path, np.arange(len(self.records)))

    def _follow(self, values: pa.Array, of: Type, path: Path, rows: np.ndarray) -> pa.Array:
        """`rows` has the number of the record that each value belongs to."""
        if path and path[0].kind == "branch":
            return self._branch(values, of, path, rows)
        if of.kind == "union":
            return self._any_option(values, of, path, rows)
        if not path:
            return self._leaf(values, of)
        step, rest = path[0], path[1:]
        if of.kind == "record" and step.kind in ("field", "key"):
            member = of.member(step.text)
            if member is None:
                known = ", ".join(each.label for each in of.members)
                raise UsageError(f"there is no field {step.text!r}; there are: {known}")
            return self._follow(arrays.child(values, member.name), member.type, rest, rows)
        if (of.kind, step.kind) == ("array", "index"):
            sizes, index = arrays.lengths(values), int(step.text)
            positions = np.where(index < sizes, arrays.offsets(sizes)[:-1] + index, -1)
            return self._follow(arrays.take(values.flatten(), positions), of.items, rest, rows)
        if (of.kind, step.kind) == ("map", "key"):
            return self._follow(_entry(values, step), of.items, (keys.MAP_VALUE, *rest), rows)
        if of.kind in ("array", "map") and step.kind in ("all", "filter"):
            return self._each(values, of, path, rows)
        raise UsageError(f"{_written(step)} does not apply to the type {of}")

    def _each(self, values: pa.Array, of: Type, path: Path, rows: np.ndarray) -> pa.Array:
        sizes, items = arrays.lengths(values), values.flatten()
        if any(step.sides for step in path):  # Only a filter needs them.
            rows = np.repeat(rows, sizes)
        if path[0].sides:
            if all(side.constant is not None for side in path[0].sides):
                raise UsageError("a filter must name a field")
            left, right = (self._side(side, items, of.items, rows) for side in path[0].sides)
            kept = arrays.as_numpy(pc.equal(left, right).fill_null(False))
            sizes = np.bincount(arrays.owners(sizes)[kept], minlength=len(sizes))
            items, rows = items.filter(kept), rows[kept]
        return arrays.lists(self._follow(items, of.items, path[1:], rows), sizes, values)

    def _side(self, side: Side, items: pa.Array, of: Type, rows: np.ndarray) -> pa.Array:
        if side.constant is not None:
            return pa.scalar(side.constant.encode(), arrays.TEXT)
        texts = dataclasses.replace(self, leaf=arrays.TEXT)
        try:
            if side.from_top:
                return texts.select(side.path).take(rows)
            return texts._follow(items, of, side.path, rows)  # noqa: SLF001
        except UsageError as error:
            raise UsageError(f"a filter compares fields that hold text, and {error}") from error

    def _branch(self, values: pa.Array, of: Type, path: Path, rows: np.ndarray) -> pa.Array:
        name = path[0].text
        if name == "null":
            return self._follow(values.is_null(), Type("boolean"), path[1:], rows)
        found = [pair for pair in arrays.branches(values, of) if name == branch_name(pair[1])]
        if not found:
            raise UsageError(f"the type {of} has no branch :{name}")
        return arrays.merged([self._follow(*pair, path[1:], rows) for pair in found])

    def _any_option(self, values: pa.Array, of: Type, path: Path, rows: np.ndarray) -> pa.Array:
        parts, errors = [], []
        for branch, option in arrays.branches(values, of) or [(values, Type("null"))]:
            try:
                parts.append(self._follow(branch, option, path, rows))
            except UsageError as error:
                if arrays.holds_any(branch):
                    raise arrays.BadValueError(
                        f"it holds the {option} of a union, and {error}. A key can choose one "
                        f"branch, as in :{branch_name(option)}"
                    ) from error
                errors.append(error)
        if not parts:
            raise errors[0]
        return arrays.merged(parts)

    def _leaf(self, values: pa.Array, of: Type) -> pa.Array:
        if of.kind not in arrays.LEAVES:
            more = {"array": "[*] or an index", "map": "['KEY'] or [*].value"}.get(
                of.kind, ".FIELD"
            )
            raise UsageError(f"the key ends at the type {of}: add {more}")
        natural = arrays.LEAVES[of.kind]
        if self.leaf == natural:
            return values
        if of.kind != "null" and self.leaf not in _WIDER.get(of.kind, ()):
            raise UsageError(f"the type {of} reads as {_tf(natural)}, not {_tf(self.leaf)}")
        return values.cast(self.leaf)


def branch_name(option: Type) -> str:
    return option.name or option.kind


def _entry(maps: pa.Array, step: Step) -> pa.Array:
    entries = maps.flatten()
    wanted = pa.scalar(step.text.encode(), arrays.TEXT)
    found = np.flatnonzero(arrays.as_numpy(pc.equal(arrays.child(entries, "key"), wanted)))
    positions = np.full(len(maps), -1)
    # Of two entries with one key, Avro's libraries keep the later.
    np.maximum.at(positions, arrays.owners(arrays.lengths(maps))[found], found)
    return arrays.take(entries, positions)


def _written(step: Step) -> str:
    forms = {"field": ".{}", "key": "['{}']", "filter": "a filter"}
    return forms.get(step.kind, "[{}]").format(step.text)


def _tf(leaf: pa.DataType) -> str:
    return f"tf.{_TF_NAMES.get(leaf, leaf)}"
