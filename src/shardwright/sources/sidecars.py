"""Reads sidecars: the files that share a media file's key. `.cls` holds the class, `.txt` a
caption and `.json` anything else.

The key is the media file's name without its extension. A name between the key and the extension, as
in `<key>.caption.txt`, names a feature of its own. In an archive, the name up to its first dot is a
key too, as in WebDataset.
"""

import collections
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from shardwright.errors import BadInputError, BuildError
from shardwright.schema.field import Example, Field, free_name
from shardwright.sources.base import Item
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree
from shardwright.util import spilling
from shardwright.util.terminal import sample_names

_FIELDS = {"txt": Field("text", "text"), "json": Field("metadata", "json")}
_EXTENSIONS = (".cls", ".txt", ".json")
# The start of `caption.txt` or `en.title.txt`. A number, as in `photo.2.txt`, is part of a key.
_NAMED = re.compile(r"([A-Za-z][\w-]*\.)+\w+", re.ASCII)
_PART = re.compile(r"\.[A-Za-z][\w-]*\.\w+", re.ASCII)  # As in `<key>.mask.png`.
_MAX_FEATURES = 100
_PAIR_OR_PART = (
    "To pair them, name both in a metadata.csv. To make each an example, pass --sidecars yes"
)

# What a listing needs of them. See `list_files`.
HEADS = {r"\.cls$": 1024, r"\.(txt|json)$": 0}

Sidecars = dict[str, FileRange]  # By what follows the key, such as "txt" or "caption.txt".


def take(tree: FileTree, is_media: Callable[[str], bool]) -> dict[str, Sidecars]:
    """Moves the sidecars out of the tree. Returns them by the name of their media file."""
    candidates = collections.defaultdict(list)
    beside = (file for file in tree.files if has_extension(file.name))
    # The order of a folder's files must not reach the plan, and that of an archive's is fixed.
    for file in sorted(
        beside, key=lambda f: () if f.name in tree.places else (f.name[-3:], f.name)
    ):
        candidates[short_key(file.name)].append(file)
    media = collections.defaultdict(list)
    for file in tree.files if candidates else ():
        if is_media(file.name) and short_key(file.name) in candidates:
            media[short_key(file.name)].append(file.name)
    found: dict[str, Sidecars] = {}
    for key, names in media.items():
        found |= _match(key, names, candidates[key], names[0] in tree.places)
    taken = {file.name for each in found.values() for file in each.values()}
    if taken:
        tree.files = spilling.derive(tree.files, (f for f in tree.files if f.name not in taken))
    return found


def has_extension(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def short_key(name: str) -> str:
    """Returns a file's path up to the first dot of its own name."""
    dot = name.find(".", name.rfind("/") + 1)
    return name if dot < 0 else name[:dot]


def _match(
    short: str, media: Sequence[str], candidates: Sequence[FileRange], is_in_archive: bool
) -> dict[str, Sidecars]:
    """Gives each sidecar to the media files whose key is the longest start of its name.

    Args:
      short: the `short_key` of all of these files.
    """
    keys = {name: name.rpartition(".")[0] for name in media}
    known = {*keys.values(), *media}  # Some tools write `a.jpg.json`.
    by_key: dict[str, Sidecars] = collections.defaultdict(dict)
    for file in candidates:
        key, _, extension = file.name.rpartition(".")
        while key != short and key not in known:
            key = key.rpartition(".")[0]
        ending = file.name[len(key) + 1 : -len(extension)] + extension.lower()
        if "." not in ending or _NAMED.fullmatch(ending):
            by_key[key][ending] = file
    shared = by_key.get(short, {}) if is_in_archive else {}
    if short not in known and len(by_key) > 1:
        # Here the dots are part of the keys, so `a.v2.txt` is the caption of a missing picture.
        shared = {ending: file for ending, file in shared.items() if "." not in ending}
    found = {}
    for name, key in keys.items():
        own = by_key.get(name, {}) | by_key.get(key, {})
        found[name] = own if own and short in known else shared | own
    return {name: its for name, its in found.items() if its}


def drop_loose(tree: FileTree, sidecars: dict[str, Sidecars]) -> list[FileRange]:
    """Removes the sidecars that are in no archive, and returns them."""
    loose = [name for name in sidecars if name not in tree.places]
    return list({file for name in loose for file in sidecars.pop(name).values()})


def require_unshared(root: str, sidecars: Mapping[str, Sidecars], examples: Iterable[str]) -> None:
    """Stops at media files that share a sidecar, since they may be parts of one example."""
    owners: dict[str, str] = {}
    for name in examples:
        for file in sidecars.get(name, {}).values():
            other = owners.setdefault(file.name, name)
            if other != name:
                raise BuildError(
                    f"In {root}, {other} and {name} share {file.name}, so they may be one "
                    f"example, such as an image and its mask. {_PAIR_OR_PART}"
                )


def require_whole_examples(tree: FileTree, items: Sequence[Item]) -> None:
    """Stops if most keys in archives have several media files, as WebDataset's examples may.

    Files that are sorted into classes are examples, whatever their names are.
    """
    if not tree.places:
        return
    names = (item.key for item in items if _PART.fullmatch(item.key, len(short_key(item.key))))
    parts = {short_key(name): name for name in names if name in tree.places}
    if not parts:
        return
    others = [i.key for i in items if parts.get(short_key(i.key), i.key) != i.key]
    keys, classes = set(map(short_key, others)), {item.group for item in items}
    # One folder around all the files looks like a class, so there the pattern must repeat.
    has_classes = len(classes) > 1 or (any(classes) and len(keys) == 1)
    if not has_classes and 2 * len(keys) > len(items) - len(others):
        first = min(others)
        raise BuildError(
            f"In {tree.root}, {first} and {parts[short_key(first)]} share a key, so they may be "
            f"one example, such as an image and its mask. {_PAIR_OR_PART}"
        )


def check(tree: FileTree, sidecars: Mapping[str, Sidecars]) -> None:
    """Records the media files that have an unreadable sidecar in `tree.problems`."""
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


def attach(
    items: Sequence[Item], sidecars: Mapping[str, Sidecars], taken: Collection[str]
) -> Sequence[Item]:
    """Returns the items, each with its sidecars after its other files.

    If one of them names its feature, the item's hint lists the feature of each.
    """

    def with_sidecars(item: Item) -> Item:
        its = sidecars.get(item.key, {})
        hint = item.hint
        if any("." in ending for ending in its):
            hint = [field and field.name for field in (_field(ending, taken) for ending in its)]
        return item._replace(files=(*item.files, *its.values()), hint=hint)

    return spilling.derive(items, map(with_sidecars, items))


def count(sidecars: Iterable[Sidecars]) -> collections.Counter[str]:
    """Counts the sidecars of some examples by their endings."""
    return collections.Counter(ending for its in sidecars for ending in its)


def fields(
    counts: collections.Counter[str], media_count: int, taken: Collection[str]
) -> list[Field]:
    """Returns the features of the sidecars that `count` found. None has a name that is `taken`."""
    found: dict[str, Field] = {}
    endings: dict[str, str] = {}
    for ending in [*_FIELDS, *sorted(counts.keys() - {*_FIELDS, "cls"})]:
        field = _field(ending, taken)
        if field and counts[ending]:
            other = endings.setdefault(field.name, ending)
            if other != ending:
                raise BuildError(
                    f"The sidecars that end in .{other} and .{ending} would both be the feature "
                    f"{field.name}. Rename one kind, or pass --sidecars no"
                )
            found[field.name] = field.replace(nullable=counts[ending] < media_count)
    if len(found) > _MAX_FEATURES:
        raise BuildError(
            f"The sidecars would be {len(found):,} features, one for each of the endings "
            f"{sample_names(endings.values())}. Rename them, or pass --sidecars no"
        )
    return list(found.values())


def _field(ending: str, taken: Collection[str]) -> Field | None:
    """Returns the feature of a sidecar, or None for the one that holds the class."""
    name, _, extension = ending.rpartition(".")
    if not name:
        return _FIELDS.get(extension)
    reserved = {*taken, "label", *(field.name for field in _FIELDS.values())}
    kind = _FIELDS.get(extension, _FIELDS["txt"])
    return kind.replace(name=free_name(re.sub(r"\W", "_", name), reserved))


def notes(
    sidecars: Mapping[str, Sidecars], media: Sequence[str], taken: Collection[str]
) -> list[str]:
    found = []
    counts = count(sidecars.get(name, {}) for name in media)
    for ending in sorted(counts, reverse=True):
        field = _field(ending, taken)
        if field and counts[ending] < len(media):
            lacking = sample_names(name for name in media if ending not in sidecars.get(name, ()))
            found.append(f"These have no .{ending} file, so their {field.name} is null: {lacking}.")
    return found


def load(item: Item, files: Sequence[InputFile]) -> Example:
    """Returns the features of the sidecars that `attach` gave an item, which are `files`."""
    example = {}
    for number, file in enumerate(files):
        extension = file.name.rpartition(".")[2].lower()
        usual = _FIELDS[extension].name if extension in _FIELDS else None
        name = item.hint[number] if item.hint else usual
        if name:
            example[name] = read_json(file) if extension == "json" else _text(file)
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
