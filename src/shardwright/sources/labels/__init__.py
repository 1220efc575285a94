"""Joins tables of labels, and lists of splits, to the files of a folder."""

from shardwright.sources.labels.joining import (
    Joined,
    hints,
    is_metadata,
    join,
    media_features,
    values,
    with_value,
)

__all__ = ["Joined", "hints", "is_metadata", "join", "media_features", "values", "with_value"]
