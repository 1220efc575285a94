"""Chooses a table's fields from its scan and the user's options, and converts rows to them."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shardwright.errors import BadInputError, BuildError, UsageError
from shardwright.formats.table import notes_on_json
from shardwright.schema import classes, notation
from shardwright.schema.encoding import make_value_encoder
from shardwright.schema.field import MEDIA, NO_LABEL, TEMPORAL, Field, StoredExample, walk
from shardwright.schema.inference import InferredType, to_field
from shardwright.schema.traversal import Converter
from shardwright.sources.table import cells
from shardwright.sources.table.options import TableOptions
from shardwright.terminal import sample_names


@dataclasses.dataclass(frozen=True)
class Conversion:
    """`fields` are the stored fields. A media field that was `found` as text holds a path."""

    fields: tuple[Field, ...]
    found: Mapping[str, InferredType]
    is_csv: bool
    decimal: str | None

    @property
    def path_columns(self) -> list[Field]:
        return [field for field in self.fields if field.kind in MEDIA and self._is_text(field)]

    def converter(self) -> Callable[[Mapping[str, Any]], StoredExample]:
        names, converters = (
            [field.name for field in self.fields],
            list(map(self._column_converter, self.fields)),
        )

        def convert(row: Mapping[str, Any]) -> StoredExample:
            try:
                return StoredExample(
                    zip(names, map(operator.call, converters, map(row.get, names)), strict=False)
                )
            except TypeError as error:  # Here the data is at fault, and not any code.
                raise BadInputError(str(error)) from error

        return convert

    def batch_converter(self) -> Callable[[Sequence[dict[str, Any]]], list[StoredExample] | None]:
        """Converts a column at a time, which is faster. A batch with a bad row gives None."""
        names, converters = (
            [field.name for field in self.fields],
            list(map(self._column_converter, self.fields)),
        )

        def convert(rows: Sequence[dict[str, Any]]) -> list[StoredExample] | None:
            try:
                columns = [
                    list(map(change, map(dict.get, rows, itertools.repeat(name))))
                    for name, change in zip(names, converters, strict=True)
                ]
            except (BadInputError, TypeError):
                return None
            return list(
                map(StoredExample, map(zip, itertools.repeat(names), zip(*columns, strict=True)))
            )

        return convert

    def reader(self, name: str) -> Converter:
        """Returns a parser of a column's values as the scan typed them, whatever is stored."""
        found = self.found[name]
        field = to_field(found).replace(nullable=True)
        if not self.is_csv or field.kind == "text":
            return lambda value: value
        return cells.parser(field, self.decimal or found.mark or ".", bool(self.decimal), True)

    def _is_text(self, field: Field) -> bool:
        return self.is_csv or self.found[field.name].kind in ("text", "null")

    def _column_converter(self, field: Field) -> Converter:
        found = self.found[field.name]
        if field.kind == "label":
            return label_converter(field, self.reader(field.name))
        if field.kind in MEDIA and any(child.name == "bytes" for child in found.children):
            convert = make_value_encoder(field)  # Hugging Face's {"bytes": ..., "path": ...}.
            return lambda value: convert(value and value["bytes"])
        if not self._is_text(field) or (
            not self.is_csv and field.kind in ("text", "bytes", "json")
        ):
            return make_value_encoder(field)
        mark = self.decimal or found.mark or "."
        return cells.parser(
            field, mark, bool(self.decimal), field == _default_field(found, self.is_csv)
        )


def plan_conversion(
    columns: Mapping[str, InferredType], is_csv: bool, options: TableOptions, notes: list[str]
) -> Conversion:
    fields = {name: _default_field(known, is_csv) for name, known in columns.items()}
    if options.schema:
        fields = _from_schema(options.schema, columns, notes)
        for field in () if is_csv else fields.values():
            _check_same_times(field, columns[field.name])
    marked = {"image": options.image_column, "audio": options.audio_column}
    for kind, names in marked.items():
        for name in check_columns(names, fields):
            nullable = fields[name].nullable or (is_csv and columns[name].nullable)
            fields[name] = Field(name, kind, nullable=nullable)  # type: ignore[arg-type]
    check_columns(options.label_column, fields)
    conversion = Conversion(tuple(fields.values()), columns, is_csv, options.decimal)
    if is_csv:
        _check_numbers(conversion, has_schema=bool(options.schema), notes=notes)
    notes += notes_on_json(fields.values())
    return conversion


def check_columns(names: Sequence[str], columns: Mapping[str, Any]) -> Sequence[str]:
    if unknown := [name for name in names if name not in columns]:
        raise UsageError(
            f"There is no column {unknown[0]!r}, only {sample_names(map(repr, columns), 20)}"
        )
    return names


def _default_field(known: InferredType, is_csv: bool) -> Field:
    field = to_field(known)
    # In CSV, `NA` and an empty cell are text like any other.
    return field.replace(nullable=known.absent) if is_csv and field.kind == "text" else field


def _from_schema(
    path: str, columns: Mapping[str, InferredType], notes: list[str]
) -> dict[str, Field]:
    fields = {field.name: field for field in notation.read(path)}
    for field in [field for field in fields.values() if field.kind in MEDIA]:
        if f"{field.name}_path" not in columns:
            # We added it, and it came from a printed schema.
            fields.pop(f"{field.name}_path", None)
    check_columns(list(fields), columns)
    if omitted := columns.keys() - fields.keys():
        notes.append(f"Omitted the columns that {path} lacks: {sample_names(omitted)}.")
    return fields


def _check_same_times(wanted: Field, found: Field) -> None:
    """A typed file stores a time as an integer, which another unit would misread."""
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
                _check_same_times(child, other)


def _check_numbers(conversion: Conversion, has_schema: bool, notes: list[str]) -> None:
    found = [conversion.found[field.name] for field in conversion.fields]
    certain = {
        known.mark for known in found if known.kind == "double" and not known.ambiguous_value
    }
    for field, known in zip(conversion.fields, found, strict=True):
        is_usual = known.mark == "." and "," not in certain and not known.beside_semicolons
        is_certain = is_usual or certain - {None} == {known.mark}
        # In a comma-separated file, "4,10" is just as likely to be a list.
        is_certain &= known.mark == "." or not known.beside_commas
        example = known.ambiguous_value or (known.mark == "," and known.beside_commas and "a value")
        if (
            example
            and not is_certain
            and not conversion.decimal
            and field.kind in ("int", "float", "double", "decimal")
        ):
            raise BuildError(
                f"In the column {field.name!r}, the {known.mark!r} of {example} may be a "
                "decimal mark or a separator. Name the decimal mark with --decimal, or "
                "make the column text in a --schema"
            )
        if known.mark == "," and field.kind == "double" and not (has_schema or conversion.decimal):
            notes.append(f"Read the commas in the column {field.name!r} as decimal marks.")
        if known.kind == "text" and known.has_numbers and not has_schema:
            why = (
                f"holds {known.non_number!r}"
                if known.non_number
                else "has numbers that no one type holds"
            )
            if not (known.non_number or conversion.decimal):
                why += "; if a mark separates thousands, pass --decimal"
            notes.append(f"The column {field.name!r} is text, since it {why}.")
        if known.has_several_zones and field.kind == "timestamp":
            notes.append(f"The times in {field.name!r} have several offsets, and come back in UTC.")


def as_label(column: Field, values: Iterable[Any], notes: list[str]) -> Field:
    if column.kind not in ("text", "int", "bool"):
        raise UsageError(f"The column {column.name!r} is {column.kind}, and cannot hold classes")
    values = set(values)
    present = {str(value) for value in values if value not in (None, "")}
    names = classes.numbered(present - {str(NO_LABEL)}) if column.kind == "int" else None
    if names is None and column.kind == "int":
        names = sorted(present, key=int)
        notes.append(f"The values of {column.name!r} are the names of classes, numbered from 0.")
    elif names is not None and str(NO_LABEL) in present:
        notes.append(
            f"Read -1 in {column.name!r} as no label. If it is a class, name the classes in a "
            "--schema."
        )
    nullable = any(value in (None, "") for value in values)
    return Field(
        column.name, "label", nullable=nullable, class_names=tuple(names or sorted(present))
    )


def label_converter(field: Field, read: Converter) -> Converter:
    """A value is a class name. An integer is the label itself, unless the names are numbers."""
    convert, names = make_value_encoder(field), set(field.class_names)
    has_numbers = any(name.removeprefix("-").isdecimal() for name in names)

    def to_label(given: Any) -> Any:
        if isinstance(given, str) and given in names:
            return convert(given)
        value = read(given)
        if value in (None, ""):
            return convert(None)
        is_label = type(value) is int and (not has_numbers or value == NO_LABEL)
        return convert(value if is_label and str(value) not in names else str(value))

    return to_label
