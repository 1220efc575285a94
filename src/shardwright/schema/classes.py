"""Reads and validates the class names of a label feature."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from shardwright import storage
from shardwright.errors import BuildError, UsageError
from shardwright.schema.field import Example, Field, is_utf8, walk
from shardwright.schema.traversal import map_leaves

_MAX_NUMBERED = 25_000  # Above this, sparse numbers are treated as codes and not as class indexes.


def read_labels(path: str) -> list[str]:
    try:
        text = storage.read(storage.absolute(path)).decode("utf-8-sig")
    except (FileNotFoundError, IsADirectoryError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read the labels file {path} as UTF-8 text: {error}") from error
    names = [line.strip() for line in text.rstrip().splitlines()]
    seen: set[str] = set()
    for number, name in enumerate(names, 1):
        if not name or name in seen:
            problem = f"repeats {name!r}" if name else "is blank"
            raise BuildError(f"{path}: line {number} {problem}; give one class on each line")
        seen.add(name)
    return names


def numbered(names: Iterable[str]) -> list[str] | None:
    """If all classes are numbers, returns the class names under which each keeps its number."""
    names = set(names)
    if not all(re.fullmatch("0|[1-9][0-9]{0,8}", name) for name in names):
        return None
    count = max(map(int, names), default=-1) + 1
    return list(map(str, range(count))) if count <= max(_MAX_NUMBERED, 2 * len(names)) else None


def class_names(fields: Sequence[Field]) -> dict[str, list[list[str]]]:
    """Returns the classes of each label within each feature that has any."""
    labels = {f.name: [list(p.class_names) for p in walk([f]) if p.kind == "label"] for f in fields}
    return {name: found for name, found in labels.items() if found}


def make_renumberer(
    before: Sequence[Field], after: Sequence[Field]
) -> Callable[[Example], Example] | None:
    """Returns what gives an example's labels, in place, the numbers of their names in `after`."""
    namesakes = {field.name: field for field in after}
    pairs = (zip(walk([old]), walk([namesakes[old.name]]), strict=True) for old in before)
    successors = {id(old): new for its in pairs for old, new in its}

    def renumberer(field: Field) -> Callable[[int], int] | None:
        places = {name: number for number, name in enumerate(successors[id(field)].class_names)}
        moved = {n: places[name] for n, name in enumerate(field.class_names) if places[name] != n}
        return (lambda label: moved.get(label, label)) if moved else None

    return map_leaves(before, renumberer)


def check_letter_case(class_names: Iterable[str], how_to_keep: str) -> None:
    """Stops at classes that differ only in letter case, which is usually a slip.

    Args:
      class_names: classes that were found in the data, and that nobody has declared.
      how_to_keep: how the user declares them.
    """
    seen: dict[str, str] = {}
    for name in class_names:
        other = seen.setdefault(name.lower(), name)
        if other != name:
            raise BuildError(
                f"The classes {other!r} and {name!r} differ only in letter case. If they are one "
                f"class, spell it one way. To keep both, {how_to_keep}"
            )


def check_storable(class_names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in class_names:
        other = seen.setdefault(unicodedata.normalize("NFC", name), name)
        if other != name:
            raise BuildError(
                f"The classes {other!a} and {name!a} are one name in two Unicode forms; rename one"
            )
        # TFDS keeps class names as stripped lines of UTF-8.
        if name != name.strip() or "\n" in name or "\r" in name or not is_utf8(name):
            raise BuildError(
                f"The class name {name!r} has a space at one end, a line break or bytes that are "
                "not UTF-8, which TFDS cannot store; rename it"
            )
