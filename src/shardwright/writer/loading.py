"""Turns a shard's items into checked examples, on several threads and in bounded memory.

A thread takes a *chunk* of consecutive items, and reads their small files in one call. It gathers
what the source gives for them in *parts* of bounded size, and checks and records a part at a time.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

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

if TYPE_CHECKING:
    import pyarrow as pa

    from shardwright.schema.preparation import MediaPreparer

# A thread takes this much at a time: enough to make the hand-over cheap.
_CHUNK_BYTES = 1 << 20
# A chunk is at most this share of the items before it, so that the threads end at about one time.
_MIN_CHUNK_ITEMS, _MAX_CHUNK_ITEMS, _CHUNK_SHARE = 64, 1024, 16
_PART_BYTES, _AHEAD_BYTES = 2 << 20, 16 << 20
# An item larger than this may hold any number of examples, so they are not loaded ahead.
_STREAM_BYTES = 32 << 20
# Fewer or larger examples than these are written faster as they are than as a stored batch.
_MIN_BATCH_ROWS, _MAX_ROW_BYTES = 32, 16 << 10
_MIN_JOINED_BATCHES = 4
_VALUE_BYTES = 64  # A Python object takes about this much besides its content.


@dataclasses.dataclass(slots=True)
class _Input:
    """An item, and what has come of it so far."""

    item: Item
    files: list[InputFile]
    position: int  # In the shard.
    name: str  # For messages.
    size: int
    examples: int = 0
    reasons: list[str] = dataclasses.field(default_factory=list)  # Why examples were skipped.
    causes: list[str] = dataclasses.field(default_factory=list)  # Why media was converted.
    file_checksums: Sequence[int] = ()

    @property
    def is_streamed(self) -> bool:
        return self.size > _STREAM_BYTES


class _Given(NamedTuple):
    """An example whose media is not checked yet, a stored batch, or the reason for a gap."""

    value: "Example | pa.RecordBatch | BadInputError"
    source: _Input
    number: int  # It counts the item's examples from 1.
    size: int = 0  # The least that an example takes in a shard.


@dataclasses.dataclass
class _Part:
    """What a source gave for consecutive items, and those of the items that ended meanwhile."""

    given: list[_Given] = dataclasses.field(default_factory=list)
    ended: list[_Input] = dataclasses.field(default_factory=list)
    memory: int = 0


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


class _Checked(NamedTuple):
    """A part that is ready to be written."""

    records: collections.deque[Record]
    outcome: Outcome
    done: int  # In the units of `Task.size`.
    memory: int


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
        self._is_flat = not any(field.children or field.kind == "tensor" for field in recipe.fields)
        table = recipe.loader if isinstance(recipe.loader, BatchLoader) else None
        # A source's own batches are stored as they are, so their media would go unchecked.
        self._has_batches = bool(table and table.has_batches) and not _prepares_media(recipe)
        self._load = table.load_batches if table and self._has_batches else recipe.loader.load
        self._table = table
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

    def _load_as_listed(self, items: Iterable[Item]) -> Generator[Record, None, None]:
        def in_flight() -> int:
            # One chunk more than there are threads keeps them busy while this thread writes.
            threads = self._activity.threads()
            return threads + (threads > 1)

        inputs = (self._input(position, item) for position, item in enumerate(items))
        if self._files.remote:
            requests = self._files.parallel_requests
            inputs = concurrency.prefetched(self._download, inputs, requests, _held_bytes)
        chunks = concurrency.ordered_map(
            self._load_chunk, _chunks(inputs), self._activity.max_threads, in_flight
        )
        with contextlib.closing(inputs), contextlib.closing(chunks):
            for part in itertools.chain.from_iterable(chunks):
                self.outcome.extend(part.outcome)
                while part.records:  # Each may be large, and is freed before the next part loads.
                    yield part.records.popleft()
                self._activity.status.done += part.done
                if self._activity.abandoned:
                    raise StoppedError

    def _input(self, position: int, item: Item) -> _Input:
        files, size = input_files(self._recipe.root, item), plan.weight(item)
        if item.size is not None:
            read = sum(file.size for file in files)
            size = read if read > _STREAM_BYTES or (read > size and not item.span) else size
        is_plain_file = files and item.key == files[0].name == item.files[0].path
        name = files[0].path if is_plain_file else self._path_of(item)
        return _Input(item, files, position, name, size)

    def _download(self, source: _Input) -> _Input:
        if source.is_streamed:
            return source
        if self._table:
            self._table.prefetch(source.item, source.files)
        else:
            InputFile.prefetch_together(source.files)
        return source

    def _load_chunk(self, chunk: Sequence[_Input]) -> Iterable[_Checked]:
        first, changes = chunk[0], list[str]()
        preparer = _media_preparer(self._recipe, changes.append)
        parts = (self._check(part, preparer, changes) for part in self._gather(chunk))
        if first.is_streamed:
            return self._loaded_in_background(parts) if self._has_batches else parts
        if first.item.span and not self._has_batches:
            return parts  # The rows of a block take many times their stored size as Python objects.
        self._read_small_files(chunk)
        return _loaded_ahead(parts)

    def _read_small_files(self, chunk: Sequence[_Input]) -> None:
        """The ledger needs the checksum of each file, so it is read whether it is used or not."""
        files = InputFile.small_and_local(
            file for source in chunk if not source.item.span for file in source.files
        )
        if files:
            with self._activity.in_batch(chunk[0].position, [f.path for f in files]) as place:
                InputFile.read_together(files, place)

    def _loaded_in_background(self, parts: Iterator[_Checked]) -> Iterator[_Checked]:
        """If a core is free, another thread parses the next batches while one is written."""

        def ahead() -> int:
            return 3 if self._activity.threads() > 1 else 1

        def advance(_: int) -> Any:
            return next(parts, None)

        coming = concurrency.ordered_map(advance, itertools.count(), 1, ahead)
        with contextlib.closing(coming):
            yield from itertools.takewhile(lambda part: part is not None, coming)

    def _gather(self, chunk: Sequence[_Input]) -> Iterator[_Part]:
        activity, part = self._activity, _Part()
        stops_at_error = self._recipe.settings.on_error != "skip"
        for source in chunk:
            activity.start(source.position, source.name)
            for given in self._load_item(source):
                part.given.append(given)
                part.memory += self._memory_of(given)
                is_last = stops_at_error and isinstance(given.value, BadInputError)
                del given  # It may be large, and the next one is about to load.
                if is_last or part.memory >= _PART_BYTES:
                    yield part
                    part = _Part()
                    activity.start(source.position, source.name)  # This may be another thread.
            activity.finish(source.position)
            part.ended.append(source)
        yield part

    def _load_item(self, source: _Input) -> Iterator[_Given]:
        item, files, activity = source.item, source.files, self._activity
        number = 0
        try:
            try:
                for value in self._load(item, files):
                    activity.steps += 1
                    if activity.abandoned:
                        raise StoppedError
                    if type(value) is StillWorking:
                        continue
                    if self._has_batches and not isinstance(value, dict | BadInputError):
                        number += len(value)
                        yield _Given(value, source, number)
                    else:
                        number += 1
                        value = self._as_given(value, source, number)
                        yield value
                    del value
                if item.span and number != item.count:
                    raise BuildError(
                        f"{one_line(source.name)} gave {number:,} examples where {item.count:,} "
                        "were planned: it changed during the build, or its source miscounted"
                    )
            except BadInputError as error:
                _check_unchanged(files)
                lost = f" (all after its first {number} examples is left out)" if number else ""
                yield _Given(BadInputError(f"{error}{lost}"), source, number)
            source.file_checksums = [file.fingerprint() for file in files]
        except (BuildError, StoppedError, GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # Such as SystemExit, or a panic in Rust code.
            raise _failure(source, error) from error

    def _as_given(self, value: Any, source: _Input, number: int) -> _Given:
        """Encodes an example at once, since its generator may go on to change it."""
        try:
            if isinstance(value, BadInputError):
                raise value
            example = value if isinstance(value, StoredExample) else self._encode(value)
        except BadInputError as error:
            # A block with a span says for itself where in it an example is.
            is_placed = bool(source.item.span) and error is value
            return _Given(_numbered(error, source, 1 if is_placed else number), source, number)
        return _Given(example, source, number, self._size_of(example))

    def _memory_of(self, given: _Given) -> int:
        value = given.value
        if isinstance(value, dict):
            return given.size + _VALUE_BYTES * len(value) if self._is_flat else _rough_size(value)
        return _VALUE_BYTES if isinstance(value, BadInputError) else value.get_total_buffer_size()

    def _check(self, part: _Part, preparer: "MediaPreparer | None", changes: list[str]) -> _Checked:
        """Checks and converts the media of a part, and records what came of its inputs."""
        records: list[Record] = []
        outcome, size = Outcome(), 0
        vouched = self._vouch(part, preparer)
        for given in part.given:
            value, source = given.value, given.source
            if isinstance(value, dict):
                changes.clear()
                value = self._complete(given, None if next(vouched) else preparer)
            if isinstance(value, BadInputError):
                outcome.skipped.append(self._skip(source, str(value)))
                continue
            records.append(value)
            size += given.size
            source.examples += 1 if isinstance(value, dict) else len(value)
            if changes and isinstance(value, dict):
                outcome.converted.update(changes)
                source.causes += changes
        part.given.clear()
        outcome.entries.extend(map(self._entry, part.ended))
        outcome.file_checksums = [crc for source in part.ended for crc in source.file_checksums]
        done = sum(source.item.count for source in part.ended)
        return _Checked(collections.deque(self._batched(records, size)), outcome, done, part.memory)

    def _vouch(self, part: _Part, preparer: "MediaPreparer | None") -> Iterator[bool]:
        """Says of each example whether one check of all has found its media fit to store."""
        if not preparer:
            return itertools.repeat(True)
        examples = [given.value for given in part.given if isinstance(given.value, dict)]
        if not examples:
            return iter(())
        sources = {given.source.position: given.source.name for given in part.given}
        with self._activity.in_batch(min(sources), list(sources.values())):
            return iter(preparer.vouch(examples))

    def _complete(self, given: _Given, preparer: "MediaPreparer | None") -> Example | BadInputError:
        """Returns an example in its stored form, or why it has none."""
        example: Any = given.value
        source, size, finalize = given.source, given.size, self._recipe.processing.finalize
        try:
            if preparer:
                self._activity.start(source.position, source.name)
                self._prepare(example, preparer)
                self._activity.finish(source.position)
                size = self._size_of(example)
            check_size(size)
            if finalize:
                finalize(example)
        except BadInputError as error:
            self._activity.finish(source.position)
            return _numbered(error, source, given.number)
        except (BuildError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise _failure(source, error) from error
        return example

    def _prepare(self, example: Example, preparer: "MediaPreparer") -> None:
        try:
            preparer(example)
        except AmbiguousInputError as error:
            name = example.get(self._recipe.processing.filename_feature or "")
            if not isinstance(name, str):
                raise
            raise AmbiguousInputError(f"{name}: {error}") from error
        except BadInputError as error:
            name = example.get(self._recipe.processing.filename_feature or "")
            name = name[error.index] if name and isinstance(error, BadElementError) else name
            raise BadInputError(f"{name}: {error}" if name else str(error)) from error

    def _batched(self, records: list[Record], size: int) -> list[Record]:
        """Joins many small examples in a batch. A source of batches has a reason for its rows."""
        if self._has_batches:
            return _joined_batches(records)
        is_worthwhile = len(records) >= _MIN_BATCH_ROWS and size < len(records) * _MAX_ROW_BYTES
        if not is_worthwhile:
            return records
        # Late: only a batch needs pyarrow.
        from shardwright.formats import row_writers
        from shardwright.schema import batch_rows

        fields = self._recipe.loaded_fields
        if not row_writers.can_write(fields):
            return records
        return [batch_rows.from_examples(cast(list[Example], records), fields)]

    def _entry(self, source: _Input) -> ledger.Entry:
        item, known = source.item, self._as_input(source.item)
        return ledger.Entry(
            *ledger.name_of(known),
            ledger.digest_of(known, source.file_checksums),
            item.count,
            source.examples,
            source.reasons,
            source.causes,
            item.key if source.reasons else "",
        )

    def _skip(self, source: _Input, reason: str) -> Skipped:
        if self._recipe.settings.on_error != "skip":
            _check_unchanged(source.files)
            raise BuildError(f"{one_line(source.name)}: {reason}\n{SKIP_HINT}")
        source.reasons.append(reason)
        return Skipped(source.item.key, reason)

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
            from shardwright.schema import batch_rows, batches  # Late: only a batch needs pyarrow.

            batch = batches.renumbered(each, recipe.loaded_fields, recipe.fields)
            if batch is not None:
                yield batch
                continue
            examples = batch_rows.to_examples(each, recipe.loaded_fields)
        yield from map(renumber, examples) if renumber else examples


def _joined_batches(records: list[Any]) -> list[Record]:
    """Joins the batches of tiny files, since each costs a step of Python for each column."""
    if len(records) < _MIN_JOINED_BATCHES or any(isinstance(each, dict) for each in records):
        return records
    import pyarrow as pa  # Late: only a batch needs it.

    runs = itertools.groupby(records, lambda batch: batch.schema)
    return [pa.concat_batches(list(run)) for _, run in runs]


def _check_unchanged(files: Iterable[InputFile]) -> None:
    """A file that changes while it is open can cause any error, and is then the real cause."""
    for file in {file.path: file for file in files}.values():
        file.check_unchanged()


def _numbered(error: BadInputError, source: _Input, number: int) -> BadInputError:
    """Says which of an item's examples is bad. Unlike `error`, the result holds on to none."""
    first = source.item.span[0] if source.item.span else 0
    return BadInputError(str(error) if number == 1 else f"example {first + number}: {error}")


def _failure(source: _Input, error: BaseException) -> Exception:
    if isinstance(error, ShardwrightError):
        kind = UsageError if isinstance(error, UsageError) else BuildError
        return kind(f"{one_line(source.name)}: {error}")
    _check_unchanged(source.files)
    return blame(one_line(source.name), error)


def _held_bytes(source: _Input) -> int:
    return 0 if source.is_streamed else source.size


def _loaded_ahead(parts: Iterator[_Checked]) -> Iterable[_Checked]:
    """A small item may still yield any number of examples. The rest then wait their turn."""
    ahead: list[_Checked] = []
    held = 0
    for part in parts:
        ahead.append(part)
        held += part.memory
        if held > _AHEAD_BYTES:
            return itertools.chain(ahead, parts)
    return ahead


def _rough_size(value: Any) -> int:
    if type(value) is list and value and type(value[0]) in (int, float):
        return 64 + 48 * len(value)
    if isinstance(value, dict | list):
        return 64 + sum(map(_rough_size, value.values() if isinstance(value, dict) else value))
    return 48 + (len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 0))


def _chunks(inputs: Iterable[_Input]) -> Iterator[list[_Input]]:
    chunk: list[_Input] = []
    size, length = 0, _MIN_CHUNK_ITEMS
    for source in inputs:
        weight = _CHUNK_BYTES + 1 if source.size > _STREAM_BYTES else source.size
        if chunk and (size + weight > _CHUNK_BYTES or len(chunk) == length):
            yield chunk
            chunk, size = [], 0
            length = min(max(_MIN_CHUNK_ITEMS, source.position // _CHUNK_SHARE), _MAX_CHUNK_ITEMS)
        chunk.append(source)
        size += weight
    if chunk:
        yield chunk


def _prepares_media(recipe: Recipe) -> bool:
    has_media = any(field.kind in MEDIA for field in walk(recipe.loaded_fields))
    return has_media and recipe.processing.media != "copy"


def _media_preparer(recipe: Recipe, on_change: Callable[[str], None]) -> "MediaPreparer | None":
    """Works in place, and tells `on_change` of each conversion. None if there is nothing to do."""
    fields, processing = recipe.loaded_fields, recipe.processing
    if not _prepares_media(recipe):
        return None
    from shardwright.schema.preparation import MediaPreparer  # Late: only media needs it.

    options = recipe.settings.media_options()
    if processing.media == "keep_orientation":
        options = dataclasses.replace(options, keep_orientation=True)
    return MediaPreparer(fields, options, on_change, processing.not_coordinates)
