"""Builds `[<split>/][<class>/]<audio>`. docs/audio.md has the details."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

import shardwright
from shardwright.schema.field import NO_LABEL, Field
from shardwright.sources import labels
from shardwright.sources.folder import AUDIO, list_folder, load_labels
from shardwright.sources.folder_options import FolderOptions
from shardwright.util import spilling


class AudioFolder(shardwright.Builder):
    """Audio files as they are, with a label each if they lie in class folders."""

    VERSION = "1.0.0"
    OPTIONS = FolderOptions
    SUPERVISED_KEYS = ("audio", "label")
    FEATURES = {
        "audio": shardwright.Audio(),
        "sample_rate": np.int64,
        "channels": np.int64,
        "num_samples": np.int64,
        "filename": tfds.features.Text(),
    }

    def items(self, root: str) -> shardwright.Listing:
        return list_recordings(root, self.options)

    @staticmethod
    def examples(
        item: shardwright.Item, files: Sequence[shardwright.InputFile]
    ) -> Iterator[dict[str, Any]]:
        audio = files[0].read()
        yield {
            "audio": audio,
            **shardwright.describe_audio(audio)._asdict(),
            "filename": item.key,
            **({"label": item.group or NO_LABEL} if item.meta is True else {}),
            **load_labels(item, files),
        }


def list_recordings(root: str, options: FolderOptions) -> shardwright.Listing:
    """Lists the audio files. If the dataset has labels, each item's `meta` says so."""
    listing = list_folder(root, AUDIO, options)
    if not listing.class_names:
        return listing
    label = Field("label", "label", class_names=tuple(listing.class_names))
    labelled = (
        labels.with_value(item, "label", item.group or NO_LABEL)
        if item.meta
        else item._replace(meta=True)
        for item in listing.items
    )
    items = spilling.derive(listing.items, labelled)
    return dataclasses.replace(listing, items=items, fields=[label, *listing.fields])
