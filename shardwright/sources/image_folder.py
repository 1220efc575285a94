"""A folder of images: `[<split>/]<class>/<image>`."""

import dataclasses
from collections.abc import Iterator, Sequence

from shardwright.media.image import kinds
from shardwright.media.image.decode import stored_size
from shardwright.options import check_choice
from shardwright.schema.field import NO_LABEL, Example
from shardwright.sources import sidecars
from shardwright.sources.base import InputFile, Item, Listing
from shardwright.sources.folder import FolderOptions, MediaType, list_folder
from shardwright.sources.hooks import Hooks

IMAGES = MediaType("images", kinds.has_image_extension, kinds.sniff, kinds.SNIFF_SIZE)
_SUSPICIOUS_SIZE = 32 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageFolderOptions(FolderOptions):
    keys: str = "tfds"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("keys", self.keys, ("tfds", "imagenet"))


@dataclasses.dataclass(frozen=True)
class ImageFolderSource:
    root: str
    options: FolderOptions = dataclasses.field(default_factory=FolderOptions)

    def list(self) -> Listing:
        listing = list_folder(self.root, IMAGES, self.options)
        if listing.items and not listing.class_names:
            note = "No class folders: the label is -1. --label-pattern takes classes from names."
            return dataclasses.replace(listing, notes=[*listing.notes, note])
        return listing

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        yield {
            "image": read_image(files[0]),
            "label": item.group or NO_LABEL,
            "filename": item.key,
            **sidecars.load(files[1:]),
        }


class ImageNetKeysSource(ImageFolderSource, Hooks):
    """Under the keys of the classic ImageNet TFRecords."""

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        yield {
            "image/encoded": read_image(files[0]),
            "image/class/label": item.group or NO_LABEL,
            "image/class/text": item.group,
            "image/filename": item.key,
            "image/format": "",
            "image/height": 0,
            "image/width": 0,
            **sidecars.load(files[1:]),
        }

    def finish(self, example: Example) -> None:
        """These describe the stored image, which may have been turned, shrunk or converted."""
        data = example["image/encoded"]
        example["image/format"] = kinds.identify(data)
        example["image/width"], example["image/height"] = stored_size(data)


def read_image(file: InputFile) -> bytes:
    if file.size > _SUSPICIOUS_SIZE:
        kinds.identify(file.head(256))  # Refuses a video, say, before it fills memory.
    return file.read()
