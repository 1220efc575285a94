"""Reads videos from video files: `[<split>/][<class>/]<video>.mp4`."""

import array
import dataclasses
import io
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import simplejpeg

from shardwright.errors import BadInputError, UnsupportedInputError, UsageError
from shardwright.media import MediaOptions
from shardwright.media.image import jpeg
from shardwright.media.video import decode
from shardwright.media.video.kinds import has_video_extension
from shardwright.schema.encoding import make_encoder
from shardwright.schema.field import NO_LABEL, Example, Field, list_of
from shardwright.sources import labels
from shardwright.sources.base import Item, Listing, Processing, StillWorking
from shardwright.sources.folder import MediaType, list_tree, load_labels
from shardwright.sources.video.layouts import VideoOptions
from shardwright.storage.input_file import MAX_READ, FileRange, InputFile
from shardwright.storage.listing import FileTree
from shardwright.storage.scanning import Scan
from shardwright.util import concurrency

MAX_FRAMES = 10_000_000  # This is about four days at 30 frames a second.
_QUALITY = 90
_SPOOL_MEMORY = 16 << 20
_HEADER_SIZE = 256 << 10  # Opening a video reads about this much.
_SAMPLED_FILES = 8
_JPEG_BYTES_PER_PIXEL = 0.2  # A guess for photographic video, which only sizes the shards.

_FRAMES = (
    list_of("image/encoded", "image", packing="steps"),
    list_of("image/filename", "text", packing="steps"),
)


def list_videos(
    tree: FileTree,
    videos: Sequence[FileRange],
    others: Sequence[FileRange],
    options: VideoOptions,
    media: MediaOptions,
) -> Listing:
    """Its loader encodes each frame once, in the final form that `media` describes."""
    if options.schema:
        raise UsageError("schema is for SequenceExample records, not for video files")
    is_kept = options.video_layout == "file"
    if is_kept and (media.short_side or media.quality or media.restart_markers):
        raise UsageError(
            "The layout file keeps each file's bytes, so it cannot take short_side, quality or "
            "restart_markers"
        )
    own = (
        Field("sequence_id", "text"),
        Field("count", "int"),
        *([Field("video", "video")] if is_kept else _FRAMES),
    )
    kind = MediaType("video files", has_video_extension, features=tuple(f.name for f in own))
    listing = list_tree(dataclasses.replace(tree, files=[*videos, *others]), kind, options)
    label = Field("label", "label", class_names=tuple(listing.class_names))
    fields = (*own, *([label] if listing.class_names else []), *listing.fields)
    loader = _FileLoader(fields, options, media)
    items = listing.items
    if not is_kept:
        sample = [item.files[0] for item in _sample(items)]
        growth = tree.scan_one(Scan(loader.growth, (sample,), sample), _HEADER_SIZE)
        items = [item._replace(size=round(growth * item.files[0].size)) for item in items]
    is_final = not any(map(labels.media_features, items))
    processing = Processing(media="copy" if is_final else "convert")
    return dataclasses.replace(
        listing, items=items, fields=fields, loader=loader, processing=processing
    )


def are_the_examples(videos: Sequence[FileRange], images: Sequence[FileRange]) -> bool:
    """Whether a source with both holds video files and some pictures, or folders of frames."""
    stems = {posixpath.splitext(video.name)[0] for video in videos}
    return sum(posixpath.splitext(image.name)[0] not in stems for image in images) < len(videos)


def _sample(items: Sequence[Item]) -> list[Item]:
    return sorted(items, key=lambda item: item.key)[:: -(-len(items) // _SAMPLED_FILES) or 1]


@dataclasses.dataclass(frozen=True)
class _FileLoader:
    fields: Sequence[Field]
    options: VideoOptions
    media: MediaOptions

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        video = {"sequence_id": item.key, **load_labels(item, files)}
        if any(field.name == "label" for field in self.fields):
            video["label"] = item.group or NO_LABEL
        encode = make_encoder(self.fields)
        if self.options.video_layout == "file":
            data, count = files[0].read(), 0
            with decode.open_stream(io.BytesIO(data)) as stream:
                for _ in decode.frames(stream):
                    count += 1
                    yield StillWorking()
            yield encode({**video, "count": count, "video": data})
            return
        # Every frame is decoded before the first example, which needs their count. So a damaged
        # video is also left out whole.
        with tempfile.SpooledTemporaryFile(_SPOOL_MEMORY) as spool:
            frames, is_lazy = _Frames(spool), self.options.video_layout in ("frame", "clip")
            for number, data, times in self._encoded_frames(files[0]):
                frames.append(number, data, times)
                yield StillWorking()
                if not is_lazy and frames.size > MAX_READ:
                    raise BadInputError(
                        "its frames come to over 2 GB; pass --clip-length, --short-side, "
                        "--frame-rate or --video-layout file"
                    )
            names = [f"{item.key}/{number:06}.jpg" for number in frames.numbers]
            lists = {"count": len(frames), "image/encoded": [], "image/filename": names}
            encoded = frames if is_lazy else [frames[n] for n in range(len(frames))]
            yield {**encode({**video, **lists}), "image/encoded": encoded}

    def growth(self, root: str, sample: Sequence[FileRange]) -> float:
        """Estimates from some files' headers how many times larger their frames are."""
        files = [InputFile(root, where) for where in sample]
        sizes = [
            each for each in concurrency.prefetched(self._sizes, files, _SAMPLED_FILES) if each
        ]
        length = self.options.clip_length or 1
        overlap = length / (self.options.clip_stride or length)
        stored = sum(frames for _, frames in sizes)
        return overlap * stored / sum(file for file, _ in sizes) if stored else 1

    def _sizes(self, file: InputFile) -> tuple[int, float] | None:
        try:
            with file.open(1 << 16) as opened, decode.open_stream(opened) as stream:
                rate = self.options.frame_rate or decode.frame_rate(stream)
                count = decode.seconds(stream) * rate
                width, height = decode.shrunk(stream.width, stream.height, self.media.short_side)
        except BadInputError:
            return None  # The worker will report it.
        return (file.size, count * width * height * _JPEG_BYTES_PER_PIXEL) if count > 0 else None

    def _encoded_frames(self, file: InputFile) -> Iterator[tuple[int, bytes, int]]:
        upright = decode.Upright(self.media.short_side)
        with file.open() as opened, decode.open_stream(opened) as stream:
            for number, frame, times in decode.at_rate(stream, self.options.frame_rate):
                pixels = np.ascontiguousarray(upright.pixels(frame))
                data = simplejpeg.encode_jpeg(pixels, self.media.quality or _QUALITY, "RGB", "420")
                if self.media.restart_markers:
                    data = jpeg.with_restart_markers(data) or data
                yield number, data, times


class _Frames:
    """Keeps encoded frames in a file, so that a long video need not fit in memory."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._offsets, self._sizes = array.array("q"), array.array("q")
        self.numbers = array.array("q")  # Each frame's position in the video file.
        self.size = 0

    def append(self, number: int, data: bytes, times: int) -> None:
        if len(self) + times > MAX_FRAMES:
            raise UnsupportedInputError(f"it has over {MAX_FRAMES:,} frames; cut it up")
        self._offsets.extend([self._spool.tell()] * times)
        self._sizes.extend([self._spool.write(data)] * times)
        self.numbers.extend([number] * times)
        self.size += len(data) * times

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> bytes:
        self._spool.seek(self._offsets[index])
        return self._spool.read(self._sizes[index])
