"""Chooses a table's fields from its scan and the user's options."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardwright.errors import BuildError, UsageError
from shardwright.formats.table import TableScan, notes_on_json
from shardwright.schema import classes, notation
from shardwright.schema.field import MEDIA, NO_LABEL, TEMPORAL, Field, mask_field, walk
from shardwright.schema.inference import InferredType, to_field
from shardwright.schema.traversal import Converter
from shardwright.sources.table import cell_parsing, hugging_face
from shardwright.sources.table.options import TableOptions
from shardwright.util.terminal import sample_names


@dataclasses.dataclass(frozen=True)
class Conversion:
    """How the columns that the scan `found` become the stored `fields`.

    `declared` has the fields that the files' own metadata describes.
    """

    fields: tuple[Field, ...]
    found: Mapping[str, InferredType]
    is_csv: bool
    decimal: str | None
    declared: Mapping[str, Field]

    @property
    def path_columns(self) -> list[Field]:
        """The media fields whose cells name files."""
        return [field for field in self.fields if self.before_loading(field) != field]

    def before_loading(self, field: Field) -> Field:
        """Returns the field of a column's values before the files that they name are read."""
        media, found = innermost(field), innermost(self.found[field.name])
        if media.kind not in MEDIA or (self.is_csv and field.kind == "list"):
            return field
        if self.is_csv or found.kind in ("text", "int", "null"):
            return with_innermost(
                field, Field(media.name, "text", nullable=media.nullable), field.name
            )
        parts = {child.name: child for child in found.children}
        content, path = parts.get("bytes"), parts.get("path")
        if not path or path.kind != "text" or (content and not content.nullable):
            return field
        children = Field("bytes", "bytes", nullable=True), to_field(path)
        cell = Field(media.name, "record", nullable=media.nullable, children=children)
        return with_innermost(field, cell, field.name)

    def reader(self, name: str) -> Converter:
        """Returns a parser of a column's values as the scan typed them, whatever is stored."""
        if self.is_csv:
            return cell_parsing.as_found(self.found[name], self.decimal)
        return lambda value: value

    def reading(self) -> dict[str, Any]:
        """Returns what else the scan found that decides how each column's cells are read."""

        def of(field: Field) -> list[Any]:
            found = self.found[field.name]
            empty_is_null = self.is_csv and field.kind in ("text", "bytes") and field.nullable
            kind = "text" if found.kind == "null" else found.kind
            as_class = [_has_numbered_classes(field), str(NO_LABEL) in field.class_names]
            return [kind, found.unit, found.mark == ",", empty_is_null, *as_class]

        return {field.name: of(field) for field in self.fields}

    def named_labels(self) -> list[str]:
        """An integer is the label itself, unless the names of the classes are numbers."""
        labels = (f for f in self.fields if f.kind == "label" and f != self.declared.get(f.name))
        return [
            field.name
            for field in labels
            if self.found[field.name].kind in ("text", "bool") or _has_numbered_classes(field)
        ]


def _has_numbered_classes(field: Field) -> bool:
    return any(name.removeprefix("-").isdecimal() for name in field.class_names)


def plan_conversion(found: TableScan, options: TableOptions) -> Conversion:
    columns, notes, is_csv = found.columns, found.notes, found.format == "csv"
    fields = {name: default_field(known, is_csv) for name, known in columns.items()}
    try:
        declared = hugging_face.declared_fields(found.tables, fields, notes)
    except BuildError:
        if not options.schema:
            raise
        declared = {}
    fields |= declared
    if options.schema:
        fields = _from_schema(options.schema, columns, notes)
        for field in () if is_csv else fields.values():
            _check_same_times(field, columns[field.name])
    named_masks = [name for name in options.image_column if name == "mask_file_name"]
    marked = {
        Field("", "image"): options.image_column,
        mask_field(""): (*options.mask_column, *named_masks),
        Field("", "audio"): options.audio_column,
    }
    for media, names in marked.items():
        for name in check_columns(names, fields):
            nullable = innermost(fields[name]).nullable or (is_csv and columns[name].nullable)
            known = innermost(fields[name])  # A schema may have given it 16 bits.
            is_known = known.kind == media.kind and known.is_mask >= media.is_mask
            inner = (known if is_known else media).replace(name=name, nullable=nullable)
            fields[name] = with_innermost(fields[name], inner, name)
    check_columns(options.label_column, fields)
    conversion = Conversion(tuple(fields.values()), columns, is_csv, options.decimal, declared)
    if is_csv:
        _check_numbers(conversion, has_schema=bool(options.schema), notes=notes)
    notes += notes_on_json(fields.values())
    return conversion


def innermost(field: Field) -> Field:
    """Returns the field itself, or what its lists hold."""
    return innermost(field.element) if field.kind == "list" else field


def with_innermost(field: Field, inner: Field, name: str) -> Field:
    if field.kind != "list":
        return inner
    return field.replace(name=name, children=(with_innermost(field.element, inner, name),))


def check_columns(names: Sequence[str], columns: Mapping[str, Any]) -> Sequence[str]:
    unknown = [name for name in names if name not in columns]
    if unknown:
        raise UsageError(
            f"There is no column {unknown[0]!r}, only {sample_names(map(repr, columns), 20)}"
        )
    return names


def default_field(known: InferredType, is_csv: bool) -> Field:
    field = to_field(known)
    # In CSV, `NA` and an empty cell are text like any other.
    return field.replace(nullable=known.absent) if is_csv and field.kind == "text" else field


def _from_schema(
    path: str, columns: Mapping[str, InferredType], notes: list[str]
) -> dict[str, Field]:
    fields = {field.name: field for field in notation.read(path)}
    for field in [field for field in fields.values() if innermost(field).kind in MEDIA]:
        if f"{field.name}_path" not in columns:
            # We added it, and it came from a printed schema.
            fields.pop(f"{field.name}_path", None)
    check_columns(list(fields), columns)
    omitted = columns.keys() - fields.keys()
    if omitted:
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
        why = _why_text(known, conversion.decimal)
        if why and field.kind == "text" and not has_schema:
            notes.append(f"The column {field.name!r} is text, since it {why}.")
        if known.has_several_zones and field.kind == "timestamp":
            notes.append(f"The times in {field.name!r} have several offsets, and come back in UTC.")


def _why_text(known: InferredType, decimal: str | None) -> str | None:
    """Returns None unless a person would expect the column to have another type."""
    if known.lookalike:
        return f"holds {known.lookalike}"
    if not known.has_numbers:
        return None
    if known.non_number:
        return f"holds {known.non_number!r}. To read it as numbers, give its type in a --schema"
    advice = "" if decimal else "; if a mark separates thousands, pass --decimal"
    return f"has numbers that no one type holds{advice}"


def as_label(column: Field, values: Iterable[Any], notes: list[str]) -> Field:
    if column.kind in ("float", "double"):  # pandas turns integers with a null into floats.
        values = [None if value is None or math.isnan(value) else value for value in values]
        fractions = [value for value in values if value and not float(value).is_integer()]
        if fractions:
            raise UsageError(
                f"The column {column.name!r} holds {min(fractions)}, which is no class"
            )
        values = [None if value is None else int(value) for value in values]
        column = column.replace(kind="int")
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
