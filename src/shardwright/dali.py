"""Feeds NVIDIA DALI. docs/dali.md has whole pipelines."""

from shardwright.readers.dali import SequenceSource, tfrecord_arguments

__all__ = ["SequenceSource", "tfrecord_arguments"]
