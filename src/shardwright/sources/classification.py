"""Gives each media file its split and its class, from its folder, name, sidecar or row."""

import collections
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

from shardwright.errors import BuildError
from shardwright.schema import classes
from shardwright.schema.splits import is_split_name
from shardwright.sources import labels
from shardwright.sources.base import Item, Listing
from shardwright.sources.folder_options import FolderOptions
from shardwright.sources.layout import Layout, class_notes, find_layout, require_one_reading
from shardwright.storage.input_file import FileRange
from shardwright.storage.listing import FileTree
from shardwright.util import spilling
from shardwright.util.terminal import one_line, sample_names

_NO_CLASS = "-1"


def classify(
    tree: FileTree,
    files: Sequence[FileRange],
    others: Sequence[FileRange],
    plural: str,
    options: FolderOptions,
    stated: Mapping[str, str],
    layout: Layout | None = None,
    taken: Collection[str] = (),
    folders: Collection[str] | None = None,
) -> Listing:
    """Lists an item for each file, with its split, its class and its row of any table of labels.

    The listing's fields are the tables' columns, and `labels.values(item)` gives their values.

    Args:
      others: the files that are not examples.
      stated: the class of each file that has a `.cls` sidecar.
      taken: the names of features, which no column may have.
      folders: those of the files, if they are known.
    """
    joined = labels.join(tree, files, others, options, taken)
    if joined.attached:
        files = [file for file in files if file.name not in joined.attached]
        layout = folders = None
    folders = folders or set(map(tree.folder, files))
    layout = layout or find_layout(folders, options.layout, archives=tree.archives_of(files))
    items, rejected = place(tree, files, layout, options.label_pattern, stated, joined, folders)
    by_split = collections.defaultdict(set)
    for item in items:
        by_split[item.split].add(item.group)
    named = {split: names - {""} for split, names in by_split.items()}
    found = set().union(*named.values())
    are_folders = not (stated or joined.classes or options.label_pattern)
    if options.layout == "auto":
        are_splits_stated = bool(joined.splits) and all(item.key in joined.splits for item in items)
        unstated = named if are_folders and not options.labels_file else {}
        require_one_reading(tree.root, layout, unstated, are_splits_stated)
    notes = [*layout.notes, *class_notes(named), *joined.notes(items)]
    skipped = [file.name for file in others if file.name not in joined.read]
    if skipped:
        notes.append(f"Skipped files that are not {plural}: {sample_names(skipped)}.")
        notes += labels.hints(skipped, (file.name for file in files), options)

    unused = (*tree.empty_folders, *map(tree.folder, others))
    tops = set(map(layout.split_folder, unused)) - set(map(layout.split_folder, folders))
    rejected += [(f"{top}/", f"a split with no {plural}") for top in tops if _is_split(top)]
    empty = set()
    if found and are_folders:
        places = map(layout.place, tree.empty_folders)
        empty = {name for split, name in places if name and named.get(split or "")} - found
    if empty:
        notes.append(f"Classes with no {plural}: {sample_names(empty)}.")
    unlabelled = [split for split in by_split if not named[split]]
    if found and unlabelled:
        notes.append(f"No classes in {sample_names(unlabelled)}: the label there is -1.")
    if any(named[split] and "" in names for split, names in by_split.items()):
        blank = (item.key for item in items if not item.group and named[item.split])
        notes.append(f"These have no class, so their label is -1: {sample_names(blank)}.")

    given = {*stated.values(), *joined.classes.values()} & found
    in_order = None if options.labels_file else joined.names_of_numbers()
    if in_order and set(map(str, range(len(in_order)))) == given and found - given <= set(in_order):
        items = _with_names(items, in_order)
    else:
        items, in_order = number_classes(tree, items, found, empty, given, options.labels_file)
    classes.check_storable(in_order)
    rejected = sorted({*rejected, *joined.rejected, *tree.broken})
    fields = joined.fields(items)
    return dataclasses.replace(
        Listing.of_files(tree, items, rejected, notes),
        class_names=in_order,
        fields=fields,
        summary=_summary(items, in_order, [field.name for field in fields]),
    )


def _is_split(folder: str | None) -> bool:
    return is_split_name((folder or "").rpartition("/")[2])


def place(
    tree: FileTree,
    files: Sequence[FileRange],
    layout: Layout,
    label_pattern: str | None,
    stated: Mapping[str, str],
    joined: labels.Joined,
    folders: Collection[str] | None = None,
) -> tuple[Sequence[Item], list[tuple[str, str]]]:
    """Returns an item for each file that has a split, and the (name, reason) of the others."""
    places = {folder: layout.place(folder) for folder in folders or set(map(tree.folder, files))}
    splits_with_classes = {split for split, name in places.values() if name}
    with_stated = (file for file in files if file.name in stated) if stated else ()
    splits_with_stated = {places[tree.folder(file)][0] for file in with_stated}
    rejected = []

    def item_of(file: FileRange) -> Item | None:
        split, name = places[tree.folder(file)]
        key = file.name
        problem = tree.problems.get(key)
        if label_pattern:
            match = re.search(label_pattern, key.rpartition("/")[2])
            name = match[1] if match else None
            if not name:
                problem = problem or f"its name does not match {label_pattern}"
        elif key in joined.classes:
            name = joined.class_of(key, name)
        elif split in splits_with_stated:
            name = stated.get(key)
            problem = problem or (None if name else "it has no .cls file, as the others do")
            name = None if name == _NO_CLASS else name
        elif not name and split in splits_with_classes:
            problem = problem or "it lies beside the class folders, not in one"
        split = joined.splits.get(key, split)
        if problem or not split:
            beside = "class" if layout.split_level is None else "split"
            rejected.append((key, problem or f"it lies beside the {beside} folders, not in one"))
            return None
        return Item(split, key, (file,), None, name or "")

    return joined.attach(spilling.derive(files, filter(None, map(item_of, files)))), rejected


def number_classes(
    tree: FileTree,
    items: Sequence[Item],
    found: set[str],
    empty: set[str],
    stated: set[str],
    labels_file: str | None,
) -> tuple[Sequence[Item], list[str]]:
    """Returns the items and the classes in order. A class stated as a number keeps that number."""
    numbered = classes.numbered(stated) if stated else None
    in_folders = found - stated
    if labels_file:
        names = classes.read_labels(labels_file)
        if numbered and len(numbered) <= len(names) and not stated <= set(names):
            items, found = _with_names(items, names), in_folders
        unknown = found - set(names)
        if unknown:
            raise BuildError(
                f"{labels_file} lacks classes that {tree.root} has: {sample_names(unknown)}"
            )
    elif numbered and not all(name.isdecimal() for name in in_folders):
        raise BuildError(
            f"Some labels of {tree.root} are numbers ({sample_names(stated)}), and others are "
            f"names ({sample_names(in_folders)}). Pass --labels-file with the names in order"
        )
    else:
        # An empty class keeps its number, as in Keras.
        names = (numbered and classes.numbered(found)) or sorted(found | empty)
        classes.check_letter_case(names, "list every class in a file, and pass --labels-file")
    return items, names


def _with_names(items: Sequence[Item], names: Sequence[str]) -> Sequence[Item]:
    by_number = {str(number): name for number, name in enumerate(names)}
    return spilling.derive(
        items, (i._replace(group=by_number.get(i.group, i.group)) for i in items)
    )


def describe_classes(names: Sequence[str]) -> str:
    more = ", ..." if len(names) > 10 else ""
    listed = f"{len(names):,} ({', '.join(names[:10])}{more})"
    return one_line(f"Classes: {listed if names else 'none'}")


def _summary(
    items: Sequence[Item], class_names: Sequence[str], columns: Sequence[str]
) -> list[str]:
    found: dict[str, tuple[int, Item, Item]] = {}  # A count, and the first and the last by key.
    for item in items:
        count, first, last = found.get(item.split) or (0, item, item)
        first, last = item if item.key < first.key else first, item if item.key > last.key else last
        found[item.split] = count + 1, first, last
    lines = [describe_classes(class_names)]
    for split, (count, first, last) in sorted(found.items())[:10]:
        ends = {first.key: first.group, last.key: last.group}
        shown = ", ".join(f"{key} ({name})" if name else key for key, name in ends.items())
        lines.append(f"Split {split}: {count:,}, such as {shown}")
    if columns:
        lines.append(f"Features from tables: {sample_names(columns, 10)}")
    return list(map(one_line, lines))
