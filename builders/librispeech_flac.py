"""Builds LibriSpeech, keeping its FLAC. docs/audio.md has the details."""

import numpy as np
import tensorflow_datasets as tfds

import shardwright
from shardwright.sources.librispeech import LibriSpeechSource


class LibrispeechFlac(shardwright.Builder):
    """Read English speech with transcripts, as FLAC."""

    VERSION = "1.0.0"
    SUPERVISED_KEYS = ("audio", "text")
    FEATURES = {
        "id": tfds.features.Text(),
        "audio": shardwright.Audio(),
        "sample_rate": np.int64,
        "channels": np.int64,
        "num_samples": np.int64,
        "text": tfds.features.Text(),
        "speaker_id": np.int64,
        "chapter_id": np.int64,
    }

    def source(self, root: str) -> shardwright.Source:
        return LibriSpeechSource(root)
