"""Builds video files, SequenceExample shards or folders of frames. See docs/video.md."""

import shardwright
from shardwright.sources.video import VideoOptions, VideoSource


class VideoSequences(shardwright.Builder):
    """Videos as encoded frames, with their context and what is known of each frame."""

    VERSION = "1.0.0"
    OPTIONS = VideoOptions

    def source(self, root: str) -> shardwright.Source:
        return VideoSource(root, self.options, self.settings.media_options())
