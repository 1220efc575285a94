"""The video source, which reads records, frames or video files, and applies a layout."""

import dataclasses

from shardwright.errors import BadInputError, UsageError
from shardwright.formats.file_sets import list_files
from shardwright.formats.tfrecord import discovery
from shardwright.media import MediaOptions, ogg
from shardwright.media.video import kinds
from shardwright.sources.base import Listing
from shardwright.sources.folder import IMAGES
from shardwright.sources.folder_options import FolderOptions
from shardwright.sources.settings import settings_of
from shardwright.sources.video.frames import list_frames
from shardwright.sources.video.layouts import VideoLayout, VideoOptions
from shardwright.sources.video.records import list_records
from shardwright.storage.input_file import FileRange
from shardwright.storage.listing import FileTree
from shardwright.storage.placeholders import reject_placeholder_file

_TYPESCRIPT_EXTENSIONS = (".ts", ".mts")

_OWN_FEATURES = (
    "sequence_id",
    "count",
    "image/filename",
    "frame_index",
    "clip_start",
    "clip_frames",
)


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
            processing=dataclasses.replace(
                listing.processing, finalize=layout.check_frame_sizes, not_coordinates=_OWN_FEATURES
            ),
        )

    def _list_videos(self) -> Listing:
        """Returns a listing whose loader yields whole videos."""
        if self.options.tar_order:
            raise UsageError("tar_order is for images and audio")
        tree = list_files(self.root)
        frames = [file for file in tree.files if IMAGES.has_extension(file.name)]
        videos = _video_files(tree)
        named = {file.name for file in (*frames, *videos)}
        unsure = [file for file in tree.files if file.name not in named]
        shards, others = discovery.choose(dataclasses.replace(tree, files=unsure))
        if videos and not shards:
            from shardwright.sources.video import files  # Late: only video files need PyAV.

            if files.are_the_examples(videos, frames):
                return files.list_videos(tree, videos, [*others, *frames], self.options, self.media)
        if self.options.frame_rate or self.options.video_layout == "file":
            raise UsageError("frame_rate and the layout file are for a source of video files")
        if shards or tree.is_one_file:
            for name, default in vars(FolderOptions()).items():
                if getattr(self.options, name) != default:
                    raise UsageError(f"{name} is for folders of frames, not for records")
            skipped = [*others, *videos, *frames] if shards else []
            return list_records(tree, shards or tree.files, skipped, self.options.schema)
        more, others = dataclasses.replace(tree, files=others).choose(
            IMAGES.has_extension, IMAGES.sniff, IMAGES.sniff_size
        )
        return list_frames(tree, [*frames, *more], videos, others, self.options)


def _video_files(tree: FileTree) -> list[FileRange]:
    """TypeScript has the extensions of transport streams, so for those the content decides."""
    named = [file for file in tree.files if kinds.has_video_extension(file.name)]
    unsure = [file for file in named if file.name.endswith(_TYPESCRIPT_EXTENSIONS)]
    heads = tree.read(unsure, kinds.HEAD_SIZE)
    scripts = {file.name for file, head in zip(unsure, heads, strict=True) if _is_script(head)}
    return [*(file for file in named if file.name not in scripts), *_ogg_videos(tree)]


def _ogg_videos(tree: FileTree) -> list[FileRange]:
    """A file named .ogg usually holds only sound."""
    files = [file for file in tree.files if file.name.lower().endswith(".ogg")]
    heads = zip(files, tree.read(files, kinds.HEAD_SIZE), strict=True)
    return [file for file, head in heads if isinstance(head, bytes) and ogg.has_video(head)]


def _is_script(head: bytes | BadInputError) -> bool:
    """What a failed download leaves counts as a video, so that it is reported."""
    if isinstance(head, BadInputError) or b"\0" in head or kinds.sniff(head):
        return False
    try:
        reject_placeholder_file(head, "a video")
    except BadInputError:
        return False
    return True
