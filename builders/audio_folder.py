"""Builds `[<split>/][<class>/]<audio>`. docs/audio.md has the details."""

import numpy as np
import tensorflow_datasets as tfds

import shardwright
from shardwright.sources.audio_folder import AudioFolderSource
from shardwright.sources.folder import FolderOptions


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

    def source(self, root: str) -> shardwright.Source:
        return AudioFolderSource(root, self.options)
