"""Reads sidecars: the files that share a media file's key. `.cls` holds the class, `.txt` a
caption and `.json` anything else.

In an archive the key is the name up to its first dot, as in WebDataset. Elsewhere it is the name
without its extension.
"""

import collections
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright import concurrency
from shardwright.errors import BadInputError
from shardwright.schema.field import Example, Field
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree
from shardwright.terminal import sample_names

_FIELDS = {"txt": Field("text", "text"), "json": Field("metadata", "json")}
_EXTENSIONS = (".cls", ".txt", ".json")

Sidecars = dict[str, FileRange]  # By extension.


def take(tree: FileTree, is_media: Callable[[str], bool]) -> dict[str, Sidecars]:
    """Moves the sidecars out of the tree. Returns them by the name of their media file."""
    by_key: dict[str, Sidecars] = collections.defaultdict(dict)

    def split(file: FileRange) -> tuple[str, str]:
        return _key_and_extension(file.name, file.name in tree.places)

    # The order of a folder's files must not reach the plan, and that of an archive's is fixed.
    for file in sorted(tree.files, key=lambda f: "" if f.name in tree.places else f.name[-3:]):
        if file.name.lower().endswith(_EXTENSIONS):
            key, extension = split(file)
            if f".{extension}" in _EXTENSIONS:
                by_key[key][extension] = file
    media = (file for file in tree.files if is_media(file.name)) if by_key else ()
    found = {file.name: by_key[key] for file in media if (key := split(file)[0]) in by_key}
    if taken := {file.name for each in found.values() for file in each.values()}:
        tree.files = [file for file in tree.files if file.name not in taken]
    return found


def drop_loose(tree: FileTree, sidecars: dict[str, Sidecars]) -> list[FileRange]:
    """Removes the sidecars that are in no archive, and returns them."""
    loose = [name for name in sidecars if name not in tree.places]
    return list({file for name in loose for file in sidecars.pop(name).values()})


def check(tree: FileTree, sidecars: Mapping[str, Sidecars]) -> None:
    """Notes the media files that share sidecars, and records those that have an unreadable one."""
    first = {name: next(iter(its.values())).name for name, its in sidecars.items()}
    owners = collections.Counter(first.values())
    if twins := [name for name, sidecar in first.items() if owners[sidecar] > 1]:
        tree.notes.append(
            f"These share their sidecars, but each is a separate example: {sample_names(twins)}."
        )
    for name, its in sidecars.items():
        for file in its.values():
            if file.name in tree.problems:
                tree.problems.setdefault(name, f"{file.name}: {tree.problems[file.name]}")


def read_classes(tree: FileTree, sidecars: Mapping[str, Sidecars]) -> dict[str, str]:
    """Returns each media file's class. An invalid `.cls` is recorded in `tree.problems`."""

    def read(name: str) -> str:
        try:
            text = _text(InputFile(tree.root, sidecars[name]["cls"])).strip()
            if not text or "\n" in text:
                raise BadInputError("its .cls file does not hold one class")
        except BadInputError as error:
            tree.problems[name], text = str(error), ""
        return text

    names = [name for name, each in sidecars.items() if "cls" in each and name not in tree.problems]
    return dict(zip(names, concurrency.ordered_map(read, names, 8), strict=True))


def fields(sidecars: Mapping[str, Sidecars], media_count: int) -> list[Field]:
    counts = collections.Counter(extension for each in sidecars.values() for extension in each)
    return [
        field.replace(nullable=counts[extension] < media_count)
        for extension, field in _FIELDS.items()
        if counts[extension]
    ]


def notes(sidecars: Mapping[str, Sidecars], media: Sequence[str]) -> list[str]:
    return [
        f"These have no .{extension} file, so their {field.name} is null: {sample_names(lacking)}."
        for extension, field in _FIELDS.items()
        for lacking in [[name for name in media if extension not in sidecars.get(name, ())]]
        if 0 < len(lacking) < len(media)
    ]


def load(files: Sequence[InputFile]) -> Example:
    example = {}
    for file in files:
        extension = file.name.rpartition(".")[2].lower()
        if extension == "txt":
            example["text"] = _text(file)
        elif extension == "json":
            example["metadata"] = read_json(file)
    return example


def read_json(file: InputFile) -> Any:
    try:
        return json.loads(_text(file))
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{file.name} is not valid JSON: {error}") from error


def _text(file: InputFile) -> str:
    try:
        return file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInputError(f"{file.name} is not UTF-8 text") from error


def _key_and_extension(name: str, is_member: bool) -> tuple[str, str]:
    folder, _, base = name.rpartition("/")
    key, _, extension = base.partition(".") if is_member else base.rpartition(".")
    return f"{folder}/{key}", extension.lower()
