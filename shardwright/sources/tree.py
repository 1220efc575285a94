"""Finds the files of a source: a folder, a file, or what the zip and tar files there hold."""

import dataclasses
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from shardwright import parallel, storage
from shardwright.errors import BadInputError, UsageError
from shardwright.sources import archives
from shardwright.sources.folder_layout import is_litter, is_split_name, sample, split_in_name
from shardwright.sources.input_file import FileRange, InputFile

_THREADS = 16
_NUMBERED = re.compile(r"(^|[-_.])\d+$")
# Past this, jumping about in gzipped archives would cost many times as much as reading them.
_MOST_GZIPPED_TO_SHUFFLE = 4 << 30


@dataclasses.dataclass
class Tree:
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
        verdicts = parallel.ordered_map(has_content, unsure, _THREADS)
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


def walk(root: str) -> Tree:
    tree = Tree(root)
    dotted: set[str] = set()

    def is_hidden(name: str) -> bool:
        if name.startswith(".") and not is_litter(name):
            dotted.add(name)
        return name.startswith(".") or is_litter(name)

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
        tree.notes.insert(0, f"Passed over hidden files and folders: {sample(dotted)}.")
    return tree


def _walk_folder(tree: Tree, is_hidden: Callable[[str], bool]) -> list[FileRange]:
    """Returns the archives."""
    found, repeats = [], []
    for entry in storage.of(tree.root).walk(tree.root, is_hidden):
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
        tree.notes.append(f"Links within the source list files twice: {sample(repeats)}.")
    return found


def _as_one_file(root: str) -> FileRange:
    try:
        size = storage.of(root).open(root).size
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UsageError(f"The source {root} does not exist, or is empty") from error
    return FileRange("", size, alias=posixpath.basename(root))


def _add_archives(tree: Tree, found: Sequence[FileRange], is_hidden: Callable[[str], bool]) -> None:
    loose = {(posixpath.basename(file.path), file.size) for file in tree.files} if found else set()
    listings = parallel.ordered_map(lambda each: list(_members(tree.root, each)), found, 4)
    unpacked, gzipped = [], 0
    for archive, listed in zip(found, listings, strict=True):
        members = [m for m in listed if m.name and not any(map(is_hidden, m.name.split("/")))]
        sizes = {(posixpath.basename(m.name), m.where and m.where.size) for m in members}
        if members and sizes <= loose:
            unpacked.append(archive.name)
            continue
        tree.broken += [(archive.name, str(m.problem)) for m in listed if not m.name]
        places = _places(archive.name, [m.name for m in members], is_alone=len(found) == 1)
        for member, place in zip(members, places, strict=True):
            name = posixpath.join(archive.name, member.name)
            where = member.where or FileRange(archive.path, 0)
            if archives.has_archive_extension(name):
                tree.broken.append((name, member.problem or "an archive nested too deeply"))
                continue
            tree.files.append(where._replace(alias=name))
            tree.places[name] = place
            gzipped += where.size if where.packing and where.packing[0] == "gzip" else 0
            if member.problem:
                tree.problems[name] = member.problem
    if unpacked:
        tree.notes.append(f"Passed over archives that lie unpacked here too: {sample(unpacked)}.")
    if loose and len(unpacked) < len(found):
        read = {archive.name for archive in found} - set(unpacked)
        tree.notes.append(f"Read what these archives hold: {sample(read)}.")
    tree.must_be_read_in_order = gzipped > _MOST_GZIPPED_TO_SHUFFLE


def _members(root: str, archive: FileRange) -> Iterator[archives.Member]:
    """Also opens a tar file within it, as ImageNet has one for each class."""
    for member in archives.members(root, archive):
        if not (member.where and member.name.lower().endswith(".tar")):
            yield member
            continue
        for inner in archives.members(root, member.where):
            name = posixpath.join(member.name[:-4], inner.name) if inner.name else member.name
            yield inner._replace(name=name)


def _places(archive: str, names: Sequence[str], is_alone: bool) -> list[str]:
    """As if the archive were unpacked where it lies, with no folder that only wraps it."""
    folder, stem = posixpath.dirname(archive), archives.stem(archive)
    while names and all("/" in name for name in names):
        top = names[0].partition("/")[0]
        if is_split_name(top) or not all(name.startswith(f"{top}/") for name in names):
            break
        inside = [name.partition("/")[2] for name in names]
        # One of several archives may hold just one class or speaker. Its folder stays.
        if not any("/" in name for name in inside) or not (
            is_alone or top == stem or is_split_name(inside[0].partition("/")[0])
        ):
            break
        names = inside
    has_split = any(map(is_split_name, [*folder.split("/"), *(n.split("/")[0] for n in names)]))
    if (split := split_in_name(stem)) and not has_split:
        folder = posixpath.join(folder, split)
    elif not (split or is_alone or _NUMBERED.search(stem) or any("/" in name for name in names)):
        folder = posixpath.join(folder, stem)  # An archive for each class.
    return [posixpath.join(folder, name) for name in names]
