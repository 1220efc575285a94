"""Sorts the examples of a builder that parses by path, in parallel and so that it can resume.

A *part* is some consecutive paths. It is sorted into runs of its own, and its result stays in the
workspace until the commit.
"""

import contextlib
import dataclasses
import errno
import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.engine import jobs
from shardwright.engine.from_tfds.path_contract import Parse, Path, SplitPaths, name_of
from shardwright.errors import BuildError, ResourceError, ShardwrightError, blame
from shardwright.formats.manifest import Skipped
from shardwright.runners import payload, results
from shardwright.storage import checksums
from shardwright.util import forking
from shardwright.util.terminal import sample_names, tell
from shardwright.writer import progress
from shardwright.writer.keyed.encoding import Encoding, KeyedEncoder
from shardwright.writer.keyed.runs import BLOCK_SIZE, KeyedRecords, Run, RunWriter, SplitSummary
from shardwright.writer.recipe import SKIP_HINT
from shardwright.writer.workspace import Workspace

# Returns all that the examples of some paths depend on, or None if that is not known.
Identify = Callable[[Sequence[Path]], object | None]

# Every shard reads from every part of its split, so their number is limited.
_MAX_PARTS = 1024
# These say that the storage or the network has failed, and not that an input is bad.
_OUTAGES = (errno.EIO, errno.ESTALE, errno.ENETUNREACH, errno.EHOSTUNREACH)
# PyTorch and TensorFlow have errors of their own for those, and for a GPU whose memory is full.
_NAMED_FAILURES = ("OutOfMemoryError", "ResourceExhaustedError", "UnavailableError")
_FAILURES = (MemoryError, ConnectionError, TimeoutError, ImportError, SystemExit)


@dataclasses.dataclass(frozen=True)
class Parser:
    """Calls the builder's function on one path at a time. It is sent to the workers."""

    parse: Parse
    skips: bool

    def examples(self, path: Path) -> Iterator[Any]:
        return (element for element in self.parse([path]) if element is not None)

    @contextlib.contextmanager
    def guarding(self, path: Path, skipped: list[Skipped]) -> Iterator[None]:
        """Names `path` in an error of the block, or adds it to `skipped`."""
        name = name_of(path)
        try:
            yield
        except (Exception, SystemExit) as error:
            named: ShardwrightError = blame(name, error)
            if isinstance(error, ShardwrightError):
                kind = ResourceError if isinstance(error, ResourceError) else BuildError
                named = kind(f"{name}: {error}")
            if isinstance(named, ResourceError) or _is_no_fault_of_the_input(error):
                raise named from error
            if not self.skips:
                raise BuildError(f"{named}\n{SKIP_HINT}") from error
            skipped.append(Skipped(name, str(named).removeprefix(f"{name}: ")))

    def sample(self, paths: Iterable[Path], limit: int, skipped: list[Skipped]) -> Iterator[Any]:
        """Yields the examples of the first paths, for a build of at most `limit`."""
        for path in paths:
            found: list[Any] = []
            with self.guarding(path, skipped):
                found = list(itertools.islice(self.examples(path), limit))
            yield from found


def _is_no_fault_of_the_input(error: BaseException) -> bool:
    """The builder, or a feature that reads a file, may have raised another error from it."""
    is_outage = isinstance(error, OSError) and error.errno in _OUTAGES
    if is_outage or isinstance(error, _FAILURES) or type(error).__name__ in _NAMED_FAILURES:
        return True
    cause = error.__cause__
    return cause is not None and cause is not error and _is_no_fault_of_the_input(cause)


class Part(NamedTuple):
    split: str
    paths: list[Path]


class SortedPart(NamedTuple):
    """What became of a part.

    Attributes:
      folder: holds its runs.
      files: the size and the checksum of each file there. They were not flushed to the disk.
    """

    summary: SplitSummary
    skipped: list[Skipped]
    folder: str
    files: dict[str, tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class _PartSorter:
    """`threads` is how many may encode the images of one part."""

    parser: Parser
    encodings: Mapping[str, Encoding]
    folder: str
    threads: int

    def __call__(self, part: Part) -> SortedPart:
        # A runner may make two attempts at once, so each has a folder of its own.
        folder = storage.join(self.folder, uuid.uuid4().hex)
        shared, summaries = RunWriter(folder), []
        skipped: list[Skipped] = []
        for path in part.paths:
            small: list[KeyedRecords] = []
            with self.parser.guarding(path, skipped):
                summary, small = self._sort_path(path, self.encodings[part.split], folder)
                summaries.append(summary)
            for records in small:
                shared.add(records)
        summary = SplitSummary.merge([*summaries, SplitSummary(shared.finish())])
        return SortedPart(summary, skipped, folder, _checksums(folder))

    def _sort_path(
        self, path: Path, encoding: Encoding, folder: str
    ) -> tuple[SplitSummary, list[KeyedRecords]]:
        """Returns the records too, if they are few. A path that fails must leave none of them."""
        own, held, size = RunWriter(folder), [], 0
        with contextlib.closing(KeyedEncoder(encoding, self.threads)) as encoder:
            ready = itertools.chain.from_iterable(map(encoder.add, self.parser.examples(path)))
            for records in itertools.chain(ready, encoder.flush()):
                size += records.records.nbytes
                if size < BLOCK_SIZE:
                    held.append(records)
                else:
                    own.add(records)
        runs: Sequence[Run] = own.finish()
        return dataclasses.replace(encoder.take_summary(), runs=runs), held


def _checksums(folder: str) -> dict[str, tuple[int, int]]:
    files = storage.get_filesystem(folder)
    return {name: files.size_and_crc32c(storage.join(folder, name)) for name in files.names(folder)}


def _sort_and_record(sorter: _PartSorter, task: tuple[Part, str]) -> None:
    part, result_path = task
    results.write(functools.partial(sorter, part), result_path)


class PathSorting:
    """Sorts the parts that no earlier run has finished."""

    def __init__(
        self,
        parser: Parser,
        identify: Identify,
        workspace: Workspace,
        launch: jobs.Launch,
    ) -> None:
        self._parser, self._identify = parser, identify
        self._workspace, self._launch = workspace, launch
        self._results, self._runs = (workspace.path("paths", name) for name in ("done", "runs"))

    def sort(
        self, splits: SplitPaths, encodings: Mapping[str, Encoding]
    ) -> tuple[dict[str, SplitSummary], list[Skipped]]:
        parts = self._parts(splits)
        done = self._finished(parts)
        left = {name: part for name, part in parts.items() if name not in done}
        if done and self._launch.show_progress:
            tell(f"Resuming: an earlier run parsed {_count(parts) - _count(left):,} of the paths.")
        if left:
            runner = self._launch.runner
            threads = max(1, runner.workers // len(left)) if runner.is_local else 1
            sorter = _PartSorter(self._parser, encodings, self._runs, threads)
            if runner.is_local:
                self._sort_here(sorter, left)
            else:
                jobs.map_to_files(sorter, left, self._results, self._launch)
            done.update(zip(left, jobs.read_results(self._results, left), strict=True))
        summaries = {
            split: SplitSummary.merge(
                done[name].summary for name, part in parts.items() if part.split == split
            )
            for split in splits
        }
        return summaries, [each for name in parts for each in done[name].skipped]

    def _parts(self, splits: SplitPaths) -> dict[str, Part]:
        """Names each part by its inputs, so that only an equal part finds its result."""
        parts: dict[str, Part] = {}
        for split, paths in splits.items():
            size = max(1, -(-len(paths) // _MAX_PARTS))
            for start in range(0, len(paths), size):
                part = Part(split, paths[start : start + size])
                inputs = self._identify(part.paths)
                name = checksums.digest([self._runs, split, inputs])
                parts[uuid.uuid4().hex if inputs is None or name in parts else name] = part
        return parts

    def _finished(self, parts: Mapping[str, Part]) -> dict[str, SortedPart]:
        """Returns the results that still hold, and removes the runs of all others."""
        finished = {}
        for name in parts.keys() & set(self._workspace.names("paths", "done")):
            try:
                found: SortedPart = results.read(storage.join(self._results, name))
            except ShardwrightError:  # The part failed, and is tried again.
                continue
            if not found.skipped and found.files == _checksums(found.folder):
                finished[name] = found
        in_use = {found.folder for found in finished.values()}
        for name in self._workspace.names("paths", "runs"):
            if storage.join(self._runs, name) not in in_use:
                storage.discard_tree(storage.join(self._runs, name))
        return finished

    def _sort_here(self, sorter: _PartSorter, parts: Mapping[str, Part]) -> None:
        size = min(self._launch.runner.workers, len(parts))
        serve = functools.partial(_sort_and_record, sorter)
        if forking.can_fork(runs_users_code=True):
            pool = forking.ForkPool(size, serve)
        else:
            pool = forking.InterpreterPool(size, payload.self_contained(serve, self._launch.code))
        counter = progress.counter("Parsing", self._launch.show_progress)
        with contextlib.closing(pool), counter:
            paths = {name: storage.join(self._results, name) for name in parts}
            names = {pool.submit((part, paths[name])): name for name, part in parts.items()}
            for future in futures.as_completed(names):
                name = names[future]
                try:
                    future.result()
                except forking.WorkerDiedError as error:
                    reading = sample_names(list(map(name_of, parts[name].paths)))
                    raise BuildError(f"{error}, while it was parsing {reading}") from error
                counter.update(results.read(paths[name]).summary.encoded.examples)


def _count(parts: Mapping[str, Part]) -> int:
    return sum(len(part.paths) for part in parts.values())
