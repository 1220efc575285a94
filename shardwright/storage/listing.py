"""Finds the files of a source: a folder, a file, or what the zip and tar files there hold."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shardwright import concurrency, storage
from shardwright.errors import BadInputError, UsageError
from shardwright.splits import DEFAULT_SPLIT, splits_of
from shardwright.storage import archive_layout, archives
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.terminal import sample_names

_THREADS = 16
# Past this, jumping about in gzipped archives would cost many times as much as reading them.
MAX_GZIPPED_TO_SHUFFLE = 4 << 30


@dataclasses.dataclass
class FileTree:
    """Files go by their `name`: the path from the source, through any archive.

    Attributes:
      places: for a member of an archive, its path as far as splits and classes go.
      problems: why a file cannot be read.
      broken: (name, reason) for each archive that cannot be read to its end.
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
        """For files that hold many examples: each one's split, and those that can have none."""
        named = {} if self.is_one_file else splits_of(list(map(self.place, files)))
        found = {file.name: named.get(self.place(file)) for file in files}
        if not any(found.values()):
            return dict.fromkeys(found, DEFAULT_SPLIT), []
        other = next(name for name, split in found.items() if split)
        why = f"its path names no split, and others do, such as {other}; move it, or give one file"
        strays = [(name, why) for name, split in found.items() if not split]
        return {name: split for name, split in found.items() if split}, strays

    def choose(
        self, by_name: Callable[[str], bool], by_content: Callable[[bytes], object], head: int
    ) -> tuple[list[FileRange], list[FileRange]]:
        """The files that one of the two tests takes, and the others."""

        def has_content(file: FileRange) -> bool:
            if file.name in self.problems:
                # A link with no extension may well have been a whole class.
                return "." not in posixpath.basename(file.name)
            try:
                return bool(by_content(InputFile(self.root, file).head(head)))
            except BadInputError:
                return True  # Loading it will name it.

        chosen: list[FileRange] = []
        unsure: list[FileRange] = []
        others: list[FileRange] = []
        for file in self.files:
            (chosen if by_name(file.name) else unsure).append(file)
        verdicts = concurrency.ordered_map(has_content, unsure, _THREADS)
        for file, verdict in zip(unsure, verdicts, strict=True):
            (chosen if verdict else others).append(file)
        return chosen, others

    def readable(self, files: Iterable[FileRange]) -> tuple[list[FileRange], list[tuple[str, str]]]:
        """The sound files, and the name and problem of the others and of each broken archive."""
        files = list(files)
        bad = [
            (file.name, self.problems[file.name]) for file in files if file.name in self.problems
        ]
        return [file for file in files if file.name not in self.problems], [*self.broken, *bad]


def list_files(root: str | os.PathLike[str]) -> FileTree:
    """Lists a folder, a file or an archive, and the members of the zip and tar files in it."""
    root = storage.absolute(root)
    tree = FileTree(root)
    dotted: set[str] = set()

    def is_hidden(name: str) -> bool:
        if name.startswith(".") and not is_system_file(name):
            dotted.add(name)
        return name.startswith(".") or is_system_file(name)

    try:
        found = _walk_folder(tree, is_hidden)
    except (FileNotFoundError, NotADirectoryError):
        file = _as_one_file(root)
        if archives.has_archive_extension(root) or archives.looks_like_one(root, file):
            found = [file._replace(alias=None)]
        else:
            tree.files, tree.is_one_file, found = [file], True, []
    _add_archives(tree, sorted(found), is_hidden)
    if dotted:
        tree.notes.insert(0, f"Passed over hidden files and folders: {sample_names(dotted)}.")
    return tree


def _walk_folder(tree: FileTree, is_hidden: Callable[[str], bool]) -> list[FileRange]:
    """Returns the archives."""
    found, repeats = [], []
    for entry in storage.get_filesystem(tree.root).walk(tree.root, is_hidden):
        file = FileRange(entry.path, entry.size, None, entry.crc32c)
        if entry.same_as:
            repeats.append(f"{entry.path} is {entry.same_as}")
        elif entry.path.endswith("/"):
            tree.empty_folders.append(entry.path)
        elif not archives.has_archive_extension(entry.path):
            tree.files.append(file)
            if entry.problem:
                tree.problems[entry.path] = entry.problem
        elif entry.problem:
            tree.broken.append((entry.path, entry.problem))
        else:
            found.append(file)
    if repeats:
        tree.notes.append(f"Links within the source list files twice: {sample_names(repeats)}.")
    return found


def _as_one_file(root: str) -> FileRange:
    try:
        size = storage.get_filesystem(root).open(root).size
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UsageError(f"The source {root} does not exist, or is empty") from error
    return FileRange("", size, alias=posixpath.basename(root))


def _add_archives(
    tree: FileTree, found: Sequence[FileRange], is_hidden: Callable[[str], bool]
) -> None:
    loose = {(file.path, file.size) for file in tree.files} if found else set()
    listings = concurrency.ordered_map(lambda each: list(_members(tree.root, each)), found, 4)
    held, unpacked = {}, []
    for archive, listed in zip(found, listings, strict=True):
        members = [m for m in listed if m.name and not any(map(is_hidden, m.name.split("/")))]
        rest = _not_unpacked(archive.name, members, loose)
        if members and not rest:
            unpacked.append(archive.name)
        elif 2 * len(rest) < len(members):
            why = f"most of it lies unpacked here too, but not {sample_names(rest)}; move one of the two"
            tree.broken.append((archive.name, why))
        else:
            held[archive.name] = members
            tree.broken += [(archive.name, str(m.problem)) for m in listed if not m.name]
    places = archive_layout.places({name: [m.name for m in its] for name, its in held.items()})
    for path, members in held.items():
        for member, place in zip(members, places[path], strict=True):
            _add_member(tree, path, member, place)
    if unpacked:
        tree.notes.append(
            f"Passed over archives that lie unpacked here too: {sample_names(unpacked)}."
        )
    if loose and held:
        tree.notes.append(f"Read what these archives hold: {sample_names(held)}.")
    gzipped = (file.size for file in tree.files if file.packing and file.packing[0] == "gzip")
    tree.must_be_read_in_order = bool(held) and sum(gzipped) > MAX_GZIPPED_TO_SHUFFLE


def _not_unpacked(archive: str, members: Sequence[archives.Member], loose: set[Any]) -> list[str]:
    """The members that do not also lie beside it, or in a folder that is named for it."""

    def lacking_in(folder: str) -> list[str]:
        sized = ((m.name, m.where and m.where.size) for m in members)
        return [name for name, size in sized if (posixpath.join(folder, name), size) not in loose]

    if not loose:
        return [member.name for member in members]
    beside = posixpath.dirname(archive)
    return min(map(lacking_in, (beside, posixpath.join(beside, archives.stem(archive)))), key=len)


def _add_member(tree: FileTree, archive: str, member: archives.Member, place: str) -> None:
    name = posixpath.join(archive, member.name)
    if archives.has_archive_extension(name):
        tree.broken.append((name, member.problem or "an archive nested too deeply"))
        return
    tree.files.append((member.where or FileRange(archive, 0))._replace(alias=name))
    tree.places[name] = place
    if member.problem:
        tree.problems[name] = member.problem


def _members(root: str, archive: FileRange) -> Iterator[archives.Member]:
    """Also opens a tar file within it, as ImageNet has one for each class."""
    for member in archives.members(root, archive):
        if not (member.where and member.name.lower().endswith(".tar")):
            yield member
            continue
        for inner in archives.members(root, member.where):
            name = posixpath.join(member.name[:-4], inner.name) if inner.name else member.name
            yield inner._replace(name=name)


_SYSTEM_FILE = re.compile(
    r"\._.*|\.ds_store|\.git.*|\.ipynb_checkpoints|\.cache|__macosx|thumbs\.db|desktop\.ini"
    r"|@eadir|\$recycle\.bin",
    re.IGNORECASE,
)


def is_system_file(name: str) -> bool:
    """True for what operating systems and tools leave behind."""
    return _SYSTEM_FILE.fullmatch(name) is not None


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Puts `frame2` before `frame10`."""
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
