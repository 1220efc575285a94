"""Lists the input files of a source, including the members of its zip and tar files."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from shardwright import concurrency, layout, storage
from shardwright.errors import BadInputError, UsageError
from shardwright.splits import DEFAULT_SPLIT, splits_of
from shardwright.storage import archives
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.terminal import sample_names

Scan = TypeVar("Scan")

_THREADS = 16
# To read gzipped archives in a random order, each process decompresses them to a temporary file.
MAX_GZIPPED_TO_SHUFFLE = 4 << 30


@dataclasses.dataclass
class FileTree:
    """The input files of a source. A file's `name` is its path from the root, through archives.

    Attributes:
      places: the logical path of each archive member, which decides its split and class.
      problems: the reason for each file that cannot be read.
      broken: the (name, reason) of each archive that cannot be read to its end.
    """

    root: str
    files: list[FileRange] = dataclasses.field(default_factory=list)
    places: dict[str, str] = dataclasses.field(default_factory=dict)
    problems: dict[str, str] = dataclasses.field(default_factory=dict)
    broken: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    empty_folders: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    is_one_file: bool = False
    must_be_read_in_order: bool = False

    def place(self, file: FileRange) -> str:
        return self.places.get(file.name, file.name)

    def folder(self, file: FileRange) -> str:
        return self.place(file).rpartition("/")[0]

    def splits(self, files: Sequence[FileRange]) -> tuple[dict[str, str], list[tuple[str, str]]]:
        """Returns the split of each file of many examples, and the files that name no split."""
        named = {} if self.is_one_file else splits_of(list(map(self.place, files)))
        found = {file.name: named.get(self.place(file)) for file in files}
        if not any(found.values()):
            return dict.fromkeys(found, DEFAULT_SPLIT), []
        other = next(name for name, split in found.items() if split)
        why = f"its path names no split, and others do, such as {other}; move it, or give one file"
        unassigned = [(name, why) for name, split in found.items() if not split]
        return {name: split for name, split in found.items() if split}, unassigned

    def choose(
        self,
        by_name: Callable[[str], bool],
        by_content: Callable[[bytes], object] | None,
        head: int,
    ) -> tuple[list[FileRange], list[FileRange]]:
        """Returns the files that match by name or by their first `head` bytes, and the rest."""

        def has_content(file: FileRange) -> bool:
            if not by_content:
                return False
            if file.name in self.problems:
                # A broken link with no extension may have pointed to a whole class.
                return "." not in posixpath.basename(file.name)
            try:
                return bool(by_content(InputFile(self.root, file).head(head)))
            except BadInputError:
                return True  # Loading it will report the problem.

        chosen: list[FileRange] = []
        undecided: list[FileRange] = []
        others: list[FileRange] = []
        for file in self.files:
            (chosen if by_name(file.name) else undecided).append(file)
        matches = concurrency.ordered_map(has_content, undecided, _THREADS)
        for file, is_match in zip(undecided, matches, strict=True):
            (chosen if is_match else others).append(file)
        return chosen, others

    def readable(self, files: Iterable[FileRange]) -> tuple[list[FileRange], list[tuple[str, str]]]:
        """Returns the readable files, and the (name, reason) of other files and archives."""
        files = list(files)
        bad = [
            (file.name, self.problems[file.name]) for file in files if file.name in self.problems
        ]
        return [file for file in files if file.name not in self.problems], [*self.broken, *bad]


def list_files(root: str | os.PathLike[str]) -> FileTree:
    """Lists a folder, a file or an archive, and the members of the zip and tar files in it."""
    root = storage.absolute(root)
    tree = FileTree(root)
    hidden: set[str] = set()

    def is_hidden(name: str) -> bool:
        if name.startswith(".") and not _is_system_file(name):
            hidden.add(name)
        return name.startswith(".") or _is_system_file(name)

    try:
        found = _walk_folder(tree, is_hidden)
    except (FileNotFoundError, NotADirectoryError):
        file = _as_one_file(root)
        if archives.has_archive_extension(root) or archives.has_archive_signature(root, file):
            found = [file._replace(alias=None)]
        else:
            tree.files, tree.is_one_file, found = [file], True, []
    _add_archives(tree, sorted(found), is_hidden)
    if hidden:
        tree.notes.insert(0, f"Skipped hidden files and folders: {sample_names(hidden)}.")
    return tree


def scan_files(
    tree: FileTree,
    files: Iterable[FileRange],
    scan: Callable[[str, FileRange], Scan],
    threads: int,
    known_splits: Mapping[str, str] | None = None,
) -> tuple[list[tuple[FileRange, str, Scan]], list[tuple[str, str]]]:
    """Calls `scan(root, file)` on files that each hold many examples, in their natural order.

    Returns each file with its split and its result, and the (name, reason) of each bad file.
    """

    def try_scan(file: FileRange) -> Scan | BadInputError:
        try:
            return scan(tree.root, file)
        except BadInputError as error:
            return error

    files, rejected = tree.readable(files)
    splits, unassigned = (known_splits, []) if known_splits else tree.splits(files)
    rejected += unassigned
    files = sorted((f for f in files if f.name in splits), key=lambda f: natural_order(f.name))
    scans = []
    for file, result in zip(files, concurrency.ordered_map(try_scan, files, threads), strict=True):
        if isinstance(result, BadInputError):
            rejected.append((file.name, str(result)))
        else:
            scans.append((file, splits[file.name], result))
    return scans, rejected


def _walk_folder(tree: FileTree, is_hidden: Callable[[str], bool]) -> list[FileRange]:
    """Adds the plain files to `tree`, and returns the archives."""
    found, links = [], []
    for entry in storage.get_filesystem(tree.root).walk(tree.root, is_hidden):
        file = FileRange(entry.path, entry.size, None, entry.crc32c, version=entry.version)
        if storage.is_absolute(entry.path):  # As `c1/3.jpg` is in the object `root//c1/3.jpg`.
            file = file._replace(path=f"{tree.root}/{entry.path}", alias=entry.path.lstrip("/"))
        if entry.same_as:
            links.append(f"{entry.path} is {entry.same_as}")
        elif entry.path.endswith("/"):
            tree.empty_folders += filter(None, [file.name])
        elif not archives.has_archive_extension(entry.path):
            tree.files.append(file)
            if entry.problem:
                tree.problems[file.name] = entry.problem
        elif entry.problem:
            tree.broken.append((entry.path, entry.problem))
        else:
            found.append(file)
    if links:
        tree.notes.append(f"Links within the source list files twice: {sample_names(links)}.")
    return found


def _as_one_file(root: str) -> FileRange:
    try:
        return FileRange.of(root, posixpath.basename(root))._replace(path="")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UsageError(f"The source {root} does not exist, or is empty") from error


def _add_archives(
    tree: FileTree, found: Sequence[FileRange], is_hidden: Callable[[str], bool]
) -> None:
    loose = {(file.path, file.size) for file in tree.files} if found else set()
    listings = concurrency.ordered_map(lambda each: list(_members(tree.root, each)), found, 4)
    contents, extracted = {}, []
    for archive, listed in zip(found, listings, strict=True):
        members = [m for m in listed if m.name and not any(map(is_hidden, m.name.split("/")))]
        rest = _not_extracted(archive.name, members, loose)
        if members and not rest:
            extracted.append(archive.name)
        elif 2 * len(rest) < len(members):
            reason = f"most of it is also extracted here, but not {sample_names(rest)}"
            tree.broken.append((archive.name, f"{reason}; move one of the two"))
        else:
            contents[archive.name] = members
            tree.broken += [(archive.name, str(m.problem)) for m in listed if not m.name]
    names = {path: [member.name for member in members] for path, members in contents.items()}
    places = layout.logical_paths(names, {path: archives.stem(path) for path in contents})
    for path, members in contents.items():
        for member, place in zip(members, places[path], strict=True):
            _add_member(tree, path, member, place)
    if extracted:
        tree.notes.append(f"Skipped archives that are also extracted: {sample_names(extracted)}.")
    if loose and contents:
        tree.notes.append(f"Read the contents of these archives: {sample_names(contents)}.")
    gzipped = sum(file.size for file in tree.files if _is_gzipped(file))
    tree.must_be_read_in_order = gzipped > MAX_GZIPPED_TO_SHUFFLE
    if gzipped and not tree.must_be_read_in_order:
        tree.files = [f._replace(spool_size=gzipped) if _is_gzipped(f) else f for f in tree.files]


def _is_gzipped(file: FileRange) -> bool:
    return bool(file.packing and file.packing[0] == "gzip")


def _not_extracted(archive: str, members: Sequence[archives.Member], loose: set[Any]) -> list[str]:
    """Returns the members that have no copy beside the archive or in a folder of its name."""

    def missing_from(folder: str) -> list[str]:
        sized = ((m.name, m.where and m.where.size) for m in members)
        return [name for name, size in sized if (posixpath.join(folder, name), size) not in loose]

    if not loose:
        return [member.name for member in members]
    beside = posixpath.dirname(archive)
    return min(map(missing_from, (beside, posixpath.join(beside, archives.stem(archive)))), key=len)


def _add_member(tree: FileTree, archive: str, member: archives.Member, place: str) -> None:
    name = posixpath.join(archive, member.name)
    if archives.has_archive_extension(name):
        tree.broken.append((name, member.problem or "it is an archive that is nested too deeply"))
        return
    tree.files.append((member.where or FileRange(archive, 0))._replace(alias=name))
    tree.places[name] = place
    if member.problem:
        tree.problems[name] = member.problem


def _members(root: str, archive: FileRange) -> Iterator[archives.Member]:
    """Yields the members, and those of nested tar files. ImageNet has one for each class."""
    for member in archives.list_members(root, archive):
        if not (member.where and member.name.lower().endswith(".tar")):
            yield member
            continue
        for inner in archives.list_members(root, member.where):
            name = posixpath.join(member.name[:-4], inner.name) if inner.name else member.name
            yield inner._replace(name=name)


_SYSTEM_FILE = re.compile(
    r"\._.*|\.ds_store|\.git.*|\.ipynb_checkpoints|\.cache|__macosx|thumbs\.db|desktop\.ini"
    r"|@eadir|\$recycle\.bin",
    re.IGNORECASE,
)


def _is_system_file(name: str) -> bool:
    """Returns whether an operating system or a tool left this file behind."""
    return _SYSTEM_FILE.fullmatch(name) is not None


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key that puts `frame2` before `frame10`."""
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], name
