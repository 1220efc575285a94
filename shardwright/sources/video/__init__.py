"""Reads videos, from folders of frames or from SequenceExample records."""

from shardwright.sources.video.layouts import VideoOptions
from shardwright.sources.video.source import VideoSource

__all__ = ["VideoOptions", "VideoSource"]
