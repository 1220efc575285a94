"""The ways to store a video: whole, as a SequenceExample, in frames or clips, or as its file."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from shardwright.errors import BadInputError, UsageError
from shardwright.media.image.decode import stored_size
from shardwright.schema.field import MAX_KEYED, Example, Field, StoredExample, free_name
from shardwright.sources.base import Item, Loader, StillWorking
from shardwright.sources.folder_options import FolderOptions
from shardwright.storage.input_file import InputFile
from shardwright.util.options import check_choice, check_int, option

LAYOUTS = ("video", "sequence", "frame", "clip", "file")
_MAX_FRAME_RATE = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class VideoOptions(FolderOptions):
    """See docs/video.md: each field has a `build` option of the same name."""

    video_layout: str | None = option(
        None,
        "what a record holds (default: video, or clip given a length)",
        metavar="|".join(LAYOUTS),
    )
    clip_length: int | None = option(None, "store clips of this length", metavar="FRAMES")
    clip_stride: int | None = option(
        None, "the step between clips (default: their length)", metavar="FRAMES"
    )
    last_clip: str = option(
        "pad", "what to do with a short last clip (default: pad)", metavar="pad|drop"
    )
    frame_rate: float | None = option(
        None, "take this many frames a second from video files (default: all)", metavar="FPS"
    )
    schema: str | None = option(
        None, "the features, as `shardwright schema` prints them", metavar="FILE"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        layout = self.video_layout or ("video" if self.clip_length is None else "clip")
        object.__setattr__(self, "video_layout", layout)
        check_choice("video_layout", layout, LAYOUTS)
        check_choice("last_clip", self.last_clip, ("pad", "drop"))
        rate = self.frame_rate
        if rate is not None:
            if not (isinstance(rate, int | float) and 0 < rate <= _MAX_FRAME_RATE):
                raise UsageError(
                    f"frame_rate must be over 0 and at most {_MAX_FRAME_RATE}; got {rate!r}"
                )
            if layout == "file":
                raise UsageError("The layout file keeps every frame, so it cannot take frame_rate")
            object.__setattr__(self, "frame_rate", float(rate))
        if layout == "clip":
            check_int("clip_length", self.clip_length, most=MAX_KEYED)
            if self.clip_stride is not None:
                check_int("clip_stride", self.clip_stride)
        elif (self.clip_length, self.clip_stride) != (None, None):
            raise UsageError(f"clip_length and clip_stride are for clips, not the layout {layout}")


class VideoLayout:
    """Cuts the whole videos of another loader, whose lists of frames have the packing "steps"."""

    def __init__(self, videos: Loader, video: Sequence[Field], options: VideoOptions) -> None:
        self._videos = videos
        self._options = options
        self._per_frame = [field.name for field in video if field.packing == "steps"]
        self.fields = [self._field(f) if f.packing == "steps" else f for f in video]
        added = {"frame": ["frame_index"], "clip": ["clip_start", "clip_frames"]}
        names = {field.name for field in video}
        self._added = [free_name(name, names) for name in added.get(options.video_layout or "", ())]
        self.fields += [Field(name, "int") for name in self._added]

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        return itertools.chain.from_iterable(map(self._examples, self._videos.load(item, files)))

    def check_frame_sizes(self, example: Example) -> None:
        """TFDS decodes the frames of a whole video into one tensor, so they need one size."""
        for field in self.fields if self._options.video_layout == "video" else ():
            if field.name in self._per_frame and field.element.kind == "image":
                sizes = list(map(stored_size, example[field.name] or ()))
                odd = next((n for n, size in enumerate(sizes) if size != sizes[0]), None)
                if odd:
                    raise BadInputError(
                        f"{field.name}[{odd}] is {sizes[odd]}, and the first frame is {sizes[0]}; "
                        "frames that differ in size need another --video-layout"
                    )

    def _examples(self, video: Any) -> Iterator[Example]:
        layout = self._options.video_layout
        if isinstance(video, StillWorking):
            yield video
            return
        if layout in ("video", "sequence", "file"):
            yield StoredExample(video)
            return
        lists = {name: video[name] for name in self._per_frame if video[name] is not None}
        count = _frame_count(lists)
        if layout == "frame":
            for index in range(count):
                frame = {name: values[index] for name, values in lists.items()}
                yield StoredExample({**video, **frame, self._added[0]: index})
            return
        length = self._options.clip_length or 1
        if count < length and self._options.last_clip == "drop":
            raise BadInputError(f"it has {count} frames, too few for a clip of {length}")
        for start in range(0, count, self._options.clip_stride or length):
            real = min(length, count - start)
            if real == length or self._options.last_clip == "pad":
                places = [min(index, count - 1) for index in range(start, start + length)]
                clip = {name: [values[i] for i in places] for name, values in lists.items()}
                yield StoredExample(
                    {**video, **clip, **dict(zip(self._added, (start, real), strict=True))}
                )
            if start + length >= count:
                return

    def _field(self, steps: Field) -> Field:
        layout = self._options.video_layout
        if layout == "frame":
            return steps.element.replace(nullable=steps.nullable)
        if layout == "clip":  # DALI cannot read a list of strings.
            packing = "keyed" if steps.element.held_as in ("bytes", "text") else None
            return steps.replace(shape=(self._options.clip_length,), packing=packing)
        return steps if layout == "sequence" else steps.replace(packing=None)


def _frame_count(lists: Example) -> int:
    counts = {len(values): name for name, values in lists.items()}
    if len(counts) > 1:
        found = " and ".join(f"{name!r} has {count}" for count, name in counts.items())
        raise BadInputError(f"its lists differ in length, so it has no frames to cut: {found}")
    if not any(counts):
        raise BadInputError("it has no frames")
    return max(counts)
