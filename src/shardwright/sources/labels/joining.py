"""Gives each file its row, its class and its split, and names whatever has no partner.

A row travels to the workers in its item's `meta`, so a changed table changes the plan.
"""

import collections
import functools
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from shardwright.errors import BadInputError, BuildError, UsageError
from shardwright.schema.field import Example, Field, free_name, list_of, mask_field
from shardwright.schema.splits import DEFAULT_SPLIT, split_word
from shardwright.sources.base import Item
from shardwright.sources.folder_options import FolderOptions
from shardwright.sources.labels import columns
from shardwright.sources.labels.names import FileNames, Finder
from shardwright.sources.labels.reading import LabelTable, locate, read_table
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree
from shardwright.util.terminal import sample_names

# These are the conventions of Hugging Face's folder datasets.
_METADATA = re.compile(r"(^|/)metadata\.(csv|jsonl|parquet)$", re.IGNORECASE)
_FILE_NAME = columns.FILE_NAME
_MASK_FILE_NAME = "mask_file_name"

_TABLE_NAME = re.compile(r"\.(csv|tsv|jsonl|parquet)$|(label|annot|caption)[^/]*\.txt$", re.I)


def is_metadata(name: str) -> bool:
    return _METADATA.search(name) is not None


def values(item: Item) -> Example:
    """Returns the features that tables gave an item, except for media files."""
    return item.meta.get("row", {}) if isinstance(item.meta, dict) else {}


def media_features(item: Item) -> Sequence[str]:
    """Returns the feature of each file that a table added to an item, after the item's own."""
    return item.meta.get("files", ()) if isinstance(item.meta, dict) else ()


def with_value(item: Item, name: str, value: Any) -> Item:
    return item._replace(meta={"row": {**values(item), name: value}, "files": media_features(item)})


class Joined:
    """What the tables and lists say. Files go by their names.

    Attributes:
      classes: the class of each file whose table has classes. It is "" for an empty cell.
      splits: the split of each file that a list or a column moves.
      attached: the files that are a feature of another file's example, such as masks.
      read: the tables and lists that were read.
      rejected: the (source, reason) of each row with no file, and each file with no row.
    """

    def __init__(
        self,
        tree: FileTree,
        files: Sequence[FileRange],
        options: FolderOptions,
        taken: Collection[str],
    ) -> None:
        self.classes: dict[str, str] = {}
        self.splits: dict[str, str] = {}
        self.attached: dict[str, FileRange] = {}
        self.read: set[str] = set()
        self.rejected: list[tuple[str, str]] = []
        self._tree, self._files, self._options = tree, files, options
        self._taken = {*taken, "label"}
        self._media_kind: Any = next((kind for kind in ("image", "audio") if kind in taken), None)
        self._names = FileNames(tree, files)
        self._rows: dict[str, Example] = {}
        self._table_of: dict[str, str] = {}
        self._columns: list[dict[str, Field]] = []
        self._all_columns: set[str] = set()
        self._text_columns: list[tuple[LabelTable, str]] = []
        self._problems: dict[str, str] = {}
        self._lists: dict[str, str] = {}  # By split.
        self._notes: list[str] = []
        self._overruled: list[str] = []
        self._numbered_folders: set[tuple[int, str]] = set()

    def add_table(self, file: FileRange, is_metadata: bool) -> None:
        find, options = self._names.finder(file.name), self._options
        table = read_table(self._tree, file, find, options.table_option)
        table = columns.with_clean_names(table, columns.special_names(table, options, is_metadata))
        fields = {field.name: field for field in table.fields}
        masks = self._mask_columns(fields)
        paths = [name for name in fields if columns.holds_paths(name) and name not in masks]
        key = options.file_column or next(iter(sorted(paths, key=_FILE_NAME.__ne__)), None)
        unmasked = [field for field in table.fields if field.name not in masks]
        key = columns.file_column(table._replace(fields=unmasked), find, key)
        self.read.add(file.name)
        self.rejected += table.rejected
        self._notes += [note for note in table.notes if repr(key) not in note]
        self._all_columns.update(fields)
        label = self._label_column(table._replace(fields=unmasked), key, is_metadata)
        split = options.split_column if options.split_column in fields else None
        rows = self._rows_by_file(table, key, find)
        for name, its in rows.items():
            self._table_of[name] = table.name
            if label:
                for row in its:
                    found = columns.class_name(fields[label], row[label])
                    self._set(self.classes, name, found, "class")
            for row in its if split else ():
                found = str(row[split or ""] or "").strip().lower()
                if not found:
                    self._problems[name] = f"its {split} in {table.name} names no split"
                self._set(self.splits, name, found, "split")
        self._columns.append({})
        for column in (name for name in fields if name not in (key, label, split)):
            if column in masks:
                self._add_media_column(column, mask_field(""), rows, find)
            elif column in paths and self._media_kind:
                self._add_media_column(column, Field("", self._media_kind), rows, find)
            elif any(row[column] is not None for row in table.rows):
                self._add_column(table.name, fields[column], rows)
                if fields[column].kind == "text" and self._media_kind == "image":
                    self._text_columns.append((table, column))

    def add_list(self, file: FileRange, split: str) -> None:
        """A line may have more after the name, and a CSV file may have a header."""
        find = self._names.finder(file.name)
        try:
            lines = [line.strip() for line in InputFile(self._tree.root, file).lines()]
        except BadInputError as error:
            raise BuildError(f"Cannot read the list {file.name}: {error}") from error
        self.read.add(file.name)
        self._lists[split] = file.name
        for number, line in enumerate(lines, 1):
            starts = (line, re.split(r"[\t,]", line)[0].strip('"'), line.partition(" ")[0])
            found = next(filter(None, map(find, starts)), ())
            is_header = number == 1 and file.name.lower().endswith((".csv", ".tsv"))
            if len(found) == 1:
                self._set(self.splits, found[0], split, "split")
            elif line and not line.startswith("#") and not is_header:
                self.rejected.append((file.name, f"line {number}: {_unmatched(line, found)}"))
        if split not in self.splits.values():
            raise BuildError(f"No line of {file.name} names a file of {self._tree.root}")

    def check_options(self) -> None:
        if self._options.mask_column and self._media_kind != "image":
            raise UsageError("mask_column is for folders of images")
        for column in self._options.mask_column:
            if self._all_columns.isdisjoint((column, f"{column}_{_FILE_NAME}")):
                has = sample_names(self._all_columns, 10) or "none; see --label-table"
                raise UsageError(f"mask_column is {column}, but the labels' columns are: {has}")
        for name in ("file_column", "label_column", "split_column"):
            column = getattr(self._options, name)
            is_turned_off = name == "label_column" and column == "none"
            if column not in (None, *self._all_columns) and not is_turned_off:
                has = sample_names(self._all_columns, 10) or "none; see --label-table"
                raise UsageError(f"{name} is {column}, but the columns of the labels are: {has}")

    def class_of(self, name: str, folder: str | None) -> str:
        """Returns a file's class. The table's comes before that of the file's folder."""
        found = self.classes[name]
        if folder and found.isdecimal():
            self._numbered_folders.add((int(found), folder))
        elif folder and found and folder != found:
            self._overruled.append(name)
        return found

    def names_of_numbers(self) -> list[str] | None:
        """If the table numbers the class folders from 0, returns them in that order."""
        if not self._numbered_folders:
            return None
        numbers, names = zip(*sorted(self._numbered_folders), strict=True)
        is_one_each = numbers == tuple(range(len(set(names))))
        return list(names) if is_one_each and not any(map(str.isdecimal, names)) else None

    def attach(self, items: Sequence[Item]) -> Sequence[Item]:
        """Returns the items with their rows. In a split that has rows, each file needs one."""
        if not self.read:
            return items
        tables = {i.split: self._table_of[i.key] for i in items if i.key in self._table_of}
        self._reject_held_out_in_train(items)
        kept = []
        for item in items:
            problem = self._problems.get(item.key)
            if item.split in tables and item.key not in self._table_of:
                problem = f"it has no row in {tables[item.split]}"
                column = self._naming_columns.get(item.key)
                if column:
                    problem += (
                        f", but the column {column} names it. If it is a mask, pass --mask-column "
                        f"{column}. If it is another image, call the column {column}_{_FILE_NAME}"
                    )
            elif item.split in self._lists and item.key not in self.splits:
                problem = f"it is not in {self._lists[item.split]}, nor in another split list"
            if problem:
                self.rejected.append((item.key, problem))
            else:
                kept.append(self._with_row(item))
        return kept

    def fields(self, items: Sequence[Item]) -> list[Field]:
        def is_null(item: Item, name: str) -> bool:
            return self._rows.get(item.key, {}).get(name) is None

        return [
            field.replace(nullable=any(is_null(item, field.name) for item in items))
            for field in columns.merge(self._columns)
        ]

    def notes(self, items: Sequence[Item]) -> list[str]:
        notes = list(dict.fromkeys(self._notes))
        if not self._table_of:
            return notes
        if any(self._columns) and (bare := {i.split for i in items if i.key not in self._table_of}):
            notes.append(f"No table covers {sample_names(bare)}, so its columns are null there.")
        if self._overruled:
            names = sample_names(self._overruled)
            notes.append(f"The table's class differs from the folder's, and is used, for: {names}.")
        for table, split in sorted({(self._table_of.get(i.key, ""), i.split) for i in items}):
            of_table, of_split = split_word(posixpath.basename(table)), split_word(split)
            if of_table and of_split and of_table.start != of_split.start and not self.splits:
                notes.append(
                    f"The files of {table} are in the split {split}. To move them, also pass "
                    f"--split-list SPLIT={table}."
                )
        if "split" in self._all_columns and not self.splits:
            notes.append("To use the column split as the split, pass --split-column split.")
        return notes

    def _reject_held_out_in_train(self, items: Sequence[Item]) -> None:
        """A table such as test.csv may be all that says which files are held out."""
        tables = {self._table_of.get(i.key, "") for i in items if i.split == DEFAULT_SPLIT}
        for table in () if self.splits else sorted(tables):
            word = split_word(posixpath.basename(table))
            if word and not DEFAULT_SPLIT.startswith(word.start):
                raise UsageError(
                    f"The name of {table} says that its files are held out, but they are in the "
                    f"split {DEFAULT_SPLIT}. Give their split with --split-list SPLIT={table}"
                )

    def _mask_columns(self, names: Collection[str]) -> set[str]:
        """An option may name a column, or the feature that the column becomes."""
        if self._media_kind != "image":
            return set()
        wanted = (n if n in names else f"{n}_{_FILE_NAME}" for n in self._options.mask_column)
        return {_MASK_FILE_NAME, *wanted}.intersection(names) - {self._options.file_column}

    def _label_column(self, table: LabelTable, key: str, is_metadata: bool) -> str | None:
        fields, wanted = {field.name: field for field in table.fields}, self._options.label_column
        if wanted in fields and not columns.holds_classes(table, fields[wanted or ""]):
            raise UsageError(f"The column {wanted} of {table.name} holds no names or integers")
        if wanted or is_metadata:
            name = wanted or "label"
            return name if name in fields and columns.holds_classes(table, fields[name]) else None
        found = columns.label_column(table, key, self._folder_names)
        self._notes.append(
            f"Joined {table.name} by its column {key}, and took the classes from {found}."
            if found
            else f"Joined {table.name} by its column {key}. Its other columns are features; to "
            "take the classes from one, pass --label-column."
        )
        return found

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        folders = set(map(self._tree.folder, self._files))
        return {name for folder in folders for name in folder.split("/") if not split_word(name)}

    @functools.cached_property
    def _naming_columns(self) -> dict[str, str]:
        """Maps each file that a column of plain text names to that column."""
        named = {}
        for table, column in self._text_columns:
            find = self._names.finder(table.name)
            named.update({name: column for row in table.rows for name in find(row[column])})
        return named

    @functools.cached_property
    def _by_name(self) -> dict[str, FileRange]:
        return {file.name: file for file in self._files}

    def _rows_by_file(self, table: LabelTable, key: str, find: Finder) -> dict[str, list[Example]]:
        rows = collections.defaultdict(list)
        for number, row in enumerate(table.rows, 1):
            found = find(row[key])
            if len(found) == 1:
                rows[found[0]].append(row)
            else:
                self.rejected.append((table.name, f"row {number}: {_unmatched(row[key], found)}"))
        return rows

    def _add_column(self, table: str, field: Field, rows: dict[str, list[Example]]) -> None:
        """A column that differs between the rows of one file, as captions do, becomes a list."""
        column, name = field.name, free_name(field.name, self._taken)
        if name != column:
            self._notes.append(f"The column {column} is stored as {name}, since its name is taken.")
        repeated = (its for its in rows.values() if len(its) > 1)
        is_list = any(len({json.dumps(row[column]) for row in its}) > 1 for its in repeated)
        if is_list:
            self._notes.append(f"{table} has several rows for a file, so {name} is a list.")
        self._columns[-1][name] = list_of(name, field) if is_list else field.replace(name=name)
        for file, its in rows.items():
            value = [row[column] for row in its] if is_list else its[0][column]
            if self._rows.setdefault(file, {}).setdefault(name, value) not in (value,):
                self._problems[file] = f"two tables give it a different {column}"

    def _add_media_column(
        self, column: str, media: Field, rows: dict[str, list[Example]], find: Finder
    ) -> None:
        name = free_name(column.removesuffix(f"_{_FILE_NAME}"), self._taken)
        self._columns[-1][name] = media.replace(name=name)
        for file, its in rows.items():
            if len({row[column] for row in its}) > 1:
                self._problems[file] = f"its rows differ in {column}"
            elif len(found := find(its[0][column])) == 1:
                self._rows.setdefault(file, {})[name] = self._by_name[found[0]]
                if found[0] not in rows:
                    self.attached[found[0]] = self._by_name[found[0]]
            elif its[0][column]:
                self._problems[file] = f"its {column}: {_unmatched(its[0][column], found)}"

    def _set(self, known: dict[str, str], name: str, value: str, what: str) -> None:
        if known.setdefault(name, value) != value:
            self._problems[name] = f"its {what} is given as both {known[name]!r} and {value!r}"

    def _with_row(self, item: Item) -> Item:
        row = self._rows.get(item.key)
        if not row:
            return item
        files = {name: value for name, value in row.items() if isinstance(value, FileRange)}
        meta = {"row": {k: v for k, v in row.items() if k not in files}, "files": list(files)}
        return item._replace(files=(*item.files, *files.values()), meta=meta)


def join(
    tree: FileTree,
    files: Sequence[FileRange],
    others: Sequence[FileRange],
    options: FolderOptions,
    taken: Collection[str],
) -> Joined:
    """Reads the source's metadata files, and the tables and lists that the options name."""
    joined = Joined(tree, files, options, taken)
    given = [locate(tree, others, path, "--label-table") for path in options.label_table]
    for file in sorted(others, key=lambda file: file.name) if options.sidecars != "no" else ():
        if is_metadata(file.name) and file not in given and _has_file_names(tree, file):
            joined.add_table(file, is_metadata=True)
    for file in given:
        joined.add_table(file, is_metadata=False)
    for text in options.split_list:
        split, equals, path = text.partition("=")
        if not (split and equals):
            raise UsageError(f"Write split_list like test=testing_list.txt, not {text!r}")
        joined.add_list(locate(tree, others, path, "--split-list"), split)
    joined.check_options()
    return joined


def hints(skipped: Sequence[str], media: Iterable[str], options: FolderOptions) -> list[str]:
    """Names the option that reads each kind of skipped file that may hold labels."""
    texts = [name for name in skipped if name.lower().endswith((".txt", ".json", ".cls"))]
    wanted = {name.rpartition(".")[0] for name in texts}
    stems = wanted.intersection(name.rpartition(".")[0] for name in media) if texts else set()
    beside = {name for name in texts if name.rpartition(".")[0] in stems}
    tables = {name for name in skipped if _TABLE_NAME.search(name)} - beside
    plain = (name for name in set(texts) - beside - tables if name.lower().endswith(".txt"))
    lists = [name for name in plain if split_word(posixpath.basename(name).replace("list", ""))]
    advice = (
        (() if options.label_table else tables, "a table of labels", "--label-table FILE"),
        (() if options.split_list else lists, "a list of a split", "--split-list SPLIT=FILE"),
        (beside if options.sidecars == "auto" else (), "a sidecar", "--sidecars yes"),
    )
    return [
        f"To read {sample_names(names)} as {what}, pass {flag}."
        for names, what, flag in advice
        if names
    ]


def _has_file_names(tree: FileTree, file: FileRange) -> bool:
    """Other tools write files of the same name. They are skipped with a note, as any table is."""
    if file.name in tree.problems or file.name.lower().endswith(".parquet"):
        return file.name in tree.problems or _FILE_NAME.encode() in _tail(tree, file).lower()
    head = InputFile(tree.root, file).head(1 << 20)
    text = head.decode(json.detect_encoding(head), "replace").lower()
    # An empty one is what a failed export leaves, and reading it says so.
    return _FILE_NAME in text or "file name" in text.partition("\n")[0] or not text.strip()


def _tail(tree: FileTree, file: FileRange) -> bytes:
    """Parquet has the names of its columns at its end."""
    return InputFile(tree.root, file.part(max(0, file.size - (1 << 20)), 1 << 20)).read()


def _unmatched(reference: object, found: Sequence[str]) -> str:
    if found:
        return f"{reference!r} may be any of {sample_names(found)}; give more of its path"
    return f"{reference!r} names no file of the source"
