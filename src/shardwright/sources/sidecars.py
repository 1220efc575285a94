"""Reads sidecars: the files that share a media file's key. `.cls` holds the class, `.txt` a
caption and `.json` anything else.

In an archive the key is the name up to its first dot, as in WebDataset. Elsewhere it is the name
without its extension.
"""

import collections
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shardwright.errors import BadInputError
from shardwright.schema.field import Example, Field
from shardwright.sources.base import Item
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree
from shardwright.util import spilling
from shardwright.util.terminal import sample_names

_FIELDS = {"txt": Field("text", "text"), "json": Field("metadata", "json")}
_EXTENSIONS = (".cls", ".txt", ".json")

# What a listing needs of them. See `list_files`.
HEADS = {r"\.cls$": 1024, r"\.(txt|json)$": 0}

Sidecars = dict[str, FileRange]  # By extension.


def take(tree: FileTree, is_media: Callable[[str], bool]) -> dict[str, Sidecars]:
    """Moves the sidecars out of the tree. Returns them by the name of their media file."""
    by_key: dict[str, Sidecars] = collections.defaultdict(dict)

    def split(file: FileRange) -> tuple[str, str]:
        return _key_and_extension(file.name, file.name in tree.places)

    # The order of a folder's files must not reach the plan, and that of an archive's is fixed.
    candidates = (file for file in tree.files if file.name.lower().endswith(_EXTENSIONS))
    for file in sorted(candidates, key=lambda f: "" if f.name in tree.places else f.name[-3:]):
        key, extension = split(file)
        if f".{extension}" in _EXTENSIONS:
            by_key[key][extension] = file
    media = (file for file in tree.files if is_media(file.name)) if by_key else ()
    found = {file.name: by_key[key] for file in media if (key := split(file)[0]) in by_key}
    taken = {file.name for each in found.values() for file in each.values()}
    if taken:
        tree.files = spilling.derive(tree.files, (f for f in tree.files if f.name not in taken))
    return found


def drop_loose(tree: FileTree, sidecars: dict[str, Sidecars]) -> list[FileRange]:
    """Removes the sidecars that are in no archive, and returns them."""
    loose = [name for name in sidecars if name not in tree.places]
    return list({file for name in loose for file in sidecars.pop(name).values()})


def check(tree: FileTree, sidecars: Mapping[str, Sidecars]) -> None:
    """Notes the media files that share sidecars, and records those that have an unreadable one."""
    first = {name: next(iter(its.values())).name for name, its in sidecars.items()}
    owners = collections.Counter(first.values())
    twins = [name for name, sidecar in first.items() if owners[sidecar] > 1]
    if twins:
        tree.notes.append(
            f"These share their sidecars, but each is a separate example: {sample_names(twins)}."
        )
    for name, its in sidecars.items():
        for file in its.values():
            if file.name in tree.problems:
                tree.problems.setdefault(name, f"{file.name}: {tree.problems[file.name]}")


def read_classes(tree: FileTree, sidecars: Mapping[str, Sidecars]) -> dict[str, str]:
    """Returns each media file's class. An invalid `.cls` is recorded in `tree.problems`."""

    def class_in(name: str, file: FileRange, data: bytes | BadInputError) -> str:
        try:
            if isinstance(data, BadInputError):
                raise data
            text = _decoded(data, file.name).strip()
            if not text or "\n" in text:
                raise BadInputError("its .cls file does not hold one class")
        except BadInputError as error:
            tree.problems[name], text = str(error), ""
        return text

    names = [name for name, each in sidecars.items() if "cls" in each and name not in tree.problems]
    files = [sidecars[name]["cls"] for name in names]
    return dict(zip(names, map(class_in, names, files, tree.read(files)), strict=True))


def attach(items: Sequence[Item], sidecars: Mapping[str, Sidecars]) -> Sequence[Item]:
    """Returns the items, each with its sidecars after its other files."""
    with_files = (i._replace(files=(*i.files, *sidecars.get(i.key, {}).values())) for i in items)
    return spilling.derive(items, with_files)


def count(sidecars: Iterable[Iterable[FileRange]]) -> collections.Counter[str]:
    """Counts the sidecars of some examples by their extensions."""
    return collections.Counter(f.name.rpartition(".")[2].lower() for its in sidecars for f in its)


def fields(sidecars: Mapping[str, Sidecars], media_count: int) -> list[Field]:
    return fields_of(count(each.values() for each in sidecars.values()), media_count)


def fields_of(counts: collections.Counter[str], media_count: int) -> list[Field]:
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
    return _decoded(file.read(), file.name)


def _decoded(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInputError(f"{name} is not UTF-8 text") from error


def _key_and_extension(name: str, is_member: bool) -> tuple[str, str]:
    folder, _, base = name.rpartition("/")
    key, _, extension = base.partition(".") if is_member else base.rpartition(".")
    return f"{folder}/{key}", extension.lower()
