"""Lists the input files of a source, including the members of its zip and tar files."""

import dataclasses
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import BadInputError, UsageError
from shardwright.storage import archives, scanning
from shardwright.storage.input_file import FileRange, InputFile, in_runs, read_ahead
from shardwright.storage.scanning import Scan
from shardwright.util import spilling
from shardwright.util.terminal import sample_names

_THREADS, _ARCHIVE_THREADS = 16, 4
_RUN_SIZE, _LOCAL_RUN_FILES = 1 << 20, 256  # So much is worth a thread's turn.
_SMALL_FILE = 16 << 10  # To read all of it costs no more than to read its start.
# To read gzipped archives in a random order, each process decompresses them to a temporary file.
MAX_GZIPPED_TO_SHUFFLE = 4 << 30

# Given the names of the members of each archive, it returns their `FileTree.places`.
PlaceMembers = Callable[[Mapping[str, Sequence[str]]], Mapping[str, Sequence[str]]]


@dataclasses.dataclass
class FileTree:
    """The input files of a source. A file's `name` is its path from the root, through archives.

    `list_files` returns one. Its public members are `root`, `files`, `problems`, `notes`, `read`
    and `readable`.

    Attributes:
      root: the absolute path of the source. `InputFile(tree.root, file)` reads one of its files.
      files: each file, and each member of its archives.
      places: the path that each archive member would have if it were extracted.
      problems: the reason for each file that cannot be read, by its name.
      broken: the (name, reason) of each archive that cannot be read to its end.
      empty_folders: the folders that hold nothing.
      notes: what the user should know, such as which files were skipped.
      is_one_file: whether `root` is itself the only file.
      must_be_read_in_order: whether its gzipped archives are too large for random access.
      size: the stored bytes of the source.
      heads: the first bytes of some archive members, which were read as they were listed.
    """

    root: str
    files: Sequence[FileRange] = dataclasses.field(default_factory=list)
    places: dict[str, str] = dataclasses.field(default_factory=dict)
    problems: dict[str, str] = dataclasses.field(default_factory=dict)
    broken: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    empty_folders: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    is_one_file: bool = False
    must_be_read_in_order: bool = False
    size: int = 0
    heads: dict[str, bytes] = dataclasses.field(default_factory=dict)

    def place(self, file: FileRange) -> str:
        return self.places.get(file.name, file.name)

    def folder(self, file: FileRange) -> str:
        name = file.name
        return self.places.get(name, name).rpartition("/")[0]

    def archives_of(self, files: Iterable[FileRange]) -> set[str]:
        """Returns the paths of the archives that these files are in."""
        members = files if self.places else ()
        return {file.path for file in members if file.name.startswith(f"{file.path}/")}

    def scan(self, scans: Sequence[Scan], threads: int, head: int | None = None) -> Iterator[Any]:
        """Runs scans that read their files whole, or about `head` bytes of each."""
        size = scanning.bytes_to_read((file for scan in scans for file in scan.files), head)
        return scanning.run(self.root, scans, threads, size, self.size)

    def scan_one(self, scan: Scan, head: int | None = None) -> Any:
        (result,) = self.scan([scan], 1, head)
        if isinstance(result, BadInputError):
            raise result
        return result

    def read(
        self, files: Sequence[FileRange], head: int | None = None
    ) -> Iterator[bytes | BadInputError]:
        """Yields the content of each small file, or its first `head` bytes, or why it has none.

        Args:
          files: some of this tree's files. On a cluster the workers read them, if they are much of
            the source.
          head: how many bytes to read from the start of each. By default it is all of them.
        """

        def known(file: FileRange) -> bytes | BadInputError | None:
            if file.name in self.problems:
                return BadInputError(self.problems[file.name])
            data, size = self.heads.get(file.name), min(file.size, head or file.size)
            return data[:size] if data is not None and len(data) >= size else None

        unknown = spilling.derive(files, (file for file in files if known(file) is None))
        length = 1 if storage.get_filesystem(self.root).remote else _LOCAL_RUN_FILES
        scans = (Scan(_read, (run, head), run) for run in in_runs(unknown, _RUN_SIZE, length))
        size = scanning.bytes_to_read(unknown, head)
        runs = scanning.run(self.root, scans, _THREADS, size, self.size)
        found = itertools.chain.from_iterable(runs)
        return (next(found) if (data := known(file)) is None else data for file in files)

    def choose(
        self,
        by_name: Callable[[str], bool],
        by_content: Callable[[bytes], object] | None,
        head: int,
    ) -> tuple[Sequence[FileRange], list[FileRange]]:
        """Returns the files that match by name or by their first `head` bytes, and the rest."""
        undecided = spilling.derive(self.files, (f for f in self.files if not by_name(f.name)))
        named = (file for file in self.files if by_name(file.name))
        if not undecided:
            return self.files[:], []
        if not by_content:
            return spilling.derive(self.files, named), list(undecided)
        others: list[FileRange] = []

        def by_head() -> Iterator[FileRange]:
            for file, data in zip(undecided, self.read(undecided, head), strict=True):
                if file.name in self.problems:
                    # A broken link with no extension may have pointed to a whole class.
                    is_match: object = "." not in posixpath.basename(file.name)
                else:  # Loading an unreadable file will report the problem.
                    is_match = isinstance(data, BadInputError) or by_content(data)
                if is_match:
                    yield file
                else:
                    others.append(file)

        return spilling.derive(self.files, itertools.chain(named, by_head())), others

    def readable(self, files: Iterable[FileRange]) -> tuple[list[FileRange], list[tuple[str, str]]]:
        """Returns the readable files, and the (name, reason) of other files and archives.

        Args:
          files: some of this tree's files. Each damaged archive is reported, whichever they are.
        """
        files = list(files)
        bad = [
            (file.name, self.problems[file.name]) for file in files if file.name in self.problems
        ]
        return [file for file in files if file.name not in self.problems], [*self.broken, *bad]


class Walk:
    """The plain files of a source, and its archives, which have not been opened yet."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.tree = tree = FileTree(storage.absolute(root))
        self.archives: list[FileRange] = []
        self.hidden: set[str] = set()
        try:
            tree.files = spilling.collect(self._walk_folder())
        except (FileNotFoundError, NotADirectoryError):
            file, path = _as_one_file(tree.root), tree.root
            tree.size = file.size
            if archives.has_archive_extension(path) or archives.has_archive_signature(path, file):
                self.archives = [file._replace(alias=None)]
            else:
                tree.files, tree.is_one_file = [file], True
        self.archives.sort()

    def with_members(self, heads: archives.Heads, place: PlaceMembers) -> FileTree:
        """Returns the tree, with the members of the archives. Its files may be spilled."""
        if self.archives:
            _add_archives(self.tree, self.archives, heads, place, self.is_hidden)
        self.note_hidden()
        return self.tree

    def note_hidden(self) -> None:
        if self.hidden:
            names = sample_names(self.hidden)
            self.tree.notes.insert(0, f"Skipped hidden files and folders: {names}.")

    def is_hidden(self, name: str) -> bool:
        if _SYSTEM_FILE.fullmatch(name):
            return True
        if name.startswith("."):
            self.hidden.add(name)
        return name.startswith(".")

    def _walk_folder(self) -> Iterator[FileRange]:
        tree, links = self.tree, []
        for entry in storage.get_filesystem(tree.root).walk(tree.root, self.is_hidden):
            file = FileRange(entry.path, entry.size, None, entry.crc32c, None, None, entry.version)
            if storage.is_absolute(entry.path):  # As `c1/3.jpg` is in the object `root//c1/3.jpg`.
                file = file._replace(path=f"{tree.root}/{entry.path}", alias=entry.path.lstrip("/"))
            tree.size += entry.size
            if entry.same_as:
                links.append(f"{entry.path} is {entry.same_as}")
            elif entry.path.endswith("/"):
                tree.empty_folders += filter(None, [file.name])
            elif not archives.has_archive_extension(entry.path):
                yield file
                if entry.problem:
                    tree.problems[file.name] = entry.problem
            elif entry.problem:
                tree.broken.append((entry.path, entry.problem))
            else:
                self.archives.append(file)
        if links:
            tree.notes.append(f"Links within the source list files twice: {sample_names(links)}.")


def _read(root: str, files: Sequence[FileRange], head: int | None) -> list[bytes | BadInputError]:
    def read(file: InputFile) -> bytes | BadInputError:
        try:
            return file.read() if head is None else file.head(head)
        except BadInputError as error:
            return error

    if head is None or all(file.size <= _SMALL_FILE for file in files):
        return list(map(read, read_ahead(root, files)))
    return [read(InputFile(root, file)) for file in files]


def _as_one_file(root: str) -> FileRange:
    try:
        return FileRange.of(root, posixpath.basename(root))._replace(path="")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UsageError(f"The source {root} does not exist, or is empty") from error


def _add_archives(
    tree: FileTree,
    found: Sequence[FileRange],
    heads: archives.Heads,
    place: PlaceMembers,
    is_hidden: Callable[[str], bool],
) -> None:
    files = list(tree.files)
    loose = {(file.path, file.size) for file in files}
    contents, extracted = {}, []
    for archive, listed in zip(found, _members(tree, found, heads), strict=True):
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
    places = place(names)
    for path, members in contents.items():
        files += add_members(tree, path, members, places[path])
    if extracted:
        tree.notes.append(f"Skipped archives that are also extracted: {sample_names(extracted)}.")
    if loose and contents:
        tree.notes.append(f"Read the contents of these archives: {sample_names(contents)}.")
    gzipped = sum(file.size for file in files if file.codec == "gzip")
    tree.must_be_read_in_order = gzipped > MAX_GZIPPED_TO_SHUFFLE
    if gzipped and not tree.must_be_read_in_order:
        files = [f._replace(spool_size=gzipped) if f.codec == "gzip" else f for f in files]
    tree.files = files


def _not_extracted(
    archive: str, members: Sequence[archives.Member], loose: set[tuple[str, int]]
) -> list[str]:
    """Returns the members that have no copy beside the archive or in a folder of its name."""

    def missing_from(folder: str) -> list[str]:
        sized = ((m.name, m.where and m.where.size) for m in members)
        return [name for name, size in sized if (posixpath.join(folder, name), size) not in loose]

    if not loose:
        return [member.name for member in members]
    beside = posixpath.dirname(archive)
    return min(map(missing_from, (beside, posixpath.join(beside, archives.stem(archive)))), key=len)


def add_members(
    tree: FileTree, archive: str, members: Iterable[archives.Member], places: Iterable[str]
) -> Iterator[FileRange]:
    """Yields the file of each member, and records in `tree` what else is known of it."""
    for member, place in zip(members, places, strict=True):
        name = posixpath.join(archive, member.name)
        if archives.has_archive_extension(name):
            why = member.problem or "it is an archive that is nested too deeply"
            tree.broken.append((name, why))
            continue
        yield (member.where or FileRange(archive, 0))._replace(alias=name)
        tree.places[name] = place
        if member.problem:
            tree.problems[name] = member.problem
        if member.head is not None:
            tree.heads[name] = member.head


def _members(
    tree: FileTree, found: Sequence[FileRange], heads: archives.Heads
) -> Iterator[list[archives.Member]]:
    """Yields the members of each archive and of its nested tar files, which ImageNet has."""

    def list_members(chosen: Sequence[FileRange], size: int) -> Iterator[list[archives.Member]]:
        scans = (Scan(archives.list_members, (each, heads), (each,)) for each in chosen)
        return scanning.run(tree.root, scans, _ARCHIVE_THREADS, size, tree.size)

    # A zip file has a directory, which is no larger than a worker's list of its members would be.
    size = sum(each.size for each in found if not each.name.lower().endswith(".zip"))
    listings = list(list_members(found, size))
    nested = [m.where for listed in listings for m in listed if m.where and _is_tar(m)]
    inner = list_members(nested, scanning.bytes_to_read(nested))
    for listed in listings:
        members = []
        for member in listed:
            if not (member.where and _is_tar(member)):
                members.append(member)
                continue
            for each in next(inner):
                name = posixpath.join(member.name[:-4], each.name) if each.name else member.name
                members.append(each._replace(name=name))
        yield members


def _is_tar(member: archives.Member) -> bool:
    return member.name.lower().endswith(".tar")


_SYSTEM_FILE = re.compile(
    r"\._.*|\.ds_store|\.git.*|\.ipynb_checkpoints|\.cache|__macosx|thumbs\.db|desktop\.ini"
    r"|@eadir|\$recycle\.bin|.*_\$folder\$",
    re.IGNORECASE,
)


def is_hidden(name: str) -> bool:
    """Returns whether a listing skips a file or a folder of this name."""
    return name.startswith(".") or _is_system_file(name)


def _is_system_file(name: str) -> bool:
    """Returns whether an operating system or a tool left this file behind."""
    return _SYSTEM_FILE.fullmatch(name) is not None


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key that puts `frame2` before `frame10`."""
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], name
