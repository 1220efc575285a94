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
from shardwright.media.image import jpeg, png_encoder
from shardwright.media.video import decode, pixels
from shardwright.schema.encoding import make_encoder
from shardwright.schema.field import NO_LABEL, Example, Field, list_of
from shardwright.sources import labels
from shardwright.sources.base import Item, Listing, Processing, StillWorking
from shardwright.sources.folder import MediaType, list_tree, load_labels
from shardwright.sources.video.frames import DEEP_NOTE, GRAY16_FRAME, starts_deep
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
_PNG_BYTES_PER_PIXEL = 0.8  # Likewise, for depth.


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
    deep = starts_deep(tree, sorted(videos, key=lambda file: file.name), _is_deep, _HEADER_SIZE)
    own = _own_fields(is_kept, deep)
    names = {video.name for video in videos}
    kind = MediaType("video files", names.__contains__, features=tuple(f.name for f in own))
    listing = list_tree(dataclasses.replace(tree, files=[*videos, *others]), kind, options)
    label = Field("label", "label", class_names=tuple(listing.class_names))
    fields = (*own, *([label] if listing.class_names else []), *listing.fields)
    loader = _FileLoader(fields, options, media, deep)
    items = listing.items
    if not is_kept:
        sample = [item.files[0] for item in _sample(items)]
        growth = tree.scan_one(Scan(loader.growth, (sample,), sample), _HEADER_SIZE)
        items = [item._replace(size=round(growth * item.files[0].size)) for item in items]
    is_final = not any(map(labels.media_features, items))
    processing = Processing(media="copy" if is_final else "convert", revision=0 if is_kept else 1)
    notes = [*listing.notes, *([DEEP_NOTE] if deep and not is_kept else [])]
    return dataclasses.replace(
        listing, items=items, notes=notes, fields=fields, loader=loader, processing=processing
    )


def _own_fields(is_kept: bool, deep: bool) -> list[Field]:
    context = [Field("sequence_id", "text"), Field("count", "int")]
    if is_kept:
        return [*context, Field("video", "video", dtype="uint16" if deep else None)]
    return [
        *context,
        list_of("image/encoded", GRAY16_FRAME if deep else "image", packing="steps"),
        list_of("image/filename", "text", packing="steps"),
    ]


def _is_deep(root: str, video: FileRange) -> bool:
    with InputFile(root, video).open(1 << 16) as opened, decode.open_stream(opened) as stream:
        return pixels.is_deep(next(decode.frames(stream)))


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
    deep: bool  # Whether the videos are gray of over 8 bits.

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        video = {"sequence_id": item.key, **load_labels(item, files)}
        if any(field.name == "label" for field in self.fields):
            video["label"] = item.group or NO_LABEL
        encode = make_encoder(self.fields)
        if self.options.video_layout == "file":
            data, count = files[0].read(), 0
            with decode.open_stream(io.BytesIO(data)) as stream:
                for frame in decode.frames(stream):
                    pixels.check(frame, self.deep)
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
            extension = "png" if self.deep else "jpg"
            names = [f"{item.key}/{number:06}.{extension}" for number in frames.numbers]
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
                short_side = None if self.deep else self.media.short_side
                coded = stream.codec_context
                width, height = pixels.shown_size(stream, coded.width, coded.height, short_side)
        except BadInputError:
            return None  # The worker will report it.
        per_pixel = _PNG_BYTES_PER_PIXEL if self.deep else _JPEG_BYTES_PER_PIXEL
        return (file.size, count * width * height * per_pixel) if count > 0 else None

    def _encoded_frames(self, file: InputFile) -> Iterator[tuple[int, bytes, int]]:
        with file.open() as opened, decode.open_stream(opened) as stream:
            converter = pixels.Converter(stream, self.media.short_side)
            for number, frame, times in decode.at_rate(stream, self.options.frame_rate):
                pixels.check(frame, self.deep)
                yield number, self._encoded(np.ascontiguousarray(converter.pixels(frame))), times

    def _encoded(self, frame: np.ndarray) -> bytes:
        if self.deep:
            return png_encoder.encode_png(frame)
        data = simplejpeg.encode_jpeg(frame, self.media.quality or _QUALITY, "RGB", "420")
        if self.media.restart_markers:
            return jpeg.with_restart_markers(data) or data
        return data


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
