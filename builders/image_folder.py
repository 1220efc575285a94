"""Builds `[<split>/]<class>/<image>`. docs/images.md has the details."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

import shardwright
from shardwright import InputFile, Item, Listing
from shardwright.media.image import kinds
from shardwright.media.image.decode import stored_size
from shardwright.schema.field import NO_LABEL, Example, Field
from shardwright.sources.base import Processing
from shardwright.sources.folder import IMAGES, list_folder, load_labels, read_image
from shardwright.sources.folder_options import FolderOptions
from shardwright.sources.masks import with_mask_types
from shardwright.util.options import check_choice, option

_IMAGE_AND_LABEL = {"tfds": ("image", "label"), "imagenet": ("image/encoded", "image/class/label")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageFolderOptions(FolderOptions):
    keys: str = option(
        "tfds", "store as image/encoded, image/class/label and so on", metavar="imagenet"
    )
    bit_depth: int = option(8, "16 keeps the values of 16-bit images (default: 8)", metavar="8|16")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("keys", self.keys, ("tfds", "imagenet"))
        check_choice("bit_depth", str(self.bit_depth), ("8", "16"))


@dataclasses.dataclass(frozen=True)
class ImageFolderSource:
    root: str
    options: FolderOptions = dataclasses.field(default_factory=FolderOptions)
    has_16_bits: bool = False

    def list(self) -> Listing:
        listing = with_mask_types(self, list_folder(self.root, IMAGES, self.options))
        if self.has_16_bits:
            listing = dataclasses.replace(listing, fields=[*map(_with_16_bits, listing.fields)])
        processing = dataclasses.replace(listing.processing, not_coordinates=("filename",))
        listing = dataclasses.replace(listing, processing=processing)
        if listing.items and not listing.class_names:
            note = (
                "No class folders: the label is -1. --label-pattern takes classes from names, and "
                "--label-table from a table."
            )
            return dataclasses.replace(listing, notes=[*listing.notes, note])
        return listing

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        yield {
            "image": read_image(files[0]),
            "label": item.group or NO_LABEL,
            "filename": item.key,
            **load_labels(item, files),
        }


class ImageNetKeysSource(ImageFolderSource):
    """Stores the same examples under the keys of the classic ImageNet TFRecords."""

    def list(self) -> Listing:
        listing = super().list()
        name = listing.processing.filename_feature and "image/filename"
        processing = Processing(
            finalize=_describe_stored_image,
            filename_feature=name,
            not_coordinates=("image/class/text", "image/filename", "image/height", "image/width"),
        )
        return dataclasses.replace(listing, processing=processing)

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        yield {
            "image/encoded": read_image(files[0]),
            "image/class/label": item.group or NO_LABEL,
            "image/class/text": item.group,
            "image/filename": item.key,
            "image/format": "",
            "image/height": 0,
            "image/width": 0,
            **load_labels(item, files),
        }


def _with_16_bits(field: Field) -> Field:
    return (
        field.replace(dtype="uint16") if field.is_mask and field.shape == (None, None, 1) else field
    )


def _describe_stored_image(example: Example) -> None:
    """The stored image may have been rotated, shrunk or converted since it was loaded."""
    data = example["image/encoded"]
    example["image/format"] = kinds.identify(data)
    example["image/width"], example["image/height"] = stored_size(data)


class ImageFolder(shardwright.Builder):
    """Images with a label each, from a folder for each class."""

    VERSION = "1.0.0"
    OPTIONS = ImageFolderOptions

    @property
    def SUPERVISED_KEYS(self) -> tuple[str, str]:  # type: ignore[override]
        return _IMAGE_AND_LABEL[self.options.keys]

    def source(self, root: str) -> shardwright.Source:
        if self.options.bit_depth == 16 and (self.settings.short_side or self.settings.quality):
            raise shardwright.UsageError("short_side and quality make JPEGs, which have 8 bits")
        is_classic = self.options.keys == "imagenet"
        source = ImageNetKeysSource if is_classic else ImageFolderSource
        return source(root, self.options, has_16_bits=self.options.bit_depth == 16)

    def features(self, listing: Listing) -> dict[str, Any]:
        image, label = _IMAGE_AND_LABEL[self.options.keys]
        is_deep = self.options.bit_depth == 16
        features = {
            image: tfds.features.Image(dtype=np.uint16) if is_deep else tfds.features.Image(),
            label: tfds.features.ClassLabel(names=listing.class_names),
        }
        if self.options.keys == "tfds":
            return {**features, "filename": tfds.features.Text()}
        return {
            **features,
            "image/class/text": tfds.features.Text(),
            "image/filename": tfds.features.Text(),
            "image/format": tfds.features.Text(),
            "image/height": np.int64,
            "image/width": np.int64,
        }
