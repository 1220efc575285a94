"""The video source, which reads records, frames or video files, and applies a layout."""

import dataclasses

from shardwright.errors import UsageError
from shardwright.formats.file_sets import list_files
from shardwright.formats.tfrecord import discovery
from shardwright.media import MediaOptions
from shardwright.media.video.kinds import has_video_extension
from shardwright.sources.base import Listing
from shardwright.sources.folder import IMAGES
from shardwright.sources.folder_options import FolderOptions
from shardwright.sources.settings import settings_of
from shardwright.sources.video.frames import list_frames
from shardwright.sources.video.layouts import VideoLayout, VideoOptions
from shardwright.sources.video.records import list_records


@dataclasses.dataclass(frozen=True)
class VideoSource:
    root: str
    options: VideoOptions
    media: MediaOptions  # Those of the build, so that a video file's frames are encoded once.

    def list(self) -> Listing:
        options, listing = self.options, self._list_videos()
        notes = [*listing.notes]
        if options.video_layout == "clip":
            notes.append(
                "A short last clip repeats its last frame; clip_frames counts the real ones."
                if options.last_clip == "pad"
                else "The frames after a video's last whole clip are dropped."
            )
        assert listing.loader, "each kind of video has a loader"
        layout = VideoLayout(listing.loader, listing.fields, options)
        return dataclasses.replace(
            listing,
            notes=notes,
            settings=settings_of(options),
            fields=layout.fields,
            loader=layout,
            processing=dataclasses.replace(listing.processing, finalize=layout.check_frame_sizes),
        )

    def _list_videos(self) -> Listing:
        """Returns a listing whose loader yields whole videos."""
        if self.options.tar_order:
            raise UsageError("tar_order is for images and audio")
        tree = list_files(self.root)
        frames = [file for file in tree.files if IMAGES.has_extension(file.name)]
        videos = [file for file in tree.files if has_video_extension(file.name)]
        named = {file.name for file in (*frames, *videos)}
        unsure = [file for file in tree.files if file.name not in named]
        shards, others = discovery.choose(dataclasses.replace(tree, files=unsure))
        if videos and not shards:
            from shardwright.sources.video import files  # Late: only video files need PyAV.

            if files.are_the_examples(videos, frames):
                return files.list_videos(tree, videos, [*others, *frames], self.options, self.media)
        if self.options.frame_rate or self.options.video_layout == "file":
            raise UsageError("frame_rate and the layout file are for a source of video files")
        others = [*others, *videos]
        if shards or tree.is_one_file:
            for name, default in vars(FolderOptions()).items():
                if getattr(self.options, name) != default:
                    raise UsageError(f"{name} is for folders of frames, not for records")
            skipped = [*others, *frames] if shards else []
            return list_records(tree, shards or tree.files, skipped, self.options.schema)
        more, others = dataclasses.replace(tree, files=others).choose(
            IMAGES.has_extension, IMAGES.sniff, IMAGES.sniff_size
        )
        return list_frames(tree, [*frames, *more], others, self.options)
