"""Reads videos from folders of frames: `[<split>/][<class>/]<video>/<frame>`."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from shardwright.errors import BadInputError, BuildError, UsageError
from shardwright.media.image import kinds, pillow
from shardwright.schema.encoding import make_encoder
from shardwright.schema.field import NO_LABEL, Example, Field, list_of
from shardwright.sources import labels
from shardwright.sources.base import Item, Listing, Processing
from shardwright.sources.classification import classify
from shardwright.sources.folder import read_image
from shardwright.sources.video import frame_names
from shardwright.sources.video.layouts import VideoOptions
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree
from shardwright.storage.scanning import Scan
from shardwright.util.terminal import sample_names

GRAY16_FRAME = Field("", "image", shape=(None, None, 1), dtype="uint16")
DEEP_NOTE = "The frames are 16-bit gray. They keep their values and size, as PNG."
_FEATURES = ("sequence_id", "count", "image/encoded", "image/filename")


def list_frames(
    tree: FileTree,
    frames: Sequence[FileRange],
    movies: Sequence[FileRange],
    others: Sequence[FileRange],
    options: VideoOptions,
) -> Listing:
    if options.schema:
        raise UsageError("schema is for SequenceExample records, not for folders of frames")
    reason = "a video file among folders of frames; build the two kinds apart"
    tree.broken += sorted((file.name, reason) for file in movies)
    if not frames and not tree.broken:
        only = f", only {sample_names(file.name for file in others)}" if others else ""
        raise BuildError(
            f"{tree.root} holds no frames and no SequenceExample shards or video files{only}"
        )
    videos = frame_names.videos(tree, frames)
    # A video is classified as a file is in the other folder builders.
    problems = {n: why for n, its in videos.items() if (why := _problem(tree, its))}
    places = {name: frame_names.place(tree, its[0]) for name, its in videos.items()}
    shape = dataclasses.replace(tree, places=places, problems=problems, empty_folders=[])
    first_frames = [its[0]._replace(alias=name) for name, its in videos.items()]
    listing = classify(shape, first_frames, others, "frames", options, {}, taken=_FEATURES)
    items = [item._replace(files=tuple(videos[item.key])) for item in listing.items]
    deep = starts_deep(tree, (item.files[0] for item in items))
    label = Field("label", "label", class_names=tuple(listing.class_names))
    fields = (
        Field("sequence_id", "text"),
        Field("count", "int"),
        list_of("image/encoded", GRAY16_FRAME if deep else "image", packing="steps"),
        list_of("image/filename", "text", packing="steps"),
        *([label] if listing.class_names else []),
        *listing.fields,
    )
    notes = [*listing.notes]
    if deep:
        notes.append(DEEP_NOTE)
    if tree.empty_folders:
        notes.append(f"Folders with no frames: {sample_names(tree.empty_folders)}.")
    joined = [item.key for item in items if frame_names.span_folders(item.files)]
    if joined:
        notes.append(f"These videos continue in another archive: {sample_names(joined)}.")
    mixed = [item.key for item in items if not frame_names.are_alike(item.files)]
    if mixed:
        notes.append(
            "The frames' names differ in more than numbers, and are taken in natural order, in: "
            f"{sample_names(mixed)}."
        )
    gaps = [item.key for item in items if frame_names.have_a_gap(item.files)]
    if gaps:
        notes.append(f"The numbers of the frames have gaps, or restart, in: {sample_names(gaps)}.")
    return dataclasses.replace(
        listing,
        items=items,
        notes=notes,
        fields=fields,
        loader=_FrameLoader(fields, deep, is_lazy=options.video_layout in ("frame", "clip")),
        processing=Processing(filename_feature="image/filename"),
    )


@dataclasses.dataclass(frozen=True)
class _FrameLoader:
    fields: Sequence[Field]
    deep: bool  # Whether the frames are 16-bit gray.
    is_lazy: bool  # Whether a frame is read only when a clip or an example needs it.

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        video = {
            "sequence_id": item.key,
            "count": len(files),
            "image/encoded": [],
            "image/filename": [file.name for file in files],
            **labels.values(item),
        }
        if any(field.name == "label" for field in self.fields):
            video["label"] = item.group or NO_LABEL
        video = make_encoder(self.fields)(video)
        frames = _Frames(files, self.deep)
        if not self.is_lazy and sum(file.size for file in files) >= 2**31:
            raise BadInputError("its frames come to over 2 GB; pass --clip-length, or cut it up")
        encoded = frames if self.is_lazy else [frames[n] for n in range(len(frames))]
        yield {**video, "image/encoded": encoded}


@dataclasses.dataclass
class _Frames:
    """Reads frames lazily, so that a long video need not fit in memory."""

    files: Sequence[InputFile]
    deep: bool

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> bytes:
        return read_frame(self.files[index], self.deep)


def _problem(tree: FileTree, frames: Sequence[FileRange]) -> str | None:
    for frame in frames:
        if frame.name in tree.problems:
            return f"{frame.name}: {tree.problems[frame.name]}"
    twins = frame_names.twins(frames)
    if twins:
        return f"it holds two series of frames, as in {' and '.join(twins)}; give each its folder"
    stray = frame_names.stray(frames)
    if stray:
        return f"{stray} is not numbered like its other frames; move it out, or rename it"
    return None


def starts_deep(
    tree: FileTree,
    files: Iterable[FileRange],
    is_deep: Callable[[str, FileRange], bool] | None = None,
    head: int | None = None,
) -> bool:
    """Whether the first of some files that can be opened is 16-bit gray.

    Args:
      tree: the source.
      files: images, unless `is_deep` is given.
      is_deep: it tests one file, given the source's root.
      head: about how many bytes of a file the test reads. By default it is all of them.
    """
    for file in files:
        with contextlib.suppress(BadInputError):  # The worker will report it.
            return bool(tree.scan_one(Scan(is_deep or _is_deep, (file,), (file,)), head))
    return False


def _is_deep(root: str, frame: FileRange) -> bool:
    data = read_image(InputFile(root, frame))
    return _is_gray16(pillow.open_image(data, kinds.identify(data)))


def read_frame(file: InputFile, deep: bool) -> bytes:
    """Reads an 8-bit frame or, with `deep`, a 16-bit gray one as a lossless PNG."""
    try:
        data = read_image(file)
        kind = kinds.identify(data)
        return data if kind == "JPEG" and not deep else _checked(data, kind, deep)
    except BadInputError as error:
        raise BadInputError(f"{file.name}: {error}") from error


def _checked(data: bytes, kind: str, deep: bool) -> bytes:
    image = pillow.open_image(data, kind)
    with pillow.as_bad_input(kind):
        if getattr(image, "is_animated", False):
            raise BadInputError(f"the {kind} holds several pictures; extract each as a frame")
    if deep != _is_gray16(image):
        raise BadInputError(
            f"it is {'not ' * deep}16-bit gray, unlike the first frame of the source; build the "
            "two kinds apart"
        )
    if not deep and pillow.has_over_eight_bits(data, image):
        raise BadInputError(
            f"the {kind} has over 8 bits, which a frame keeps only as 16-bit gray; convert it"
        )
    if not deep or kind == "PNG":
        return data
    pillow.load(image)
    out = io.BytesIO()
    Image.fromarray(np.asarray(image).astype(np.uint16)).save(out, "PNG", compress_level=3)
    return out.getvalue()


def _is_gray16(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") and image.mode != "I;16S"
