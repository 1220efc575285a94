"""Videos: SequenceExample records, or `[<split>/][<class>/]<video>/<frame>`."""

import collections
import dataclasses
import itertools
import posixpath
import re
from collections.abc import Iterator, MutableSequence, Sequence

from shardwright.errors import BadInputError, BuildError, UsageError
from shardwright.images import kinds as image_kinds
from shardwright.images.decode import stored_size
from shardwright.records import decoding, finding, framing
from shardwright.records.survey import Survey
from shardwright.schema import NO_LABEL, Example, Field, list_of
from shardwright.settings import Settings
from shardwright.sources.base import FileRange, InputFile, Item, Listing
from shardwright.sources.folder import IN_ORDER_NOTE, classify
from shardwright.sources.folder_layout import natural_order, sample
from shardwright.sources.image_folder import IMAGES, read_image
from shardwright.sources.tree import Tree, walk
from shardwright.sources.video_layouts import VideoLayout, VideoOptions
from shardwright.values import notation
from shardwright.values.conform import conformer

_SURVEY_BUDGET = 2 << 30
_FOLDER_FIELDS = (
    Field("sequence_id", "text"),
    Field("count", "int"),
    list_of("image/encoded", "image", packing="steps"),
    list_of("image/filename", "text", packing="steps"),
)


class VideoSource:
    """`list` settles the fields, which `load` then needs."""

    def __init__(self, root: str, options: VideoOptions) -> None:
        self.root = root
        self._options = options
        self._fields: Sequence[Field] = ()  # Of a whole video.
        self._known: set[str] | None = None  # The records' features; None for folders of frames.

    def list(self) -> Listing:
        tree = walk(self.root)
        frames = [file for file in tree.files if image_kinds.has_image_extension(file.name)]
        unsure = [file for file in tree.files if not image_kinds.has_image_extension(file.name)]
        shards, others = finding.choose(dataclasses.replace(tree, files=unsure))
        if shards or tree.is_one_file:
            listing = self._list_records(
                tree, shards or tree.files, [*others, *frames] if shards else []
            )
        else:
            more, others = dataclasses.replace(tree, files=others).choose(
                IMAGES.has_extension, IMAGES.sniff, IMAGES.sniff_size
            )
            listing = self._list_folders(tree, [*frames, *more], others)
        options = self._options
        notes = [*listing.notes]
        if options.video_layout == "clip":
            notes.append(
                "A short last clip repeats its last frame; clip_frames counts the real ones."
                if options.last_clip == "pad"
                else "The frames after a video's last whole clip are left out."
            )
        settings = dataclasses.asdict(dataclasses.replace(options, schema=None, labels_file=None))
        fields = VideoLayout(self._fields, options).fields
        return dataclasses.replace(listing, notes=notes, settings=settings, fields=fields)

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        if self._known is None:
            video = self._load_folder(item, files)
        else:
            # In steps, so that the record's bytes and its message are not both held to the end.
            video = decoding.parse(framing.payload_of(files[0].read()))
            video = decoding.values_of(video, self._fields, self._known)
        return VideoLayout(self._fields, self._options).examples(video)

    def finish(self, example: Example) -> None:
        """TFDS decodes the frames of a video into one tensor."""
        for field in self._fields if self._options.video_layout == "video" else ():
            if field.packing == "steps" and field.element.kind == "image":
                sizes = list(map(stored_size, example[field.name] or ()))
                if odd := next((n for n, size in enumerate(sizes) if size != sizes[0]), None):
                    raise BadInputError(
                        f"{field.name}[{odd}] is {sizes[odd]}, and the first frame is {sizes[0]}; "
                        "frames that differ in size need another --video-layout"
                    )

    def media_settings(self, settings: Settings) -> Settings:
        """A record's annotations refer to its frames as they are stored, so none is turned."""
        is_records = self._known is not None
        return dataclasses.replace(settings, keep_orientation=True) if is_records else settings

    def _list_records(
        self, tree: Tree, shards: Sequence[FileRange], others: Sequence[FileRange]
    ) -> Listing:
        found = finding.read(tree, shards)
        survey = Survey(self.root, found.files, _SURVEY_BUDGET)
        if survey.records and not survey.is_of_sequences:
            raise BuildError(
                f"{self.root} holds Examples, not SequenceExamples: no record has a feature list"
            )
        self._fields, self._known = survey.fields(strict=True), survey.names
        notes = [*found.notes, *survey.notes(strict=True)]
        if self._options.schema:
            self._use_schema(self._options.schema, notes)
        if others:
            notes.append(
                f"Passed over files that are not TFRecords: {sample(f.name for f in others)}."
            )
        items = [
            Item(found.splits[name], f"{name}, record {number}", (file.part(number, number + 1),))
            for file in found.files
            for name in [file.where.name]
            for number in range(file.records)
        ]
        if items and not survey.records:
            raise BuildError(
                f"{self.root}: no record is a sound SequenceExample, such as {items[0].key}"
            )
        packed = sum(file.where.size for file in found.files if file.compression != "none")
        ordered = tree.must_be_read_in_order or packed > _SURVEY_BUDGET * 2
        notes += [IN_ORDER_NOTE] * ordered
        return Listing(items, (), found.rejected, notes, ordered=ordered)

    def _use_schema(self, path: str, notes: MutableSequence[str]) -> None:
        context = {field.name for field in self._fields if field.packing != "steps"}
        self._fields = [
            field.but(packing="steps")
            if field.kind == "list" and field.name not in context
            else field
            for field in notation.read(path)
        ]
        for field in self._fields:
            decoding.require_decodable(field)
        names = {field.name for field in self._fields}
        if left_out := (self._known or set()) - names:
            notes.append(f"Left out the features that {path} lacks: {sample(left_out)}.")
        self._known = names | left_out

    def _list_folders(
        self, tree: Tree, frames: Sequence[FileRange], others: Sequence[FileRange]
    ) -> Listing:
        if self._options.schema:
            raise UsageError("schema is for SequenceExample records, not for folders of frames")
        if movies := [
            f.name for f in others if re.search(r"(?i)\.(mp4|avi|mov|mkv|webm)$", f.name)
        ]:
            others = [file for file in others if file.name not in movies]
            tree.broken += [
                (name, "a video file; extract its frames into a folder") for name in movies
            ]
        if not frames and not tree.broken:
            only = f", only {sample(file.name for file in others)}" if others else ""
            raise BuildError(f"{self.root} holds no frames and no SequenceExample shards{only}")
        videos = collections.defaultdict(list)
        for frame in sorted(frames, key=lambda file: natural_order(file.name)):
            videos[posixpath.dirname(frame.name) or "."].append(frame)
        # A video stands where a file does in the other folder builders.
        problems = {posixpath.dirname(n) or ".": f"{n}: {why}" for n, why in tree.problems.items()}
        places = {name: tree.folder(its[0]) or name for name, its in videos.items()}
        shape = dataclasses.replace(tree, places=places, problems=problems, empty_folders=[])
        stand_ins = [its[0]._replace(alias=name) for name, its in videos.items()]
        listing = classify(shape, stand_ins, others, "frames", self._options, {})
        label = Field("label", "label", class_names=tuple(listing.class_names))
        self._fields = (*_FOLDER_FIELDS, label) if listing.class_names else _FOLDER_FIELDS
        notes = [*listing.notes]
        if tree.empty_folders:
            notes.append(f"Folders with no frames: {sample(tree.empty_folders)}.")
        if gaps := [name for name, its in videos.items() if _has_gap(its)]:
            notes.append(f"The numbers of the frames have gaps in: {sample(gaps)}.")
        items = [item._replace(files=tuple(videos[item.key])) for item in listing.items]
        return dataclasses.replace(listing, items=items, notes=notes)

    def _load_folder(self, item: Item, files: Sequence[InputFile]) -> Example:
        if sum(file.size for file in files) >= 2**31:
            raise BadInputError("its frames come to over 2 GB; cut it into shorter videos")
        video = {
            "sequence_id": item.key,
            "count": len(files),
            "image/encoded": list(map(read_image, files)),
            "image/filename": [file.name for file in files],
        }
        if len(self._fields) > len(video):
            video["label"] = item.group or NO_LABEL
        return conformer(self._fields)(video)


def _has_gap(frames: Sequence[FileRange]) -> bool:
    matches = [
        re.search(r"([0-9]{1,9})\D*$", posixpath.splitext(f.name)[0].split("/")[-1]) for f in frames
    ]
    numbers = [int(match[1]) for match in matches if match]
    steps = collections.Counter(b - a for a, b in itertools.pairwise(numbers))
    return len(numbers) == len(frames) and len(steps) > 1 and 1 in steps
