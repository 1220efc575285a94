"""Builds `[<split>/]<class>/<image>`. docs/images.md has the details."""

from typing import Any

import numpy as np
import tensorflow_datasets as tfds

import shardwright
from shardwright.sources.image_folder import (
    ImageFolderOptions,
    ImageFolderSource,
    ImageNetKeysSource,
)

_IMAGE_AND_LABEL = {"tfds": ("image", "label"), "imagenet": ("image/encoded", "image/class/label")}


class ImageFolder(shardwright.Builder):
    """Images with a label each, from a folder for each class."""

    VERSION = "1.0.0"
    OPTIONS = ImageFolderOptions

    @property
    def SUPERVISED_KEYS(self) -> tuple[str, str]:  # type: ignore[override]
        return _IMAGE_AND_LABEL[self.options.keys]

    def source(self, root: str) -> shardwright.Source:
        is_classic = self.options.keys == "imagenet"
        return (ImageNetKeysSource if is_classic else ImageFolderSource)(root, self.options)

    def features(self, listing: shardwright.Listing) -> dict[str, Any]:
        image, label = _IMAGE_AND_LABEL[self.options.keys]
        features = {
            image: tfds.features.Image(),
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
