"""Builds LibriSpeech, and keeps its FLAC. docs/audio.md has the details.

The layout is `<subset>/<speaker>/<chapter>/`, with `*.flac` files and a `*.trans.txt` in each.
"""

import dataclasses
import io
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

import shardwright
from shardwright import BadInputError, BuildError, FileRange, FileTree, InputFile, Item, Listing

_UTTERANCE = re.compile(r"([0-9]+)-([0-9]+)-[0-9]+")
_CORPUS_FILE = re.compile(
    r"(?i)(BOOKS|CHAPTERS|LICENSE|README|SPEAKERS)\.TXT|.*\.(flac|trans\.txt)"
)
_ARCHIVE_ENDING = re.compile(r"(?i)\.(zip|tar|t[gx]z|tbz2?|tzst|tar\.(gz|bz2|xz|zst))$")
_SPEAKER_FIELDS = tuple(shardwright.Field(name, "text") for name in ("speaker_sex", "speaker_name"))

Rejected = list[tuple[str, str]]


class LibrispeechFlac(shardwright.Builder):
    """Read English speech with transcripts, as FLAC."""

    VERSION = "1.0.0"
    SUPERVISED_KEYS = ("audio", "text")
    FEATURES = {
        "id": tfds.features.Text(),
        "audio": shardwright.Audio(),
        "sample_rate": np.int64,
        "channels": np.int64,
        "num_samples": np.int64,
        "text": tfds.features.Text(),
        "speaker_id": np.int64,
        "chapter_id": np.int64,
    }

    def items(self, root: str) -> Listing:
        return list_utterances(root)

    @staticmethod
    def examples(item: Item, files: Sequence[InputFile]) -> Iterator[dict[str, Any]]:
        audio = files[0].read()
        yield {**item.meta, "audio": audio, **shardwright.describe_audio(audio)._asdict()}


def list_utterances(root: str) -> Listing:
    """Lists the FLAC files. An item's `meta` holds each feature that is not read from the audio."""
    tree = shardwright.list_files(root, heads={r"(\.trans|speakers)\.txt$": 1 << 20})
    flacs, rejected = tree.readable(f for f in tree.files if f.name.lower().endswith(".flac"))
    texts, speakers = _read_transcripts(tree, rejected), _read_speakers(tree)
    items = []
    for file in flacs:
        path = file.name[: -len(".flac")]
        text = texts.pop(path, (None, None))[1]
        match = _UTTERANCE.fullmatch(posixpath.basename(path))
        if not match:
            rejected.append((file.name, "its name is not <speaker>-<chapter>-<number>.flac"))
        elif not text:
            why = "it has no transcript in a .trans.txt; audio_folder needs none"
            rejected.append((file.name, why))
        elif speakers and int(match[1]) not in speakers:
            rejected.append((file.name, f"its speaker, {match[1]}, is not in SPEAKERS.TXT"))
        else:
            speaker, chapter = int(match[1]), int(match[2])
            meta = {"id": match[0], "text": text, "speaker_id": speaker, "chapter_id": chapter}
            items.append(Item(subset_of(file), file.name, [file], meta | speakers.get(speaker, {})))
    rejected += [
        (transcript, f"{posixpath.basename(path)} has a transcript but no audio")
        for path, (transcript, _) in texts.items()
        if f"{path}.flac" not in tree.problems
    ]
    others = [f.name for f in tree.files if not _CORPUS_FILE.fullmatch(posixpath.basename(f.name))]
    listing = speech_listing(tree, items, rejected, others)
    return dataclasses.replace(listing, fields=_SPEAKER_FIELDS if speakers else ())


def subset_of(file: FileRange) -> str:
    """Returns the subset as a split's name. It is `train` if the source is one subset's folder."""
    above = file.name.split("/")[:-3]
    return re.sub(r"[^\w-]", "_", _ARCHIVE_ENDING.sub("", above[-1]).lower()) if above else "train"


def speech_listing(
    tree: FileTree, items: list[Item], rejected: Rejected, others: Sequence[str]
) -> Listing:
    """Checks the recordings of a corpus in this layout. `others` are the files that it skips."""
    some = ", ".join(sorted(others)[:3]) + (f" and {len(others) - 3} more" if others[3:] else "")
    if not items and not rejected:
        raise BuildError(f"{tree.root} holds no FLAC files" + (f", only {some}" if some else ""))
    seen: dict[tuple[str, ...], str] = {}
    for split, key in sorted(item[:2] for item in items):
        # A subset can appear twice: in an archive, and unpacked in another folder.
        twin = seen.setdefault((split, *key.split("/")[-3:]), key)
        if twin != key:
            raise BuildError(
                f"In {tree.root}, {twin} and {key} are the same recording of the split {split}; "
                "remove one"
            )
    notes = [f"Skipped other files: {some}."] if some else []
    return Listing.of_files(tree, items, rejected, notes)


def _lines(data: bytes | BadInputError) -> list[str]:
    if isinstance(data, BadInputError):
        raise data
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").readlines()
    except UnicodeDecodeError as error:
        raise BadInputError(f"it is not {error.encoding} text: {error.reason}") from error


def _read_transcripts(tree: FileTree, rejected: Rejected) -> dict[str, tuple[str, str]]:
    """Returns the transcript's name and the text, by the audio's name without its extension."""
    files = sorted(file for file in tree.files if file.name.lower().endswith(".trans.txt"))
    texts: dict[str, tuple[str, str]] = {}
    for file, data in zip(files, tree.read(files), strict=True):
        try:
            lines = _lines(data)
        except BadInputError as error:
            rejected.append((file.name, str(error)))
            continue
        for utterance, *text in (line.split(maxsplit=1) for line in lines if line.strip()):
            path = posixpath.join(posixpath.dirname(file.name), utterance)
            entry = file.name, "".join(text).rstrip()
            if texts.setdefault(path, entry)[1] != entry[1]:
                rejected.append((file.name, f"{utterance} has two different transcripts"))
                texts[path] = file.name, ""
    return texts


def _read_speakers(tree: FileTree) -> dict[int, dict[str, str]]:
    speakers = {}
    files = sorted(f for f in tree.files if f.name.upper().split("/")[-1] == "SPEAKERS.TXT")
    for file, data in zip(files, tree.read(files), strict=True):
        try:
            for number, line in enumerate(_lines(data), 1):
                if line.strip() and not line.lstrip().startswith(";"):
                    # The name comes last, and can hold the separator.
                    cells = [cell.strip() for cell in line.split("|", 4)]
                    if len(cells) < 5 or not cells[0].isdecimal():
                        columns = "ID | SEX | SUBSET | MINUTES | NAME"
                        raise BadInputError(f"line {number} is not {columns}")
                    speakers[int(cells[0])] = {"speaker_sex": cells[1], "speaker_name": cells[4]}
        except BadInputError as error:
            raise BuildError(f"{file.name} in {tree.root}: {error}") from error
    return speakers
