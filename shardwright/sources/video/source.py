"""Videos, from records or from folders of frames, in the layout that is asked for."""

import dataclasses
from collections.abc import Iterator, Sequence

from shardwright.errors import BadInputError, UsageError
from shardwright.formats.tfrecord import discovery
from shardwright.media.image import kinds as image_kinds
from shardwright.media.image.decode import stored_size
from shardwright.schema.field import Example
from shardwright.schema.traversal import BadElementError
from shardwright.settings import Settings
from shardwright.sources.base import InputFile, Item, Listing
from shardwright.sources.folder import FolderOptions
from shardwright.sources.hooks import Hooks
from shardwright.sources.image_folder import IMAGES
from shardwright.sources.video.frames import VideoFrames
from shardwright.sources.video.layouts import VideoLayout, VideoOptions
from shardwright.sources.video.records import VideoRecords
from shardwright.storage.listing import list_files


class VideoSource(Hooks):
    """`list` settles the fields, which `load` then needs."""

    def __init__(self, root: str, options: VideoOptions) -> None:
        self.root = root
        self._options = options
        self._videos: VideoFrames | VideoRecords = VideoFrames(options)

    def list(self) -> Listing:
        tree = list_files(self.root)
        frames = [file for file in tree.files if image_kinds.has_image_extension(file.name)]
        unsure = [file for file in tree.files if not image_kinds.has_image_extension(file.name)]
        shards, others = discovery.choose(dataclasses.replace(tree, files=unsure))
        if shards or tree.is_one_file:
            for name, default in vars(FolderOptions()).items():
                if getattr(self._options, name) != default:
                    raise UsageError(f"{name} is for folders of frames, not for records")
            self._videos = VideoRecords(self._options.schema)
            listing = self._videos.list(
                tree, shards or tree.files, [*others, *frames] if shards else []
            )
        else:
            more, others = dataclasses.replace(tree, files=others).choose(
                IMAGES.has_extension, IMAGES.sniff, IMAGES.sniff_size
            )
            listing = self._videos.list(tree, [*frames, *more], others)
        options = self._options
        notes = [*listing.notes]
        if options.video_layout == "clip":
            notes.append(
                "A short last clip repeats its last frame; clip_frames counts the real ones."
                if options.last_clip == "pad"
                else "The frames after a video's last whole clip are left out."
            )
        settings = dataclasses.asdict(dataclasses.replace(options, schema=None, labels_file=None))
        fields = VideoLayout(self._videos.fields, options).fields
        return dataclasses.replace(listing, notes=notes, settings=settings, fields=fields)

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        video = self._videos.load(item, files)
        return VideoLayout(self._videos.fields, self._options).examples(video)

    def finish(self, example: Example) -> None:
        """TFDS decodes the frames of a video into one tensor."""
        for field in self._videos.fields if self._options.video_layout == "video" else ():
            if field.packing == "steps" and field.element.kind == "image":
                sizes = list(map(stored_size, example[field.name] or ()))
                if odd := next((n for n, size in enumerate(sizes) if size != sizes[0]), None):
                    raise BadInputError(
                        f"{field.name}[{odd}] is {sizes[odd]}, and the first frame is {sizes[0]}; "
                        "frames that differ in size need another --video-layout"
                    )

    def file_of(self, example: Example, error: BadInputError) -> str | None:
        name = example["image/filename"] if isinstance(self._videos, VideoFrames) else None
        return name[error.index] if name and isinstance(error, BadElementError) else name

    def media_settings(self, settings: Settings) -> Settings:
        """A record's annotations refer to its frames as they are stored, so none is turned."""
        is_records = isinstance(self._videos, VideoRecords)
        return dataclasses.replace(settings, keep_orientation=True) if is_records else settings
