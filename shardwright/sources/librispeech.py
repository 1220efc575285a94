"""LibriSpeech: `<subset>/<speaker>/<chapter>/`, with `*.flac` and `*.trans.txt`."""

import dataclasses
import posixpath
import re
from collections.abc import Iterator, Sequence

from shardwright import concurrency
from shardwright.errors import BadInputError, BuildError
from shardwright.schema.field import Example, Field
from shardwright.sources import speech_layout
from shardwright.sources.audio_folder import DescribingSource, described
from shardwright.sources.base import FileRange, InputFile, Item, Listing
from shardwright.storage.listing import FileTree, list_files

_UTTERANCE = re.compile(r"([0-9]+)-([0-9]+)-[0-9]+")
_SPEAKER_FIELDS = (Field("speaker_sex", "text"), Field("speaker_name", "text"))
_ABOUT_THE_CORPUS = re.compile(r"(BOOKS|CHAPTERS|LICENSE|README|SPEAKERS)\.TXT", re.IGNORECASE)

_Rejected = list[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class LibriSpeechSource(DescribingSource):
    root: str

    def list(self) -> Listing:
        """An item's `meta` holds its features, but for the audio."""
        tree = list_files(self.root)
        flacs, rejected = tree.readable(f for f in tree.files if speech_layout.is_flac(f.name))
        texts = _read_transcripts(tree, rejected)
        speakers = _read_speakers(tree)
        items = []
        for file in flacs:
            path = file.name[: -len(".flac")]
            text = texts.pop(path, (None, None))[1]
            match = _UTTERANCE.fullmatch(posixpath.basename(path))
            if not match:
                rejected.append((file.name, "its name is not <speaker>-<chapter>-<number>.flac"))
            elif not text:
                rejected.append(
                    (file.name, "it has no transcript in a .trans.txt; audio_folder needs none")
                )
            elif speakers and int(match[1]) not in speakers:
                rejected.append((file.name, f"its speaker, {match[1]}, is not in SPEAKERS.TXT"))
            else:
                speaker, chapter = int(match[1]), int(match[2])
                meta = {"id": match[0], "text": text, "speaker_id": speaker, "chapter_id": chapter}
                meta |= speakers.get(speaker, {})
                items.append(Item(speech_layout.split_of(file), file.name, (file,), meta))
        rejected += [
            (transcript, f"{posixpath.basename(path)} has a transcript but no audio")
            for path, (transcript, _) in texts.items()
            if f"{path}.flac" not in tree.problems
        ]
        ignored = [file.name for file in tree.files if not _is_known(file.name)]
        listing = speech_layout.listing_of(tree, items, rejected, ignored)
        return dataclasses.replace(listing, fields=_SPEAKER_FIELDS if speakers else ())

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        yield {**item.meta, **described(files[0].read())}


def _is_transcript(name: str) -> bool:
    return name.lower().endswith(".trans.txt")


def _is_known(name: str) -> bool:
    is_about = _ABOUT_THE_CORPUS.fullmatch(posixpath.basename(name))
    return bool(is_about) or speech_layout.is_flac(name) or _is_transcript(name)


def _lines(tree: FileTree, file: FileRange) -> list[str]:
    if file.name in tree.problems:
        raise BadInputError(tree.problems[file.name])
    try:
        return re.split(r"\r\n|\r|\n", InputFile(tree.root, file).read().decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise BadInputError(f"it is not UTF-8 text: {error}") from error


def _read_transcripts(tree: FileTree, rejected: _Rejected) -> dict[str, tuple[str, str]]:
    """The transcript's name and the text, by the audio's name less its extension."""

    def read(file: FileRange) -> list[str]:
        try:
            return _lines(tree, file)
        except BadInputError as error:
            rejected.append((file.name, str(error)))
            return []

    texts: dict[str, tuple[str, str]] = {}
    files = sorted(file for file in tree.files if _is_transcript(file.name))
    for file, lines in zip(files, concurrency.ordered_map(read, files, 16), strict=True):
        for utterance, *text in (line.split(maxsplit=1) for line in lines if line.strip()):
            path = posixpath.join(posixpath.dirname(file.name), utterance)
            entry = file.name, "".join(text).rstrip()
            if texts.setdefault(path, entry)[1] != entry[1]:
                rejected.append((file.name, f"{utterance} has two different transcripts"))
                texts[path] = file.name, ""
    return texts


def _read_speakers(tree: FileTree) -> dict[int, dict[str, str]]:
    speakers = {}
    for file in sorted(f for f in tree.files if f.name.upper().split("/")[-1] == "SPEAKERS.TXT"):
        try:
            for number, line in enumerate(_lines(tree, file), 1):
                if line.strip() and not line.lstrip().startswith(";"):
                    # The name comes last, and can hold the separator.
                    cells = [cell.strip() for cell in line.split("|", 4)]
                    if len(cells) < 5 or not cells[0].isdecimal():
                        raise BadInputError(
                            f"line {number} is not ID | SEX | SUBSET | MINUTES | NAME"
                        )
                    speakers[int(cells[0])] = {"speaker_sex": cells[1], "speaker_name": cells[4]}
        except BadInputError as error:
            raise BuildError(f"{file.name} in {tree.root}: {error}") from error
    return speakers
