"""Lists tar files of media as blocks, so that the plan needs no memory for each example.

A block is a range of a tar file that holds whole examples, with their sidecars. The scan of an
archive returns only its blocks and their totals. A worker lists a block again as it loads it.
"""

import bisect
import collections
import contextlib
import dataclasses
import io
import itertools
import posixpath
import re
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardwright.errors import BuildError, UsageError
from shardwright.formats.file_sets import logical_paths
from shardwright.schema import classes
from shardwright.sources import classification, labels, sidecars
from shardwright.sources.base import Item, Listing, Processing
from shardwright.sources.folder_options import FolderOptions
from shardwright.sources.layout import Layout, class_notes, find_layout, require_one_reading
from shardwright.sources.settings import settings_of
from shardwright.storage import archives, listing, scanning
from shardwright.storage.input_file import FileRange, InputFile, describe
from shardwright.storage.listing import FileTree, Walk
from shardwright.util import spilling
from shardwright.util.terminal import sample_names, tell

# Up to this many, each example is listed and shuffled. Changing it would reorder stored datasets.
MAX_LISTED = 100_000_000
BLOCK_SIZE = 16 << 20

_MAX_BLOCK_SIZE = 1 << 30
_TAR_BLOCK = 512
_MIN_SOURCE_SIZE = 100 * 10**9  # A smaller source is not sampled.
_SAMPLED_ARCHIVES, _SAMPLE_SIZE = 8, 4 << 20
_THREADS = 4
_MAX_NAMED = 4
_NOTE = (
    "The examples keep the order of their tar files, and --split-fractions assigns whole blocks of "
    "them. Shuffle when you read."
)


class _Block(NamedTuple):
    start: int
    size: int
    counts: dict[str, int]  # The examples of each split.
    left_out: list[str]  # The names in it that a worker must skip.


class _Summary(NamedTuple):
    """What the scan of one archive found."""

    content: FileRange | None  # The decompressed archive.
    blocks: list[_Block]
    classes: dict[str, set[str]]  # By split. They include "" if an example has none.
    stated: dict[str, set[str]]  # Those of `.cls` files, by split.
    sidecars: collections.Counter[str]
    rejected: list[tuple[str, str]]
    skipped: list[str]  # The first few files that are not examples.


class _Examples(NamedTuple):
    items: list[Item]
    rejected: list[tuple[str, str]]
    stated: dict[str, str]  # The class of each file that has a `.cls` sidecar.
    others: list[FileRange]  # The files that are not examples.
    beside: dict[str, sidecars.Sidecars]


@dataclasses.dataclass(frozen=True)
class _Rules:
    """Finds the examples among some members of an archive, alike in a scan and on a worker."""

    is_media: Callable[[str], bool]
    features: tuple[str, ...]  # The builder's own.
    options: FolderOptions
    layout: Layout

    def place(self, folders: Sequence[str], member: str) -> str:
        """`folders` are the archive's logical folders, for members at its top and for others."""
        if self.options.layout == "auto":
            return posixpath.join(folders[0], member)
        return posixpath.join(folders["/" in member], member)

    def examples(self, tree: FileTree) -> _Examples:
        beside = {} if self.options.sidecars == "no" else sidecars.take(tree, self.is_media)
        sidecars.check(tree, beside)
        stated = sidecars.read_classes(tree, beside)
        files, others = tree.choose(self.is_media, None, 0)
        joined = labels.Joined(tree, files, self.options, ())
        placed, rejected = classification.place(
            tree, files, self.layout, self.options.label_pattern, stated, joined
        )
        if self.options.sidecars == "auto":
            sidecars.require_unshared(tree.root, beside, (item.key for item in placed))
        items = list(sidecars.attach(placed, beside, self.features))
        return _Examples(items, rejected, stated, others, beside)


@dataclasses.dataclass(frozen=True)
class _Expander:
    """Turns a block into the items that a listing of each example would have."""

    rules: _Rules
    names: Mapping[str, str]  # The class that each stated number stands for, if that differs.

    def __call__(
        self, block: Item, files: Sequence[InputFile]
    ) -> Iterator[tuple[Item, list[InputFile]]]:
        (file,) = files
        archive, folders, split, skipped_names = block.hint
        data, members, left_out = file.read(), [], set(skipped_names)
        for name, info in archives.read_tar(io.BytesIO(data)):
            is_kept = posixpath.join(archive, name) not in left_out and _is_visible(name)
            if is_kept and info.isreg() and not info.issparse():
                start, stop = info.offset_data, info.offset_data + info.size
                where = block.files[0].part(start, info.size)
                members.append(archives.Member(name, where, None, data[start:stop]))
        tree = _tree_of(file.path, archive, members, self.rules, folders)
        items = [item for item in self.rules.examples(tree).items if item.split == split]
        for item in items[slice(*block.span or ())]:
            group = self.names.get(item.group, item.group)
            yield (
                item._replace(split=block.split, meta=block.meta, group=group),
                [file.member(where, tree.heads[where.name]) for where in item.files],
            )


def seems_too_large(walk: Walk, is_media: Callable[[str], bool], options: FolderOptions) -> bool:
    """Estimates, from the start of a few archives, whether there are over `MAX_LISTED` examples."""
    total = sum(archive.size for archive in walk.archives)
    if total < _MIN_SOURCE_SIZE or _obstacle(walk, is_media, options):
        return False
    sample = walk.archives[:: -(-len(walk.archives) // _SAMPLED_ARCHIVES)]
    heads = [InputFile(walk.tree.root, archive).head(_SAMPLE_SIZE) for archive in sample]
    names = [name for head in heads for name in _first_names(head) if is_media(name)]
    estimate = len(names) * total // max(1, sum(map(len, heads)))
    if estimate > MAX_LISTED and options.layout == "auto" and any("/" in name for name in names):
        tell(
            f"Note: {walk.tree.root} holds about {estimate:,} examples, too many to list. To "
            "plan them by blocks, say what the folders in the archives are, with --layout."
        )
        return False
    return estimate > MAX_LISTED


def list_blocks(
    walk: Walk,
    is_media: Callable[[str], bool],
    plural: str,
    features: tuple[str, ...],
    options: FolderOptions,
) -> Listing:
    obstacle = _obstacle(walk, is_media, options)
    if obstacle:
        raise UsageError(f"tar_order cannot build {walk.tree.root}, since {obstacle}")
    tree, folders = walk.tree, _logical_folders([each.name for each in walk.archives])
    tops = {each[0] for each in folders.values()}
    layout = find_layout(tops, options.layout, has_sidecars=True, archives=folders)
    rules, totals = _Rules(is_media, features, options, layout), _Totals(tree, layout)
    ordered = sorted(walk.archives, key=lambda each: listing.natural_order(each.name))
    scans = [scanning.Scan(_scan, (each, rules, folders[each.name]), (each,)) for each in ordered]
    items = spilling.collect(
        (
            item
            for archive, summary in zip(ordered, tree.scan(scans, _THREADS), strict=True)
            for item in totals.add(archive.name, folders[archive.name], summary)
        ),
        lambda item: 2,
    )
    if not (items or totals.rejected):
        raise BuildError(f"{tree.root} holds no {plural}")
    walk.note_hidden()
    totals.require_one_reading(options)
    names, renamed = totals.numbered_classes(options.labels_file)
    notes = [*tree.notes, _NOTE, *layout.notes, *totals.notes(plural)]
    settings = settings_of(dataclasses.replace(options, tar_order=True))  # Its size may imply it.
    return Listing(
        items,
        names,
        totals.rejected,
        notes,
        {**settings, "labels_file_names_numbers": bool(renamed)},
        fields=sidecars.fields(totals.sidecars, totals.counts.total(), features),
        ordered=True,
        expand=_Expander(rules, renamed),
        processing=Processing(filename_feature="filename"),
        summary=[
            classification.describe_classes(names),
            *(f"Split {split}: {count:,}" for split, count in sorted(totals.counts.items())[:10]),
        ],
    )


def _logical_folders(names: Sequence[str]) -> dict[str, list[str]]:
    """Returns where each archive puts a member at its top, and where it puts one in a folder."""
    flat = logical_paths(dict.fromkeys(names, ("x",)))
    nested = logical_paths(dict.fromkeys(names, ("x/x", "y/x")))
    return {name: [flat[name][0][: -len("/x")], nested[name][0][: -len("/x/x")]] for name in names}


class _Totals:
    """Merges the summaries of the archives."""

    def __init__(self, tree: FileTree, layout: Layout) -> None:
        self._tree, self._layout = tree, layout
        self.counts: collections.Counter[str] = collections.Counter()
        self.sidecars: collections.Counter[str] = collections.Counter()
        self.rejected = list(tree.broken)
        self._classes: dict[str, set[str]] = collections.defaultdict(set)
        self._stated: set[str] = set()
        self._states: dict[tuple[str, bool], str] = {}  # An archive with .cls files, and without.
        self._skipped = [file.name for file in itertools.islice(tree.files, _MAX_NAMED)]

    def add(self, archive: str, folders: Sequence[str], summary: _Summary) -> Iterator[Item]:
        """Yields an item for each split of each block."""
        self.rejected += summary.rejected
        self.sidecars += summary.sidecars
        self._skipped = [*self._skipped, *summary.skipped][:_MAX_NAMED]
        for split, names in summary.classes.items():
            self._classes[split] |= names
            self._stated |= summary.stated.get(split, set())
            self._states.setdefault((split, split in summary.stated), archive)
            if (split, split not in summary.stated) in self._states:
                has, lacks = (self._states[split, state] for state in (True, False))
                raise BuildError(
                    f"In {self._tree.root}, {has} has .cls files and {lacks} has none, although "
                    f"both are in the split {split}"
                )
        for block in summary.blocks:
            assert summary.content
            self.counts.update(block.counts)
            name = archive or posixpath.basename(self._tree.root)
            where = summary.content.part(block.start, block.size)._replace(alias=name)
            # Other archives can change this class, and an update must then rewrite the block.
            own_class = self._layout.place(folders[0])[1]
            key = f"{name}, from byte {block.start}" + (f" ({own_class})" if own_class else "")
            for split, count in block.counts.items():
                size = block.size * count // sum(block.counts.values())
                hint = [archive, folders, split, block.left_out]
                yield Item(split, key, (where,), span=(0, count), size=size, hint=hint)

    def numbered_classes(self, labels_file: str | None) -> tuple[list[str], dict[str, str]]:
        """Returns the classes in order, and the name of each that was stated as its number."""
        found = set[str]().union(*self._classes.values()) - {""}
        probes = [Item("", name, group=name) for name in sorted(found)]
        named, names = classification.number_classes(
            self._tree, probes, found, set(), self._stated & found, labels_file
        )
        classes.check_storable(names)
        return names, {item.key: item.group for item in named if item.key != item.group}

    def _named(self) -> dict[str, set[str]]:
        return {split: names - {""} for split, names in self._classes.items()}

    def require_one_reading(self, options: FolderOptions) -> None:
        if options.layout == "auto":
            are_stated = self._stated or options.label_pattern or options.labels_file
            require_one_reading(self._tree.root, self._layout, {} if are_stated else self._named())

    def notes(self, plural: str) -> list[str]:
        named = self._named()
        notes = class_notes(named)
        blank = [split for split, names in self._classes.items() if "" in names]
        if blank and any(named.values()):
            notes.append(
                f"Some {plural} of {sample_names(blank)} have no class: their label is -1."
            )
        if self._skipped:
            names = sample_names(self._skipped[: _MAX_NAMED - 1])
            more = " and more" if len(self._skipped) == _MAX_NAMED else ""
            notes.append(f"Skipped files that are not {plural} by their names: {names}{more}.")
        return notes


def _scan(root: str, archive: FileRange, rules: _Rules, folders: Sequence[str]) -> _Summary:
    listed = archives.list_members(root, archive, sidecars.HEADS)
    members, end = [], 0
    for member in (each for each in listed if each.name and _is_visible(each.name)):
        if member.where and (member.where.offset or 0) < end:
            member = archives.Member(
                member.name, None, "it is a link, which --tar-order cannot read"
            )
        elif member.where and member.where.codec == "zip":
            raise UsageError(f"{describe(root, archive.name)} is a zip file, despite its name")
        members.append(member)
        end = max(end, _end(member.where) if member.where else 0)
    nested = next((m.name for m in members if "/" in m.name and rules.is_media(m.name)), None)
    if nested and rules.options.layout == "auto":
        raise UsageError(
            f"{describe(root, archive.name)} has folders, as in {nested}. With --tar-order, say "
            "what they are: pass --layout flat, --layout split or levels such as --layout _/class"
        )
    tree = _tree_of(root, archive.name, members, rules, folders)
    every = list(tree.files)
    items, rejected, stated, others, beside = rules.examples(tree)
    if rules.options.sidecars == "auto":
        sidecars.require_whole_examples(tree, items)
    rejected += [*tree.broken, *((archive.name, str(m.problem)) for m in listed if not m.name)]
    groups, from_files = collections.defaultdict(set), collections.defaultdict(set)
    for item in items:
        groups[item.split].add(item.group)
        if item.key in stated:
            from_files[item.split].add(item.group)
    used = {file.name for item in items for file in item.files}
    unused = [file for file in every if file.name not in used]
    content = items[0].files[0]._replace(offset=0, size=end) if items else None
    return _Summary(
        content,
        list(_cut(describe(root, archive.name), items, every, unused, rules.is_media)),
        dict(groups),
        dict(from_files),
        sidecars.count(beside.get(item.key, {}) for item in items),
        rejected,
        [file.name for file in others[:_MAX_NAMED]],
    )


def _cut(
    archive: str,
    items: Sequence[Item],
    every: Sequence[FileRange],
    unused: Sequence[FileRange],
    is_media: Callable[[str], bool],
) -> Iterator[_Block]:
    """Ends a block only after a member that no example reaches beyond."""
    ends = sorted({_end(file) for file in every if file.offset is not None})
    extents = [(min(f.offset or 0 for f in i.files), max(map(_end, i.files)), i) for i in items]
    extents.sort(key=lambda each: each[0])
    # A name that is twice in the archive, or that of a link, has no place, and may be in any block.
    anywhere = [file.name for file in unused if file.offset is None]
    keys = {sidecars.short_key(item.key) for item in items}

    def could_be_used(name: str) -> bool:
        """A worker sees only one block, where it might take a stray file for a sidecar."""
        return is_media(name) or (sidecars.has_extension(name) and sidecars.short_key(name) in keys)

    placed = [file for file in unused if file.offset is not None and could_be_used(file.name)]
    start = stop = 0
    counts: collections.Counter[str] = collections.Counter()
    for number, (first, last, item) in enumerate(extents):
        if not counts:  # Whatever lies before its header is not needed.
            preceding = bisect.bisect_right(ends, first - 1)
            start = ends[preceding - 1] if preceding else 0
        counts[item.split] += 1
        stop = max(stop, last)
        following = extents[number + 1][0] if number + 1 < len(extents) else None
        if following is None or (following > stop and following - start >= BLOCK_SIZE):
            if stop - start > _MAX_BLOCK_SIZE and counts.total() > 1:
                raise BuildError(
                    f"In {archive}, files such as {item.key} lie far from their sidecars. Write "
                    "the files of each example together, or build without --tar-order"
                )
            inside = [file.name for file in placed if start <= (file.offset or 0) <= stop]
            yield _Block(start, stop - start, dict(counts), [*anywhere, *inside])
            counts.clear()


def _tree_of(
    root: str,
    archive: str,
    members: Sequence[archives.Member],
    rules: _Rules,
    folders: Sequence[str],
) -> FileTree:
    tree, places = FileTree(root), [rules.place(folders, member.name) for member in members]
    tree.files = list(listing.add_members(tree, archive, members, places))
    return tree


def _end(member: FileRange) -> int:
    """Returns where the header after a member begins."""
    return -(-((member.offset or 0) + member.size) // _TAR_BLOCK) * _TAR_BLOCK


def _is_visible(name: str) -> bool:
    return not any(map(listing.is_hidden, name.split("/")))


def _obstacle(walk: Walk, is_media: Callable[[str], bool], options: FolderOptions) -> str | None:
    """Says why a source cannot be listed by blocks."""
    if options.label_table or options.mask_column or options.split_list:
        return "a table of labels or a list of a split needs each file to be listed"
    if not walk.archives:
        return "it holds no tar file"
    for file in itertools.chain(walk.archives, walk.tree.files):
        if is_media(file.name) or labels.is_metadata(file.name):
            return f"{file.name} is not in a tar file"
        if (file.name or walk.tree.root).lower().endswith(".zip"):
            return f"{file.name or 'it'} is a zip file"
    return None


def _first_names(head: bytes) -> list[str]:
    names = []
    # The sample ends inside a member. The scan reports any damage.
    with (
        contextlib.suppress(tarfile.TarError),
        tarfile.open(fileobj=io.BytesIO(head), mode="r|*") as tar,
    ):
        for info in tar:
            names.append(posixpath.normpath(info.name))
    return names


def key_without_class(key: str) -> str:
    """A block's key ends with the class that its archive's name gives. Other keys are unchanged."""
    return re.sub(r"(, from byte \d+) \(.*\)$", r"\1", key)
