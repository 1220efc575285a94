"""Builds Libri-Light, whole or cut into clips. docs/audio.md has the details."""

import numpy as np
import tensorflow_datasets as tfds

import shardwright
from shardwright.sources.librilight import LibriLightOptions, LibriLightSource


class Librilight(shardwright.Builder):
    """Read English speech with no transcripts, as FLAC, with the stretches that hold a voice."""

    VERSION = "1.0.0"
    OPTIONS = LibriLightOptions
    FEATURES = {
        "id": tfds.features.Text(),
        "audio": shardwright.Audio(),
        "sample_rate": np.int64,
        "channels": np.int64,
        "num_samples": np.int64,
        "speaker_id": np.int64,
        "book_id": np.int64,
        "snr": np.float64,
        "voice_activity": tfds.features.Tensor(shape=(None, 2), dtype=np.float64),
    }

    def source(self, root: str) -> shardwright.Source:
        return LibriLightSource(root, self.options)
