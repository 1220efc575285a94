"""Lists a tree of media files as items, with a split and a class for each."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from shardwright.errors import BuildError
from shardwright.layout import Layout, class_warnings, find_layout
from shardwright.media.audio import kinds as audio
from shardwright.media.image import kinds as images
from shardwright.schema import classes
from shardwright.schema.field import Example
from shardwright.sources import labels, sidecars
from shardwright.sources.base import Item, Listing
from shardwright.sources.folder_options import FolderOptions  # Released builders import it here.
from shardwright.splits import is_split_name
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree, list_files
from shardwright.terminal import one_line, sample_names

_SNIFF_FIRST_SIZE = 32 << 20
_NO_CLASS = "-1"


@dataclasses.dataclass(frozen=True)
class MediaType:
    """Recognizes the files that are examples. `features` are the names that its builder uses."""

    plural: str
    has_extension: Callable[[str], bool]
    sniff: Callable[[bytes], object] | None = None  # Without it, only the extension counts.
    sniff_size: int = 0
    features: tuple[str, ...] = ()


IMAGES = MediaType(
    "images", images.has_image_extension, images.sniff, images.SNIFF_SIZE, ("image", "filename")
)
AUDIO = MediaType(
    "audio files",
    audio.has_audio_extension,
    audio.sniff,
    audio.SNIFF_SIZE,
    ("audio", "filename", "sample_rate", "channels", "num_samples"),
)


def read_image(file: InputFile) -> bytes:
    if file.size > _SNIFF_FIRST_SIZE:
        images.identify(file.head(256))  # This rejects a video, say, before it fills memory.
    return file.read()


def list_folder(root: str, media: MediaType, options: FolderOptions) -> Listing:
    return list_tree(list_files(root), media, options)


def list_tree(tree: FileTree, media: MediaType, options: FolderOptions) -> Listing:
    """An item's key is its file's name, and its group is its class. Sidecars follow the file."""
    beside = {} if options.sidecars == "no" else sidecars.take(tree, media.has_extension)
    files, others = choose_media(tree, media)
    folders, are_common = set(map(tree.folder, files)), 2 * len(beside) > len(files)
    layout = find_layout(folders, options.layout, are_common)
    # Class folders are a complete dataset, whatever else lies in them.
    has_classes = any(not (layout.place(folder)[1] or "0").isdecimal() for folder in folders)
    if options.sidecars == "auto" and (has_classes or not are_common):
        others += sidecars.drop_loose(tree, beside)
    sidecars.check(tree, beside)
    stated = sidecars.read_classes(tree, beside)
    taken = [*media.features, *(field.name for field in sidecars.fields(beside, len(files)))]
    listing = classify(tree, files, others, media.plural, options, stated, layout, taken)
    if not beside:
        return listing
    items = [
        item._replace(files=(*item.files, *beside.get(item.key, {}).values()))
        for item in listing.items
    ]
    notes = [*listing.notes, *sidecars.notes(beside, [item.key for item in items])]
    fields = [*sidecars.fields(beside, len(files)), *listing.fields]
    return dataclasses.replace(listing, items=items, notes=notes, fields=fields)


def load_labels(item: Item, files: Sequence[InputFile]) -> Example:
    """Returns the features of a `list_folder` item that come from tables and sidecars."""
    row = labels.values(item)
    names = labels.media_features(item)
    joined = {name: file.read() for name, file in zip(names, files[1:], strict=False)}
    return {**row, **joined, **sidecars.load(files[1 + len(names) :])}


def choose_media(tree: FileTree, media: MediaType) -> tuple[list[FileRange], list[FileRange]]:
    files, others = tree.choose(media.has_extension, media.sniff, media.sniff_size)
    if not files and not tree.broken:
        only = f", only {sample_names(file.name for file in others)}" if others else ""
        raise BuildError(f"{tree.root} holds no {media.plural}{only}")
    return files, others


def classify(
    tree: FileTree,
    files: Sequence[FileRange],
    others: Sequence[FileRange],
    plural: str,
    options: FolderOptions,
    stated: Mapping[str, str],
    layout: Layout | None = None,
    taken: Collection[str] = (),
) -> Listing:
    """Lists an item for each file, with its split, its class and its row of any table of labels.

    The listing's fields are the tables' columns, and `labels.values(item)` gives their values.

    Args:
      others: the files that are not examples.
      stated: the class of each file that has a `.cls` sidecar.
      taken: the names of features, which no column may have.
    """
    joined = labels.join(tree, files, others, options, taken)
    if joined.attached:
        files, layout = [file for file in files if file.name not in joined.attached], None
    folders = set(map(tree.folder, files))
    layout = layout or find_layout(folders, options.layout)
    items, rejected = _place(tree, files, layout, options.label_pattern, stated, joined)
    by_split = collections.defaultdict(set)
    for item in items:
        by_split[item.split].add(item.group)
    named = {split: names - {""} for split, names in by_split.items()}
    found = set().union(*named.values())
    are_folders = not (stated or joined.classes or options.label_pattern)
    notes = [*layout.warnings, *class_warnings(named, are_folders), *joined.notes(items)]
    if skipped := [file.name for file in others if file.name not in joined.read]:
        notes.append(f"Skipped files that are not {plural}: {sample_names(skipped)}.")
        notes += labels.hints(skipped, [file.name for file in files], options)

    unused = (*tree.empty_folders, *map(tree.folder, others))
    tops = set(map(layout.split_folder, unused)) - set(map(layout.split_folder, folders))
    rejected += [(f"{top}/", f"a split with no {plural}") for top in tops if _is_split(top)]
    empty = set()
    if found and are_folders:
        places = map(layout.place, tree.empty_folders)
        empty = {name for split, name in places if name and named.get(split or "")} - found
    if empty:
        notes.append(f"Classes with no {plural}: {sample_names(empty)}.")
    if found and (unlabelled := [split for split in by_split if not named[split]]):
        notes.append(f"No classes in {sample_names(unlabelled)}: the label there is -1.")
    if blank := [item.key for item in items if not item.group and named[item.split]]:
        notes.append(f"These have no class, so their label is -1: {sample_names(blank)}.")

    given = {*stated.values(), *joined.classes.values()} & found
    in_order = None if options.labels_file else joined.names_of_numbers()
    if in_order and set(map(str, range(len(in_order)))) == given and found - given <= set(in_order):
        items = _with_names(items, in_order)
    else:
        items, in_order = _number_classes(tree, items, found, empty, given, options.labels_file)
    classes.check_storable(in_order)
    rejected = sorted({*rejected, *joined.rejected, *tree.broken})
    return dataclasses.replace(
        Listing.of_files(tree, items, rejected, notes),
        class_names=in_order,
        fields=(fields := joined.fields(items)),
        summary=_summary(items, in_order, [field.name for field in fields]),
    )


def _is_split(folder: str | None) -> bool:
    return is_split_name((folder or "").rpartition("/")[2])


def _place(
    tree: FileTree,
    files: Sequence[FileRange],
    layout: Layout,
    label_pattern: str | None,
    stated: Mapping[str, str],
    joined: labels.Joined,
) -> tuple[list[Item], list[tuple[str, str]]]:
    places = {folder: layout.place(folder) for folder in set(map(tree.folder, files))}
    splits_with_classes = {split for split, name in places.values() if name}
    splits_with_stated = {places[tree.folder(file)][0] for file in files if file.name in stated}
    items, rejected = [], []
    for file in files:
        split, name = places[tree.folder(file)]
        problem = tree.problems.get(file.name)
        if label_pattern:
            match = re.search(label_pattern, file.name.rpartition("/")[2])
            name = match[1] if match else None
            if not name:
                problem = problem or f"its name does not match {label_pattern}"
        elif file.name in joined.classes:
            name = joined.class_of(file.name, name)
        elif split in splits_with_stated:
            name = stated.get(file.name)
            problem = problem or (None if name else "it has no .cls file, as the others do")
            name = None if name == _NO_CLASS else name
        elif not name and split in splits_with_classes:
            problem = problem or "it lies beside the class folders, not in one"
        split = joined.splits.get(file.name, split)
        if problem or not split:
            beside = "class" if layout.split_level is None else "split"
            rejected.append(
                (file.name, problem or f"it lies beside the {beside} folders, not in one")
            )
        else:
            items.append(Item(split, file.name, (file,), None, name or ""))
    return joined.attach(items), rejected


def _number_classes(
    tree: FileTree,
    items: list[Item],
    found: set[str],
    empty: set[str],
    stated: set[str],
    labels_file: str | None,
) -> tuple[list[Item], list[str]]:
    """Returns the items and the classes in order. A class stated as a number keeps that number."""
    numbered = classes.numbered(stated) if stated else None
    in_folders = found - stated
    if labels_file:
        names = classes.read_labels(labels_file)
        if numbered and len(numbered) <= len(names) and not stated <= set(names):
            items, found = _with_names(items, names), in_folders
        if unknown := found - set(names):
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
    return items, names


def _with_names(items: Sequence[Item], names: Sequence[str]) -> list[Item]:
    by_number = {str(number): name for number, name in enumerate(names)}
    return [item._replace(group=by_number.get(item.group, item.group)) for item in items]


def _summary(
    items: Sequence[Item], class_names: Sequence[str], columns: Sequence[str]
) -> list[str]:
    by_split = collections.defaultdict(list)
    for item in items:
        by_split[item.split].append(item)
    more = ", ..." * (len(class_names) > 10)
    listed = (
        f"{len(class_names):,} ({', '.join(class_names[:10])}{more})" if class_names else "none"
    )
    lines = [f"Classes: {listed}"]
    for split, its in sorted(by_split.items())[:10]:
        ends = {item.key: item.group for item in (min(its), max(its))}
        shown = ", ".join(f"{key} ({name})" if name else key for key, name in ends.items())
        lines.append(f"Split {split}: {len(its):,}, such as {shown}")
    if columns:
        lines.append(f"Features from tables: {sample_names(columns, 10)}")
    return list(map(one_line, lines))
