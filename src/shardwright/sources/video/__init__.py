"""Reads videos, from video files, folders of frames or SequenceExample records."""

from shardwright.sources.video.layouts import VideoOptions
from shardwright.sources.video.source import VideoSource

__all__ = ["VideoOptions", "VideoSource"]
