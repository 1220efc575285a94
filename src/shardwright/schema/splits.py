"""Assigns examples to splits, by a stable hash or by the names of their files and folders."""

import bisect
import collections
import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from shardwright.errors import BuildError, UsageError

DEFAULT_SPLIT = "train"
NAME_RULE = "TFDS allows letters, digits, - and _, and reserves 'all'"
_VALID_NAME = re.compile(r"[\w-]*[^\W_][\w-]*")
SALT = b"shardwright-deal"


@dataclasses.dataclass(frozen=True)
class Fractions:
    names: tuple[str, ...]
    bounds: tuple[float, ...]  # The cumulative fractions, without the final 1.

    @classmethod
    def parse(cls, text: str) -> "Fractions":
        """Parses `train=0.8,test=0.2`, in any order. It also accepts percentages."""
        try:
            pairs = sorted((name.strip(), share) for name, share in _pairs(text))
            shares = [float(s.strip(" %")) / (100 if "%" in s else 1) for _, s in pairs]
        except ValueError as error:
            raise UsageError(
                f"Write split_fractions like train=0.8,test=0.2, not {text!r}"
            ) from error
        if len(dict(pairs)) < len(pairs) or not all(share > 0 for share in shares):
            raise UsageError(f"split_fractions {text!r} must give each split one share above 0")
        if not math.isclose(sum(shares), 1):
            raise UsageError(f"split_fractions {text!r} add up to {sum(shares):g}, not 1")
        return cls(tuple(dict(pairs)), tuple(itertools.accumulate(shares[:-1])))

    def split_of(self, key: str) -> str:
        place = hash_of(key.encode(errors="surrogatepass")) / 2**64
        return self.names[bisect.bisect(self.bounds, place)]

    def require_room(self, existing: Collection[str]) -> None:
        """Checks that `train` exists, and that the other new splits do not."""
        if DEFAULT_SPLIT not in existing:
            found = ", ".join(sorted(existing))
            raise UsageError(f"split_fractions divide the split train, and there is only {found}")
        taken = sorted(set(self.names) & set(existing) - {DEFAULT_SPLIT})
        if taken:
            raise UsageError(f"split_fractions name {taken[0]}, which the source already has")

    def require_filled(self, filled: Collection[str]) -> None:
        empty = sorted(set(self.names) - set(filled))
        if empty:
            raise BuildError(f"Split {empty[0]} is empty: too few inputs for its fraction")


def hash_of(text: bytes) -> int:
    """Returns the number of 64 bits that chooses a split."""
    return int.from_bytes(hashlib.blake2b(text, digest_size=8, salt=SALT).digest())


def as_text(fractions: str | Mapping[str, float]) -> str:
    """Returns the canonical form."""
    if isinstance(fractions, Mapping):
        fractions = ",".join(f"{name}={share}" for name, share in fractions.items())
    Fractions.parse(fractions)
    return ",".join(sorted(fractions.replace(" ", "").split(",")))


def _pairs(text: str) -> list[list[str]]:
    return [part.split("=") for part in text.split(",")]


SPLIT_WORD = r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)"
_SPLIT_NAME = re.compile(SPLIT_WORD + r"\d*", re.IGNORECASE)
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
CONTENT_WORD = (
    r"(image|img|photo|picture|pic|jpe?g|png|audio|wav|flac|sound|recording|clip|video|frame"
    r"|data|dataset|set|file|folder|split|all|raw|unknown|unlabell?ed)s?"
)
_CONTENT = re.compile(CONTENT_WORD)
_SPLIT_IN_WORD = re.compile(rf"{SPLIT_WORD}(val|{CONTENT_WORD})?")
_SHARD_OF = re.compile(r"([\w-]+)-\d+-of-\d+.*")


def can_name_split(name: object) -> bool:
    """Whether TFDS can both write and select a split of this name. `NAME_RULE` says when."""
    return isinstance(name, str) and name != "all" and bool(_VALID_NAME.fullmatch(name))


def is_split_name(name: str) -> bool:
    return _SPLIT_NAME.fullmatch(name) is not None


def splits_of(paths: Collection[str]) -> dict[str, str | None]:
    """Returns the split that each path names, or None, for files that hold many examples.

    The name is a folder such as `train/`, or a word as in `train-00003`, `reviews_test` or
    `wiki.valid.raw`. Different suffixes, as in `dev-clean` and `dev-other`, give different splits.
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
    in_name, rest = _split_and_suffix(re.sub(r"-\d+-of-\d+.*|(\.[A-Za-z]\w*)+$", "", name))
    if in_folder:
        is_another = in_name and not in_folder.startswith(in_name[:3])
        return f"{in_folder}_{in_name}" if is_another else in_folder, ""
    found = (each for each in map(_split_and_suffix, reversed(folders)) if each[0])
    between_dots = [part.lower() for part in name.split(".") if is_split_name(part)]
    last_resort = _split_and_suffix(between_dots[0]) if len(between_dots) == 1 else (None, "")
    return (in_name, rest) if in_name else next(found, last_resort)


def _split_and_suffix(stem: str) -> tuple[str | None, str]:
    """Returns the only split name in `stem`, and its suffix without numbers."""
    words = [w for w in WORD.finditer(stem) if re.fullmatch(SPLIT_WORD, w[0].lower())]
    if len(words) != 1:
        return None, ""
    rest = re.sub(r"[-_. ]*\d+|[^\w-]", "", stem[words[0].end() :])
    return words[0][0].lower(), rest.lower()


class SplitWord(NamedTuple):
    """The one word of a name that says which split it is."""

    start: str  # Its first three letters, so that `val` and `validation` are alike.
    others: tuple[str, ...]  # The other words of the name, except those such as `images`.


def split_word(name: str) -> SplitWord | None:
    """Returns None unless the name has exactly one such word."""
    words = [word.lower() for word in WORD.findall(name)]
    found = [word for word in words if _SPLIT_IN_WORD.fullmatch(word)]
    if len(found) != 1:
        return None
    others = tuple(word for word in words if word != found[0] and not _CONTENT.fullmatch(word))
    return SplitWord(found[0][:3], others)


def are_splits(names: Collection[str], at_least: int = 1) -> bool:
    """Whether the names differ only in their split words, as train_images and test_images do."""
    if len(names) == 1 == at_least:
        return any(found and not found.others for found in map(split_word, names))
    return len(named_alike(names)) == len(names) >= at_least


def named_alike(names: Iterable[str]) -> list[str]:
    """Returns the largest group of names with different split words and otherwise equal words."""
    groups: dict[tuple[str, ...], dict[str, str]] = collections.defaultdict(dict)
    for name in names:
        found = split_word(name)
        if found:
            groups[found.others][name] = found.start
    alike = (list(group) for group in groups.values() if len(set(group.values())) > 1)
    return max(alike, key=len, default=[])


def is_content(name: str) -> bool:
    """Whether a name such as `images` or `JPEGImages` says only what kind of file is in it."""
    words = WORD.findall(name)
    is_plain = bool(words) and name.isascii() and not re.search(r"\d", name)
    return is_plain and all(_CONTENT.fullmatch(word.lower()) for word in words)
