"""Turns a shard's items into checked examples, on several threads and in bounded memory."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from shardwright import formats, storage
from shardwright.errors import (
    AmbiguousInputError,
    BadInputError,
    BuildError,
    ShardwrightError,
    UsageError,
    blame,
)
from shardwright.formats.base import Record
from shardwright.formats.manifest import Shard, Skipped
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.schema import classes
from shardwright.schema.encoding import make_encoder
from shardwright.schema.field import MEDIA, Example, StoredExample, walk
from shardwright.schema.traversal import BadElementError, check_size, make_sizer
from shardwright.sources.base import BatchLoader, Item, StillWorking, input_files
from shardwright.storage import checksums
from shardwright.storage.input_file import InputFile, describe
from shardwright.util import concurrency
from shardwright.util.terminal import one_line
from shardwright.writer import ledger, plan
from shardwright.writer.job import Receipt, Task
from shardwright.writer.monitor import Activity, StoppedError
from shardwright.writer.recipe import SKIP_HINT, Recipe
from shardwright.writer.workspace import Workspace

# A thread takes this much at a time: enough to make the hand-over cheap.
_CHUNK_BYTES = 1 << 20
_CHUNK_ITEMS = 64
_AHEAD_BYTES = 16 << 20
# An item larger than this may hold any number of examples, so they are not loaded ahead.
_STREAM_BYTES = 32 << 20


class _Converted(NamedTuple):
    how: str


class _Batch(NamedTuple):
    rows: Any  # A stored batch.


class _ItemDone(NamedTuple):
    item: Item
    file_checksums: list[int]


class _Input(NamedTuple):
    item: Item
    files: list[InputFile]
    position: int  # In the shard.


_Event = Example | _Batch | Skipped | _Converted | _ItemDone


@dataclasses.dataclass
class Outcome:
    """What happened to the inputs of some consecutive items."""

    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    converted: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    file_checksums: list[int] = dataclasses.field(default_factory=list)
    entries: ledger.Entries = dataclasses.field(default_factory=ledger.Entries)

    def extend(self, later: "Outcome") -> None:
        self.skipped += later.skipped
        self.converted.update(later.converted)
        self.file_checksums += later.file_checksums
        self.entries.extend(later.entries)


class ShardLoader:
    """Yields one task's examples in order.

    Attributes:
      outcome: what has happened to their inputs so far.
      collector: their statistics and fingerprints.
    """

    def __init__(self, recipe: Recipe, activity: Activity) -> None:
        self._recipe = recipe
        self._activity = activity
        self._encode = make_encoder(recipe.loaded_fields)
        self._size_of = make_sizer(recipe.loaded_fields)
        self._has_media = any(field.kind in MEDIA for field in walk(recipe.fields))
        table = recipe.loader if isinstance(recipe.loader, BatchLoader) else None
        self._has_batches = bool(table and table.has_batches)
        self._load = table.load_batches if table and self._has_batches else recipe.loader.load
        self._prefetch = table.prefetch if table else _prefetch_all
        self._files = storage.get_filesystem(recipe.root)
        self._as_input = recipe.input_maker()
        self.outcome = Outcome()
        self.collector = StatisticsCollector(recipe.fields, recipe.processing.incidental)

    def load(self, items: Iterable[Item]) -> Generator[Record, None, None]:
        """Yields stored examples, and stored batches of them if the source has those."""
        recipe = self._recipe
        if recipe.watch:
            recipe.watch.start()
        with contextlib.closing(self._load_as_listed(items)) as loaded:
            stored = _as_stored(loaded, recipe) if recipe.listed_fields else loaded
            yield from map(self.collector.add, stored)

    def load_serialized(self, items: Iterable[Item]) -> Generator[Any, None, None]:
        """Yields Arrow arrays of the records, in the shards' format."""
        from shardwright.formats import record_arrays  # Late: it needs pyarrow.

        settings = self._recipe.settings
        shard_format = formats.create(settings.format, settings.compression, self._recipe.fields)
        with contextlib.closing(self.load(items)) as loaded:
            yield from record_arrays.grouped(shard_format.serialize(loaded))

    def finish(self, task: Task[object], shards: Sequence[Shard], workspace: Workspace) -> Receipt:
        """Stages the task's part of the ledger, and returns its receipt."""
        outcome, watch = self.outcome, self._recipe.watch
        keeps_state = bool(watch and watch.keeps_state())
        statistics = self.collector.statistics().to_dict()
        part = outcome.entries.to_part(statistics)
        ledger.stage(workspace, task.name, part, bytes(self.collector.fingerprints))
        return Receipt(
            digest=task.digest,
            shards=shards,
            content_digest=checksums.digest(outcome.file_checksums),
            skipped=outcome.skipped,
            converted=dict(outcome.converted),
            statistics=statistics,
            keeps_state=keeps_state,
        )

    def _load_as_listed(self, items: Iterable[Item]) -> Generator[Any, None, None]:
        examples, reasons, causes = 0, list[str](), list[str]()  # Of the current item.

        def in_flight() -> int:
            # One chunk more than there are threads keeps them busy while this thread writes.
            threads = self._activity.threads()
            return threads + (threads > 1)

        requests = self._files.parallel_requests
        inputs = concurrency.prefetched(self._fetch, enumerate(items), requests, _held_bytes)
        chunks = concurrency.ordered_map(
            self._load_chunk, _chunks(inputs), self._activity.max_threads, in_flight
        )
        with contextlib.closing(inputs), contextlib.closing(chunks):
            for events in chunks:
                for event in events:
                    if isinstance(event, dict):
                        examples += 1
                        yield event
                        del event  # It may be large, and the next one is about to load.
                    elif isinstance(event, _Batch):
                        examples += len(event.rows)
                        yield event.rows
                    elif isinstance(event, _ItemDone):
                        self._record(event, examples, tuple(reasons), tuple(causes))
                        examples, reasons, causes = 0, [], []
                    elif isinstance(event, Skipped):
                        self.outcome.skipped.append(event)
                        reasons.append(event.reason)
                    else:
                        self.outcome.converted[event.how] += 1
                        causes.append(event.how)
                    if self._activity.abandoned:
                        raise StoppedError

    def _record(
        self, done: _ItemDone, examples: int, reasons: Sequence[str], causes: Sequence[str]
    ) -> None:
        item, count = done.item, done.item.count
        self._activity.status.done += count
        self.outcome.file_checksums += done.file_checksums
        known = self._as_input(item)
        name, digest = ledger.name_of(known), ledger.digest_of(known, done.file_checksums)
        source = item.key if reasons else ""
        entry = ledger.Entry(*name, digest, count, examples, reasons, causes, source)
        self.outcome.entries.extend([entry])

    def _fetch(self, placed: tuple[int, Item]) -> _Input:
        position, item = placed
        files = input_files(self._recipe.root, item)
        if self._files.remote and not _is_streamed(item):
            self._prefetch(item, files)
        return _Input(item, files, position)

    def _load_chunk(self, chunk: Sequence[_Input]) -> Iterable[_Event]:
        changes: list[str] = []
        processing = self._recipe.processing
        prepare = media_preparer(self._recipe, changes.append)

        def stored(given: Any) -> Iterable[_Event]:
            if isinstance(given, BadInputError):
                raise given
            example = given if isinstance(given, StoredExample) else self._encode(given)
            if not prepare:
                check_size(self._size_of(example))
                return (example,)
            changes.clear()
            try:
                prepare(example)
            except AmbiguousInputError as error:
                name = example.get(processing.filename_feature or "")
                if not isinstance(name, str):
                    raise
                raise AmbiguousInputError(f"{name}: {error}") from error
            except BadInputError as error:
                name = example.get(processing.filename_feature or "")
                name = name[error.index] if name and isinstance(error, BadElementError) else name
                raise BadInputError(f"{name}: {error}" if name else str(error)) from error
            check_size(self._size_of(example))
            if processing.finalize:
                processing.finalize(example)
            return (*map(_Converted, changes), example)

        events = itertools.chain.from_iterable(self._load_item(*each, stored) for each in chunk)
        # The rows of a block take many times their stored size as Python objects.
        first = chunk[0].item
        if self._has_batches and _is_streamed(first):
            return self._loaded_in_background(events)
        is_lazy = (first.span and not self._has_batches) or _is_streamed(first)
        return events if is_lazy else _loaded_ahead(events)

    def _loaded_in_background(self, events: Iterator[_Event]) -> Iterator[_Event]:
        """If a core is free, another thread parses the next batches while one is written."""

        def ahead() -> int:
            return 3 if self._activity.threads() > 1 else 1

        def advance(_: int) -> Any:
            return next(events, None)

        coming = concurrency.ordered_map(advance, itertools.count(), 1, ahead)
        with contextlib.closing(coming):
            yield from itertools.takewhile(lambda event: event is not None, coming)

    def _load_item(
        self,
        item: Item,
        files: Sequence[InputFile],
        position: int,
        stored: Callable[[Any], Iterable[_Event]],
    ) -> Iterator[_Event]:
        yielded, activity = 0, self._activity
        activity.start(position, functools.partial(self._describe, item))
        try:
            try:
                for given in self._load(item, files):
                    activity.steps += 1
                    if type(given) is StillWorking:
                        if activity.abandoned:
                            raise StoppedError
                        continue
                    if self._has_batches and not isinstance(given, dict | BadInputError):
                        yielded += len(given)
                        yield _Batch(given)
                        continue
                    yielded += 1
                    try:
                        if type(given) is StoredExample and not self._has_media:
                            yield given
                        else:
                            yield from stored(given)
                    except BadInputError as error:
                        if self._recipe.settings.on_error != "skip":
                            _check_unchanged(files)
                        # A block with a span says for itself where in it an example is.
                        is_placed = yielded == 1 or (item.span and error is given)
                        number = yielded + (item.span[0] if item.span else 0)
                        yield self._skip(
                            item, f"{'' if is_placed else f'example {number}: '}{error}"
                        )
                    del given
                if item.span and yielded != item.count:
                    raise BuildError(
                        f"{self._describe(item)} gave {yielded:,} examples where {item.count:,} "
                        "were planned: it changed during the build, or its source miscounted"
                    )
            except BadInputError as error:
                _check_unchanged(files)
                lost = f" (all after its first {yielded} examples is left out)" if yielded else ""
                yield self._skip(item, f"{error}{lost}")
            done = _ItemDone(item, [file.fingerprint() for file in files])
        except (BuildError, StoppedError, GeneratorExit, KeyboardInterrupt):
            raise
        except ShardwrightError as error:
            kind = UsageError if isinstance(error, UsageError) else BuildError
            raise kind(f"{self._describe(item)}: {error}") from error
        except BaseException as error:  # Such as SystemExit, or a panic in Rust code.
            _check_unchanged(files)
            raise blame(self._describe(item), error) from error
        activity.finish(position)
        yield done

    def _skip(self, item: Item, reason: str) -> Skipped:
        if self._recipe.settings.on_error != "skip":
            raise BuildError(f"{self._describe(item)}: {reason}\n{SKIP_HINT}")
        return Skipped(item.key, reason)

    def _describe(self, item: Item) -> str:
        return one_line(self._path_of(item))

    def _path_of(self, item: Item) -> str:
        if not item.files:
            return item.key
        root, name = self._recipe.root, item.files[0].name
        if item.key.startswith(name):
            return describe(root, name) + item.key[len(name) :]
        if name.startswith(f"{item.key}/"):
            return describe(root, item.key)
        return f"{item.key} ({describe(root, item.files[0].path or name)})"


def _as_stored(loaded: Iterable[Any], recipe: Recipe) -> Iterator[Any]:
    """Turns examples of the fields that the source lists into those of an updated dataset."""
    renumber = classes.make_renumberer(recipe.loaded_fields, recipe.fields)
    for each in loaded:
        examples: Iterable[Example] = [each]
        if not isinstance(each, dict):
            from shardwright.schema import arrow, batches  # Late: only a batch needs pyarrow.

            batch = batches.renumbered(each, recipe.loaded_fields, recipe.fields)
            if batch is not None:
                yield batch
                continue
            examples = arrow.to_examples(each, recipe.loaded_fields)
        yield from map(renumber, examples) if renumber else examples


def _check_unchanged(files: Iterable[InputFile]) -> None:
    """A file that changes while it is open can cause any error, and is then the real cause."""
    for file in {file.path: file for file in files}.values():
        file.check_unchanged()


def _prefetch_all(item: Item, files: Sequence[InputFile]) -> None:
    InputFile.prefetch_together(files)


def _held_bytes(placed: tuple[int, Item]) -> int:
    return 0 if _is_streamed(placed[1]) else plan.weight(placed[1])


def _loaded_ahead(events: Iterator[_Event]) -> Iterable[_Event]:
    """A small item may still yield any number of examples. The rest then wait their turn."""
    ahead: collections.deque[_Event] = collections.deque()
    held = 0
    for event in events:
        ahead.append(event)
        held += _rough_size(event) if isinstance(event, dict) else 0
        held += event.rows.get_total_buffer_size() if isinstance(event, _Batch) else 0
        if held > _AHEAD_BYTES:
            return itertools.chain((ahead.popleft() for _ in range(len(ahead))), events)
    return ahead


def _rough_size(value: Any) -> int:
    if type(value) is list and value and type(value[0]) in (int, float):
        return 64 + 48 * len(value)
    if isinstance(value, dict | list):
        return 64 + sum(map(_rough_size, value.values() if isinstance(value, dict) else value))
    return 48 + (len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 0))


def _is_streamed(item: Item) -> bool:
    return max(plan.weight(item), sum(file.size for file in item.files)) > _STREAM_BYTES


def _chunks(inputs: Iterable[_Input]) -> Iterator[list[_Input]]:
    chunk: list[_Input] = []
    size = 0
    for each in inputs:
        item = each.item
        weight = _CHUNK_BYTES + 1 if _is_streamed(item) else plan.weight(item)
        if chunk and (size + weight > _CHUNK_BYTES or len(chunk) == _CHUNK_ITEMS):
            yield chunk
            chunk, size = [], 0
        chunk.append(each)
        size += weight
    if chunk:
        yield chunk


def media_preparer(
    recipe: Recipe, on_change: Callable[[str], None]
) -> Callable[[Example], None] | None:
    """Works in place, and tells `on_change` of each conversion. None if there is nothing to do."""
    fields, processing = recipe.loaded_fields, recipe.processing
    if processing.media == "copy" or not any(field.kind in MEDIA for field in walk(fields)):
        return None
    from shardwright.schema.preparation import MediaPreparer  # Late: only media needs it.

    options = recipe.settings.media_options()
    if processing.media == "keep_orientation":
        options = dataclasses.replace(options, keep_orientation=True)
    return MediaPreparer(fields, options, on_change, processing.not_coordinates)
