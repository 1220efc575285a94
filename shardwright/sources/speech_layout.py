"""The layout that LibriSpeech and Libri-Light share: `<subset>/<speaker>/<book>/<file>`."""

import re
from collections.abc import Iterable, Sequence

from shardwright.errors import BuildError
from shardwright.sources.base import FileRange, Item, Listing
from shardwright.sources.folder import IN_ORDER_NOTE
from shardwright.splits import DEFAULT_SPLIT
from shardwright.storage import archives
from shardwright.storage.listing import FileTree
from shardwright.terminal import sample_names


def split_of(file: FileRange) -> str:
    """The subset, as TFDS spells a split; `train` where the source is one subset's own folder."""
    above = file.name.split("/")[:-3]
    return re.sub(r"[^\w-]", "_", archives.stem(above[-1]).lower()) if above else DEFAULT_SPLIT


def is_flac(name: str) -> bool:
    return name.lower().endswith(".flac")


def _require_distinct(tree: FileTree, items: Iterable[Item]) -> None:
    """Catches a subset that is there twice, as in an archive and unpacked elsewhere."""
    seen: dict[tuple[str, ...], str] = {}
    for item in sorted(items, key=lambda item: item.key):
        place = item.key.split("/")[-3:]
        if (twin := seen.setdefault((item.split, *place), item.key)) != item.key:
            raise BuildError(
                f"In {tree.root}, {twin} and {item.key} are the same recording of the split "
                f"{item.split}; remove one"
            )


def listing_of(
    tree: FileTree, items: list[Item], rejected: list[tuple[str, str]], ignored: Sequence[str]
) -> Listing:
    if not items and not rejected:
        only = f", only {sample_names(ignored)}" if ignored else ""
        raise BuildError(f"{tree.root} holds no FLAC files{only}")
    _require_distinct(tree, items)
    notes = list(tree.notes)
    if ignored:
        notes.append(f"Passed over other files: {sample_names(ignored)}.")
    if tree.must_be_read_in_order:
        notes.append(IN_ORDER_NOTE)
        items.sort(key=lambda item: (item.files[0].path, item.files[0].offset or 0))
    return Listing(items, (), rejected, notes, ordered=tree.must_be_read_in_order)
