"""Settles a table's fields, from the scan and the user's wishes, and converts rows to them."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright.errors import BadInputError, BuildError, UsageError
from shardwright.schema import notation
from shardwright.schema.encoding import make_value_encoder
from shardwright.schema.field import MEDIA, TEMPORAL, Field, StoredExample, walk
from shardwright.schema.inference import InferredType, to_field
from shardwright.schema.traversal import Converter
from shardwright.sources.table import cells, labels
from shardwright.sources.table.options import TableOptions
from shardwright.terminal import sample_names


@dataclasses.dataclass(frozen=True)
class Conversion:
    """`fields` are what is stored. One that is media and was `found` as text holds a path."""

    fields: tuple[Field, ...]
    found: Mapping[str, InferredType]
    is_csv: bool
    decimal: str | None

    @property
    def path_columns(self) -> list[Field]:
        return [field for field in self.fields if field.kind in MEDIA and self._is_text(field)]

    def converter(self) -> Callable[[Mapping[str, Any]], StoredExample]:
        names, changes = [field.name for field in self.fields], list(map(self._change, self.fields))

        def convert(row: Mapping[str, Any]) -> StoredExample:
            try:
                return StoredExample(
                    zip(names, map(operator.call, changes, map(row.get, names)), strict=False)
                )
            except TypeError as error:  # Here the data is at fault, and not any code.
                raise BadInputError(str(error)) from error

        return convert

    def batch_converter(self) -> Callable[[Sequence[dict[str, Any]]], list[StoredExample] | None]:
        """Works a column at a time, which is faster. It gives None if any of the rows is bad."""
        names, changes = [field.name for field in self.fields], list(map(self._change, self.fields))

        def convert(rows: Sequence[dict[str, Any]]) -> list[StoredExample] | None:
            try:
                columns = [
                    list(map(change, map(dict.get, rows, itertools.repeat(name))))
                    for name, change in zip(names, changes, strict=True)
                ]
            except (BadInputError, TypeError):
                return None
            return list(
                map(StoredExample, map(zip, itertools.repeat(names), zip(*columns, strict=True)))
            )

        return convert

    def reader(self, name: str) -> Converter:
        """Gives a column's values as the scan found them, whatever is stored."""
        found = self.found[name]
        field = to_field(found).replace(nullable=True)
        if not self.is_csv or field.kind == "text":
            return lambda value: value
        return cells.parser(field, self.decimal or found.mark or ".", bool(self.decimal), True)

    def _is_text(self, field: Field) -> bool:
        return self.is_csv or self.found[field.name].kind in ("text", "null")

    def _change(self, field: Field) -> Converter:
        found = self.found[field.name]
        if field.kind == "label":
            return labels.label_converter(field, self.reader(field.name))
        if field.kind in MEDIA and any(child.name == "bytes" for child in found.children):
            convert = make_value_encoder(field)  # Hugging Face's {"bytes": ..., "path": ...}.
            return lambda value: convert(value and value["bytes"])
        if not self._is_text(field) or (
            not self.is_csv and field.kind in ("text", "bytes", "json")
        ):
            return make_value_encoder(field)
        mark = self.decimal or found.mark or "."
        return cells.parser(field, mark, bool(self.decimal), field == _settled(found, self.is_csv))


def decide(
    columns: Mapping[str, InferredType], is_csv: bool, options: TableOptions, notes: list[str]
) -> Conversion:
    fields = {name: _settled(known, is_csv) for name, known in columns.items()}
    if options.schema:
        fields = _from_schema(options.schema, columns, notes)
        for field in () if is_csv else fields.values():
            _require_same_times(field, columns[field.name])
    marked = {"image": options.image_column, "audio": options.audio_column}
    for kind, names in marked.items():
        for name in require_columns(names, fields):
            nullable = fields[name].nullable or (is_csv and columns[name].nullable)
            fields[name] = Field(name, kind, nullable=nullable)  # type: ignore[arg-type]
    require_columns(options.label_column, fields)
    conversion = Conversion(tuple(fields.values()), columns, is_csv, options.decimal)
    if is_csv:
        _check_numbers(conversion, is_chosen=bool(options.schema), notes=notes)
    if mixed := {part.name for part in walk(fields.values()) if part.kind == "json"}:
        notes.append(f"Stored as JSON text, since no one type fits: {sample_names(mixed)}.")
    return conversion


def require_columns(names: Sequence[str], columns: Mapping[str, Any]) -> Sequence[str]:
    if unknown := [name for name in names if name not in columns]:
        raise UsageError(
            f"There is no column {unknown[0]!r}, only {sample_names(map(repr, columns), 20)}"
        )
    return names


def _settled(known: InferredType, is_csv: bool) -> Field:
    field = to_field(known)
    # In CSV, `NA` and an empty cell are text like any other.
    return field.replace(nullable=known.absent) if is_csv and field.kind == "text" else field


def _from_schema(
    path: str, columns: Mapping[str, InferredType], notes: list[str]
) -> dict[str, Field]:
    fields = {field.name: field for field in notation.read(path)}
    for field in [field for field in fields.values() if field.kind in MEDIA]:
        if f"{field.name}_path" not in columns:
            fields.pop(f"{field.name}_path", None)  # Ours, from a printed schema.
    require_columns(list(fields), columns)
    if left_out := columns.keys() - fields.keys():
        notes.append(f"Left out the columns that {path} lacks: {sample_names(left_out)}.")
    return fields


def _require_same_times(wanted: Field, found: Field) -> None:
    """A time of a typed file is a whole number, which another unit would misread."""
    if found.kind in TEMPORAL and wanted.kind != "int":
        same = (found.kind, found.unit, bool(found.zone))
        if same != (wanted.kind, wanted.unit, bool(wanted.zone)):
            raise UsageError(
                f"The column {found.name!r} is {notation.written(found)}, and cannot be read as "
                f"{notation.written(wanted)}"
            )
    if wanted.kind == "json" and any(part.kind in TEMPORAL for part in walk([found])):
        raise UsageError(f"The column {found.name!r} holds times, which json cannot")
    for child in wanted.children:
        for other in found.children:
            if wanted.kind != "record" or child.name == other.name:
                _require_same_times(child, other)


def _check_numbers(conversion: Conversion, is_chosen: bool, notes: list[str]) -> None:
    found = [conversion.found[field.name] for field in conversion.fields]
    certain = {known.mark for known in found if known.kind == "double" and not known.doubt}
    for field, known in zip(conversion.fields, found, strict=True):
        is_usual = known.mark == "." and "," not in certain and not known.beside_semicolons
        is_settled = is_usual or certain - {None} == {known.mark}
        # Between commas, "4,10" is as likely a list.
        is_settled &= known.mark == "." or not known.beside_commas
        doubt = known.doubt or (known.mark == "," and known.beside_commas and "a value")
        if (
            doubt
            and not is_settled
            and not conversion.decimal
            and field.kind in ("int", "float", "double", "decimal")
        ):
            raise BuildError(
                f"In the column {field.name!r}, the {known.mark!r} of {doubt} may be a "
                "decimal mark or a separator. Name the decimal mark with --decimal, or "
                "make the column text in a --schema"
            )
        if known.mark == "," and field.kind == "double" and not (is_chosen or conversion.decimal):
            notes.append(f"Took the commas in the column {field.name!r} for decimal marks.")
        if known.kind == "text" and known.has_numbers and not is_chosen:
            why = f"holds {known.stray!r}" if known.stray else "has numbers that no one type holds"
            if not (known.stray or conversion.decimal):
                why += "; if a mark separates thousands, pass --decimal"
            notes.append(f"The column {field.name!r} is text, since it {why}.")
        if known.has_several_zones and field.kind == "timestamp":
            notes.append(f"The times in {field.name!r} have several offsets, and come back in UTC.")
