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
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SHARD_OF = re.compile(r"([\w-]+)-\d+-of-\d+.*")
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


def splits_of(paths: Collection[str]) -> dict[str, str | None]:
    """The split that each path names, for files that hold many examples; None if it names none.

    That is a folder such as `train/`, or a word as in `train-00003` or `reviews_test`. What differs
    after the word, as in `dev-clean` and `dev-other`, keeps splits apart.
    """
    named = {path: _split_and_rest(path) for path in paths}
    rests = collections.defaultdict(set)
    for split, rest in named.values():
        rests[split].add(rest)
    found = {
        path: split and (split + rest if len(rests[split]) > 1 else split)
        for path, (split, rest) in named.items()
    }
    for path, split in found.items():
        shard = _SHARD_OF.fullmatch(path.rpartition("/")[2])
        if shard and not split and len(rests) > 1:  # As in unsupervised-00000-of-00001.
            found[path] = shard[1].lower()
    return found


def _split_and_rest(path: str) -> tuple[str | None, str]:
    *folders, name = path.split("/")
    in_folder = next((folder.lower() for folder in folders if is_split_name(folder)), None)
    in_name, rest = _split_word(re.sub(r"-\d+-of-\d+.*|(\.[A-Za-z]\w*)+$", "", name))
    if in_folder:
        is_another = in_name and not in_folder.startswith(in_name[:3])
        return f"{in_folder}_{in_name}" if is_another else in_folder, ""
    found = (each for each in map(_split_word, reversed(folders)) if each[0])
    return (in_name, rest) if in_name else next(found, (None, ""))


def _split_word(stem: str) -> tuple[str | None, str]:
    """The one word of `stem` that is a split's name, and what follows it but for numbers."""
    words = [w for w in _WORD.finditer(stem) if re.fullmatch(_SPLIT_WORD, w[0].lower())]
    if len(words) != 1:
        return None, ""
    rest = re.sub(r"[-_. ]*\d+|[^\w-]", "", stem[words[0].end() :])
    return words[0][0].lower(), rest.lower()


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
