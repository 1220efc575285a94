"""Videos that are folders of frames: `[<split>/][<class>/]<video>/<frame>`."""

import collections
import dataclasses
import itertools
import posixpath
import re
from collections.abc import Sequence

from shardwright.errors import BadInputError, BuildError, UsageError
from shardwright.inputs.folder_layout import natural_order, sample
from shardwright.inputs.tree import Tree
from shardwright.schema import NO_LABEL, Example, Field, list_of
from shardwright.sources.base import FileRange, InputFile, Item, Listing
from shardwright.sources.folder import classify
from shardwright.sources.image_folder import read_image
from shardwright.sources.video_layouts import VideoOptions
from shardwright.values.conform import conformer

_FOLDER_FIELDS = (
    Field("sequence_id", "text"),
    Field("count", "int"),
    list_of("image/encoded", "image", packing="steps"),
    list_of("image/filename", "text", packing="steps"),
)


class VideoFrames:
    def __init__(self, options: VideoOptions) -> None:
        self._options = options
        self.fields: Sequence[Field] = _FOLDER_FIELDS

    def list(self, tree: Tree, frames: Sequence[FileRange], others: Sequence[FileRange]) -> Listing:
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
            raise BuildError(f"{tree.root} holds no frames and no SequenceExample shards{only}")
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
        self.fields = (*_FOLDER_FIELDS, label) if listing.class_names else _FOLDER_FIELDS
        notes = [*listing.notes]
        if tree.empty_folders:
            notes.append(f"Folders with no frames: {sample(tree.empty_folders)}.")
        if gaps := [name for name, its in videos.items() if _has_gap(its)]:
            notes.append(f"The numbers of the frames have gaps in: {sample(gaps)}.")
        items = [item._replace(files=tuple(videos[item.key])) for item in listing.items]
        return dataclasses.replace(listing, items=items, notes=notes)

    def load(self, item: Item, files: Sequence[InputFile]) -> Example:
        if sum(file.size for file in files) >= 2**31:
            raise BadInputError("its frames come to over 2 GB; cut it into shorter videos")
        video = {
            "sequence_id": item.key,
            "count": len(files),
            "image/encoded": list(map(read_image, files)),
            "image/filename": [file.name for file in files],
        }
        if len(self.fields) > len(video):
            video["label"] = item.group or NO_LABEL
        return conformer(self.fields)(video)


def _has_gap(frames: Sequence[FileRange]) -> bool:
    matches = [
        re.search(r"([0-9]{1,9})\D*$", posixpath.splitext(f.name)[0].split("/")[-1]) for f in frames
    ]
    numbers = [int(match[1]) for match in matches if match]
    steps = collections.Counter(b - a for a, b in itertools.pairwise(numbers))
    return len(numbers) == len(frames) and len(steps) > 1 and 1 in steps
