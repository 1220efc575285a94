"""Builds Libri-Light, whole or cut into clips. docs/audio.md has the details.

The layout is `<subset>/<speaker>/<book>/<name>.flac`, with a `<name>.json` beside each file.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

import shardwright
from shardwright import BadInputError, InputFile, Item, Listing, UsageError, list_files
from shardwright.builders.librispeech_flac import speech_listing, subset_of
from shardwright.media.audio import clips, codec
from shardwright.schema.field import Example, Field
from shardwright.sources import sidecars
from shardwright.sources.settings import settings_of
from shardwright.util.options import option

_CLIP_FIELDS = (Field("recording_id", "text"), Field("start_sample", "int"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LibriLightOptions:
    clip_seconds: float | None = option(
        None, "cut recordings at pauses, into clips that fit in S seconds", metavar="S"
    )

    def __post_init__(self) -> None:
        seconds = self.clip_seconds
        if seconds is not None and not (_is_number(seconds) and 0 < seconds < math.inf):
            raise UsageError(f"clip_seconds must be more than 0; got {seconds!r}")


@dataclasses.dataclass(frozen=True)
class LibriLightSource:
    root: str
    options: LibriLightOptions = dataclasses.field(default_factory=LibriLightOptions)

    def list(self) -> Listing:
        """An item's `meta` is the recording's id."""
        tree = list_files(self.root)
        ignored = {f.name for f in tree.files if not f.name.lower().endswith((".flac", ".json"))}
        files, rejected = tree.readable(file for file in tree.files if file.name not in ignored)
        beside = {file.name[:-5]: file for file in files if not file.name.lower().endswith(".flac")}
        items = []
        for file in files:
            if not file.name.lower().endswith(".flac"):
                continue
            sidecar = beside.pop(file.name[:-5], None)
            if sidecar:
                name = "/".join(file.name[:-5].split("/")[-3:])
                items.append(Item(subset_of(file), file.name, (file, sidecar), name))
            else:
                rejected.append((file.name, "it has no .json beside it"))
        # A JSON file above the book folders describes the corpus.
        depth = min((item.key.count("/") for item in items), default=0)
        for file in beside.values():
            if file.name.count("/") < depth:
                ignored.add(file.name)
            else:
                rejected.append((file.name, "it has no .flac beside it"))
        listing = speech_listing(tree, items, rejected, sorted(ignored))
        fields = _CLIP_FIELDS if self.options.clip_seconds else ()
        return dataclasses.replace(listing, fields=fields, settings=settings_of(self.options))

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        example = {"id": item.meta, **_read_sidecar(files[1])}
        audio = files[0].read()
        if not self.options.clip_seconds:
            yield {**example, **_described(audio)}
            return
        codec.check(audio, full=False)  # A truncated file must yield no clips.
        sound = codec.describe_audio(audio)
        chosen = clips.choose_clips(example["voice_activity"], sound, self.options.clip_seconds)
        parts = codec.cut(audio, [clip[:2] for clip in chosen])
        for number, (clip, part) in enumerate(zip(chosen, parts, strict=True)):
            yield {
                **example,
                **_described(part),
                "id": f"{item.meta}_{number:04}",
                "voice_activity": clip.voice_activity,
                "recording_id": item.meta,
                "start_sample": clip.start,
            }


class Librilight(shardwright.Builder):
    """Read English speech with no transcripts, as FLAC, with the stretches that hold a voice."""

    VERSION = "1.0.0"
    OPTIONS = LibriLightOptions
    FEATURES = {
        "id": tfds.features.Text(),
        "audio": shardwright.Audio(),
        "sample_rate": np.int64,
        "channels": np.int64,
        "num_samples": np.int64,
        "speaker_id": np.int64,
        "book_id": np.int64,
        "snr": np.float64,
        "voice_activity": tfds.features.Tensor(shape=(None, 2), dtype=np.float64),
    }

    def source(self, root: str) -> shardwright.Source:
        return LibriLightSource(root, self.options)


def _described(audio: bytes) -> Example:
    return {"audio": audio, **codec.describe_audio(audio)._asdict()}


def _read_sidecar(file: InputFile) -> Example:
    stated = sidecars.read_json(file)

    def value(*path: str) -> Any:
        found = stated
        for key in path:
            if not isinstance(found, dict) or key not in found:
                raise BadInputError(f"{file.name} lacks {'.'.join(path)}")
            found = found[key]
        return found

    def whole(*path: str) -> int:
        found = value(*path)
        if not (isinstance(found, int | str) and str(found).isdecimal()):
            raise BadInputError(
                f"in {file.name}, {'.'.join(path)} is {found!r}, not a whole number"
            )
        return int(found)

    snr, intervals = value("snr"), value("voice_activity")
    if snr is not None and not _is_number(snr):
        raise BadInputError(f"in {file.name}, snr is {snr!r}, not a number")
    if not isinstance(intervals, list) or not all(map(_is_interval, intervals)):
        raise BadInputError(f"in {file.name}, voice_activity is not a list of [start, end] seconds")
    return {
        "speaker_id": whole("speaker"),
        "book_id": whole("book_meta", "id"),
        "snr": math.nan if snr is None else snr,  # Strict JSON writers turn NaN into null.
        "voice_activity": intervals,
    }


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_interval(pair: Any) -> bool:
    is_pair = isinstance(pair, list) and len(pair) == 2 and all(map(_is_number, pair))
    return is_pair and 0 <= pair[0] <= pair[1] < math.inf
