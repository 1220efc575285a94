"""Lists a tree of media files as items, with a split and a class for each."""

import dataclasses
from collections.abc import Callable, Sequence

from shardwright.errors import BuildError
from shardwright.formats.file_sets import logical_paths
from shardwright.media.audio import kinds as audio
from shardwright.media.image import kinds as images
from shardwright.schema.field import Example
from shardwright.sources import labels, sidecars, sound_only, tar_blocks
from shardwright.sources.base import Item, Listing
from shardwright.sources.classification import classify
from shardwright.sources.folder_options import FolderOptions
from shardwright.sources.layout import find_layout
from shardwright.sources.settings import settings_of
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree, Walk
from shardwright.util.terminal import sample_names

_SNIFF_FIRST_SIZE = 32 << 20


@dataclasses.dataclass(frozen=True)
class MediaType:
    """Recognizes the files that are examples. `features` are the names that its builder uses."""

    plural: str
    has_extension: Callable[[str], bool]
    sniff: Callable[[bytes], object] | None = None  # Without it, only the extension counts.
    sniff_size: int = 0
    features: tuple[str, ...] = ()
    extensions: str = ""  # The regular expression behind `has_extension`, if there is a `sniff`.
    find_more: Callable[[FileTree], set[str]] | None = None  # For those that no head can tell.


IMAGES = MediaType(
    "images",
    images.has_image_extension,
    images.sniff,
    images.SNIFF_SIZE,
    ("image", "filename"),
    images.EXTENSIONS.pattern,
)
AUDIO = MediaType(
    "audio files",
    audio.has_audio_extension,
    audio.sniff,
    audio.SNIFF_SIZE,
    ("audio", "filename", "sample_rate", "channels", "num_samples"),
    audio.EXTENSIONS.pattern,
    sound_only.find,
)


def read_image(file: InputFile) -> bytes:
    if file.size > _SNIFF_FIRST_SIZE:
        images.identify(file.head(256))  # This rejects a video, say, before it fills memory.
    return file.read()


def list_folder(root: str, media: MediaType, options: FolderOptions) -> Listing:
    walk, is_media = Walk(root), media.has_extension
    if options.tar_order or tar_blocks.seems_too_large(walk, is_media, options):
        blocks = tar_blocks.list_blocks(walk, is_media, media.plural, media.features, options)
        if options.tar_order or sum(item.count for item in blocks.items) > tar_blocks.MAX_LISTED:
            return blocks
        walk = Walk(root)
    sniffed = {media.extensions: 0, "": media.sniff_size} if media.sniff else {}
    tree = walk.with_members({**sidecars.HEADS, **sniffed}, logical_paths)
    more = media.find_more(tree) if media.find_more else None
    if more:
        media = dataclasses.replace(media, has_extension=lambda n: n in more or is_media(n))
    return dataclasses.replace(list_tree(tree, media, options), settings=settings_of(options))


def list_tree(tree: FileTree, media: MediaType, options: FolderOptions) -> Listing:
    """An item's key is its file's name, and its group is its class. Sidecars follow the file."""
    beside = {} if options.sidecars == "no" else sidecars.take(tree, media.has_extension)
    files, others = choose_media(tree, media)
    folders, are_common = set(map(tree.folder, files)), 2 * len(beside) > len(files)
    layout = find_layout(folders, options.layout, are_common, tree.archives_of(files))
    # Class folders are a complete dataset, whatever else lies in them.
    has_classes = any(not (layout.place(folder)[1] or "0").isdecimal() for folder in folders)
    if options.sidecars == "auto" and (has_classes or not are_common):
        others += sidecars.drop_loose(tree, beside)
    sidecars.check(tree, beside)
    stated = sidecars.read_classes(tree, beside)
    fields = sidecars.fields(sidecars.count(beside.values()), len(files), media.features)
    taken = [*media.features, *(field.name for field in fields)]
    listing = classify(tree, files, others, media.plural, options, stated, layout, taken, folders)
    if not beside:
        if options.sidecars == "auto":
            sidecars.require_whole_examples(tree, listing.items)
        return listing
    keys = [item.key for item in listing.items]
    if options.sidecars == "auto":
        sidecars.require_unshared(tree.root, beside, keys)
        sidecars.require_whole_examples(tree, listing.items)
    return dataclasses.replace(
        listing,
        items=sidecars.attach(listing.items, beside, media.features),
        notes=[*listing.notes, *sidecars.notes(beside, keys, media.features)],
        fields=[*fields, *listing.fields],
    )


def load_labels(item: Item, files: Sequence[InputFile]) -> Example:
    """Returns the features of a `list_folder` item that come from tables and sidecars."""
    row = labels.values(item)
    if len(files) == 1:
        return dict(row)
    names = labels.media_features(item)
    joined = {name: file.read() for name, file in zip(names, files[1:], strict=False)}
    return {**row, **joined, **sidecars.load(item, files[1 + len(names) :])}


def choose_media(tree: FileTree, media: MediaType) -> tuple[Sequence[FileRange], list[FileRange]]:
    files, others = tree.choose(media.has_extension, media.sniff, media.sniff_size)
    if not files and not tree.broken:
        only = f", only {sample_names(file.name for file in others)}" if others else ""
        raise BuildError(f"{tree.root} holds no {media.plural}{only}")
    return files, others
