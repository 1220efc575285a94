"""Lists a tree of media files as items, with a split and a class for each."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from shardwright.errors import BuildError, UsageError
from shardwright.media.audio import kinds as audio
from shardwright.media.image import kinds as images
from shardwright.options import check_choice, option
from shardwright.schema import classes
from shardwright.sources import sidecars
from shardwright.sources.base import Item, Listing
from shardwright.splits import DEFAULT_SPLIT, LAYOUTS, Layout, find_layout, is_split_name
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree, list_files
from shardwright.terminal import sample_names

_SNIFF_FIRST_SIZE = 32 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class FolderOptions:
    """See docs/folders.md: each field has a `build` option of the same name."""

    layout: str = option(
        "auto", "what the top folders are (default: auto)", metavar="classes|splits"
    )
    labels_file: str | None = option(None, "the classes in order, one on each line", metavar="FILE")
    label_pattern: str | None = option(
        None, "take the class from a (group) in file names", metavar="REGEX"
    )

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, LAYOUTS)
        if self.label_pattern is not None:
            try:
                groups = re.compile(self.label_pattern).groups
            except re.error as error:
                raise UsageError(f"label_pattern {self.label_pattern!r}: {error}") from error
            if groups != 1:
                raise UsageError(
                    f"label_pattern {self.label_pattern!r} needs one (group), around the class"
                )


@dataclasses.dataclass(frozen=True)
class MediaType:
    """Recognizes the files that are examples."""

    plural: str
    has_extension: Callable[[str], bool]
    sniff: Callable[[bytes], object]
    sniff_size: int


IMAGES = MediaType("images", images.has_image_extension, images.sniff, images.SNIFF_SIZE)
AUDIO = MediaType("audio files", audio.has_audio_extension, audio.sniff, audio.SNIFF_SIZE)


def read_image(file: InputFile) -> bytes:
    if file.size > _SNIFF_FIRST_SIZE:
        images.identify(file.head(256))  # This rejects a video, say, before it fills memory.
    return file.read()


def list_folder(root: str, media: MediaType, options: FolderOptions) -> Listing:
    """An item's key is its file's name, and its group is its class. Sidecars follow the file."""
    tree = list_files(root)
    beside = sidecars.take(tree, media.has_extension)
    files, others = choose_media(tree, media)
    stated = sidecars.read_classes(tree, beside)
    listing = classify(tree, files, others, media.plural, options, stated)
    if not beside:
        return listing
    items = [
        item._replace(files=(*item.files, *beside.get(item.key, {}).values()))
        for item in listing.items
    ]
    notes = [*listing.notes, *sidecars.notes(beside, [item.key for item in items])]
    fields = sidecars.fields(beside, len(files))
    return dataclasses.replace(listing, items=items, notes=notes, fields=fields)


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
) -> Listing:
    """Lists an item for each file. Its class comes from `stated`, or else from its path."""
    folders = set(map(tree.folder, files))
    layout = find_layout(folders, options.layout)
    items, rejected = _place(tree, files, layout, options.label_pattern, stated)
    notes = [
        *filter(None, [layout.note, None if stated else _note_on_unshared_classes(items)]),
    ]
    if others:
        notes.append(
            f"Skipped files that are not {plural}: {sample_names(f.name for f in others)}."
        )

    splits = {item.split for item in items}
    found = {item.group for item in items} - {""}
    if layout.has_splits:
        paths = (*tree.empty_folders, *map(tree.place, others))
        tops = {path.partition("/")[0] for path in paths if "/" in path}
        tops -= {folder.partition("/")[0] for folder in folders}
        rejected += [(f"{top}/", f"a split with no {plural}") for top in tops if is_split_name(top)]
    empty = set()
    if found and not options.label_pattern and not stated:
        places = map(layout.place, tree.empty_folders)
        empty = {name for split, name in places if name and split in splits} - found
    if empty:
        notes.append(f"Classes with no {plural}: {sample_names(empty)}.")
    if found and (unlabelled := {item.split for item in items if not item.group}):
        notes.append(f"No classes in {sample_names(unlabelled)}: the label there is -1.")

    numbered = classes.numbered(found) if stated else None
    if options.labels_file:
        class_names = classes.read_labels(options.labels_file)
        if numbered and len(numbered) <= len(class_names) and not found <= set(class_names):
            named = dict(zip(numbered, class_names, strict=False))
            items = [item._replace(group=named.get(item.group, "")) for item in items]
        elif unknown := found - set(class_names):
            raise BuildError(
                f"{options.labels_file} lacks classes that {tree.root} has: {sample_names(unknown)}"
            )
    else:
        # An empty class keeps its number, as in Keras.
        class_names = numbered or sorted(found | empty)
    classes.check_storable(class_names)
    rejected = sorted({*rejected, *tree.broken})
    listing = Listing.of_files(tree, items, rejected, notes)
    return dataclasses.replace(listing, class_names=class_names)


def _place(
    tree: FileTree,
    files: Sequence[FileRange],
    layout: Layout,
    label_pattern: str | None,
    stated: Mapping[str, str],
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
        elif split in splits_with_stated:
            name = stated.get(file.name)
            problem = problem or (None if name else "it has no .cls file, as the others do")
            name = None if name == "-1" else name
        elif not name and split in splits_with_classes:
            problem = problem or "it lies beside the class folders, not in one"
        if problem or not split:
            rejected.append((file.name, problem or "it lies beside the split folders, not in one"))
        else:
            items.append(Item(split, file.name, (file,), None, name or ""))
    return items, rejected


def _note_on_unshared_classes(items: Iterable[Item]) -> str | None:
    """Catches a folder such as `val/images/`, which is not meant as a class."""
    pairs = {(item.split, item.group) for item in items if item.group}
    trained = {name for split, name in pairs if split == DEFAULT_SPLIT}
    apart = {split for split, _ in pairs} - {split for split, name in pairs if name in trained}
    if not (trained and apart):
        return None
    names = {name for split, name in pairs if split in apart}
    advice = f"Check that these are classes: {sample_names(names)}."
    return f"No class of {sample_names(apart)} is in train. {advice}"
