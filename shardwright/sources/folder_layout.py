"""Finds the splits and classes in a tree laid out as `[<split>/][<class>/]<file>`."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable

from shardwright.errors import BuildError, UsageError
from shardwright.splitting import DEFAULT_SPLIT

LAYOUTS = ("auto", "classes", "splits")

_SPLIT_WORD = r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)"
_SPLIT_NAME = re.compile(_SPLIT_WORD + r"\d*", re.IGNORECASE)
_LIKE_A_SPLIT_NAME = re.compile(rf"(.*[_-])?{_SPLIT_WORD}\d*([_-].*)?", re.IGNORECASE)
_LITTER = re.compile(
    r"\._.*|\.ds_store|\.git.*|\.ipynb_checkpoints|\.cache|__macosx|thumbs\.db|desktop\.ini"
    r"|@eadir|\$recycle\.bin",
    re.IGNORECASE,
)


def is_litter(name: str) -> bool:
    """True for what operating systems and tools leave behind."""
    return _LITTER.fullmatch(name) is not None


def is_split_name(name: str) -> bool:
    return _SPLIT_NAME.fullmatch(name) is not None


def split_in_name(stem: str) -> str | None:
    """The split that a file's name gives, as in `train`, `train-00003` or `reviews_test`."""
    words = [word for word in re.split(r"[-_. ]", stem) if re.fullmatch(_SPLIT_WORD, word.lower())]
    return words[0].lower() if len(words) == 1 else None


def split_of_path(path: str) -> str | None:
    """For a file that holds many examples: the split that a folder or its own name gives."""
    *folders, name = path.split("/")
    if named := [folder for folder in folders if is_split_name(folder)]:
        return named[0].lower()
    return next(filter(None, map(split_in_name, [name, *reversed(folders)])), None)


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Puts `frame2` before `frame10`."""
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


@dataclasses.dataclass(frozen=True)
class Layout:
    has_splits: bool
    note: str | None = None  # Set where the tree could be read either way.

    def place(self, folder: str) -> tuple[str | None, str | None]:
        """The split and the class of a file in `folder`; None for what its path does not give."""
        parts: list[str | None] = [*filter(None, folder.split("/", 2)), None, None]
        if not self.has_splits:
            return DEFAULT_SPLIT, parts[0]
        return parts[0] and parts[0].lower(), parts[1]


def find_layout(folders: Collection[str], wanted: str) -> Layout:
    """Decides whether the top folders are splits. `folders` are those that hold examples."""
    below: dict[str, set[str]] = collections.defaultdict(set)  # "" stands for files.
    for folder in filter(None, folders):
        top, second = [*folder.split("/", 2), ""][:2]
        below[top].add(second)
    layout = _guess(below) if wanted == "auto" else Layout(wanted == "splits")
    if layout.has_splits:
        _require_distinct(below)
    return layout


def _guess(below: dict[str, set[str]]) -> Layout:
    named = [top for top in below if is_split_name(top)]
    all_nested = all("" not in names for names in below.values())
    if (named or all_nested) and all(map(_LIKE_A_SPLIT_NAME.fullmatch, below)):
        return Layout(has_splits=bool(below))
    if not named and not all_nested:
        return Layout(has_splits=False)
    uses = collections.Counter(name for names in below.values() for name in names if name)
    if len(below) == 1 and all(map(is_split_name, uses)):
        raise UsageError(
            f"{sample(below)}/ holds the splits {sample(uses)}. Give that folder as the source, "
            "or pass --layout."
        )
    # A class can be called "train" too. But splits share their classes, and the subfolders of
    # classes seldom share names.
    nested = [top for top, names in below.items() if "" not in names]
    shared = len(uses) > 1 and (len(below) == 1 or max(uses.values()) > 1)
    only_named_are_nested = len(uses) > 1 and bool(nested) and set(nested) <= set(named)
    return _unsure(below, has_splits=(shared and bool(nested)) or only_named_are_nested)


def _unsure(tops: Iterable[str], has_splits: bool) -> Layout:
    taken, other = ("splits", "classes") if has_splits else ("classes", "splits")
    return Layout(
        has_splits,
        f"Took the top folders ({sample(tops)}) for {taken}. "
        f"If they are {other}, pass --layout {other}.",
    )


def _require_distinct(tops: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for top in sorted(tops):
        if seen.setdefault(top.lower(), top) != top:
            raise BuildError(
                f"The folders {seen[top.lower()]}/ and {top}/ both name the split "
                f"{top.lower()!r}; merge them or rename one"
            )


def sample(names: Iterable[str], most: int = 3) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + more
