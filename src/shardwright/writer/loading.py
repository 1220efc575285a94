"""Turns a shard's items into checked examples, on several threads and in bounded memory.

A thread takes a *chunk* of consecutive items, and reads their small files in one call. It gathers
what the source gives for them in *parts* of bounded size, which `checking` then takes.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

from shardwright import formats, storage
from shardwright.errors import (
    BadInputError,
    BuildError,
)
from shardwright.formats.base import Record
from shardwright.formats.manifest import Shard
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.schema import classes
from shardwright.schema.encoding import make_encoder
from shardwright.schema.field import Example, StoredExample
from shardwright.schema.traversal import make_sizer
from shardwright.sources.base import BatchLoader, Item, StillWorking, input_files
from shardwright.storage import checksums
from shardwright.storage.input_file import InputFile, describe
from shardwright.util import concurrency
from shardwright.util.terminal import one_line
from shardwright.writer import ledger, plan
from shardwright.writer.checking import (
    Checked,
    Given,
    Input,
    Outcome,
    Part,
    PartChecker,
    check_unchanged,
    failure,
    numbered,
    prepares_media,
)
from shardwright.writer.job import Receipt, Task
from shardwright.writer.monitor import Activity, StoppedError
from shardwright.writer.recipe import Recipe
from shardwright.writer.workspace import Workspace

# A thread takes this much at a time: enough to make the hand-over cheap.
_CHUNK_BYTES = 1 << 20
# A chunk is at most this share of the items before it, so that the threads end at about one time.
_MIN_CHUNK_ITEMS, _MAX_CHUNK_ITEMS, _CHUNK_SHARE = 64, 1024, 16
_PART_BYTES, _AHEAD_BYTES = 2 << 20, 16 << 20
# An item larger than this may hold any number of examples, so they are not loaded ahead.
_STREAM_BYTES = 32 << 20
_VALUE_BYTES = 64  # A Python object takes about this much besides its content.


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
        self._has_batches = bool(table and table.has_batches) and not prepares_media(recipe)
        self._load = table.load_batches if table and self._has_batches else recipe.loader.load
        self._table = table
        self._files = storage.get_filesystem(recipe.root)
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

    def _input(self, position: int, item: Item) -> Input:
        files, size = input_files(self._recipe.root, item), plan.weight(item)
        if item.size is not None:
            read = sum(file.size for file in files)
            size = read if read > _STREAM_BYTES or (read > size and not item.span) else size
        is_plain_file = files and item.key == files[0].name == item.files[0].path
        name = files[0].path if is_plain_file else self._path_of(item)
        return Input(item, files, position, name, size)

    def _download(self, source: Input) -> Input:
        if _is_streamed(source):
            return source
        if self._table:
            self._table.prefetch(source.item, source.files)
        else:
            InputFile.prefetch_together(source.files)
        return source

    def _load_chunk(self, chunk: Sequence[Input]) -> Iterable[Checked]:
        first, checker = chunk[0], PartChecker(self._recipe, self._activity, self._has_batches)
        parts = (checker.check(part) for part in self._gather(chunk))
        if _is_streamed(first):
            return self._loaded_in_background(parts) if self._has_batches else parts
        if first.item.span and not self._has_batches:
            return parts  # The rows of a block take many times their stored size as Python objects.
        self._read_small_files(chunk)
        return _loaded_ahead(parts)

    def _read_small_files(self, chunk: Sequence[Input]) -> None:
        """The ledger needs the checksum of each file, so it is read whether it is used or not."""
        files = InputFile.small_and_local(
            file for source in chunk if not source.item.span for file in source.files
        )
        if files:
            with self._activity.in_batch(chunk[0].position, [f.path for f in files]) as place:
                InputFile.read_together(files, place)

    def _loaded_in_background(self, parts: Iterator[Checked]) -> Iterator[Checked]:
        """If a core is free, another thread parses the next batches while one is written."""

        def ahead() -> int:
            return 3 if self._activity.threads() > 1 else 1

        def advance(_: int) -> Any:
            return next(parts, None)

        coming = concurrency.ordered_map(advance, itertools.count(), 1, ahead)
        with contextlib.closing(coming):
            yield from itertools.takewhile(lambda part: part is not None, coming)

    def _gather(self, chunk: Sequence[Input]) -> Iterator[Part]:
        activity, part = self._activity, Part()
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
                    part = Part()
                    activity.start(source.position, source.name)  # This may be another thread.
            activity.finish(source.position)
            part.ended.append(source)
        yield part

    def _load_item(self, source: Input) -> Iterator[Given]:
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
                        yield Given(value, source, number)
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
                check_unchanged(files)
                lost = f" (all after its first {number} examples is left out)" if number else ""
                yield Given(BadInputError(f"{error}{lost}"), source, number)
            source.file_checksums = [file.fingerprint() for file in files]
        except (BuildError, StoppedError, GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # Such as SystemExit, or a panic in Rust code.
            raise failure(source, error) from error

    def _as_given(self, value: Any, source: Input, number: int) -> Given:
        """Encodes an example at once, since its generator may go on to change it."""
        try:
            if isinstance(value, BadInputError):
                raise value
            example = value if isinstance(value, StoredExample) else self._encode(value)
        except BadInputError as error:
            # A block with a span says for itself where in it an example is.
            is_placed = bool(source.item.span) and error is value
            return Given(numbered(error, source, 1 if is_placed else number), source, number)
        return Given(example, source, number, self._size_of(example))

    def _memory_of(self, given: Given) -> int:
        value = given.value
        if isinstance(value, dict):
            return given.size + _VALUE_BYTES * len(value) if self._is_flat else _rough_size(value)
        return _VALUE_BYTES if isinstance(value, BadInputError) else value.get_total_buffer_size()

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


def _is_streamed(source: Input) -> bool:
    return source.size > _STREAM_BYTES


def _held_bytes(source: Input) -> int:
    return 0 if _is_streamed(source) else source.size


def _loaded_ahead(parts: Iterator[Checked]) -> Iterable[Checked]:
    """A small item may still yield any number of examples. The rest then wait their turn."""
    ahead: list[Checked] = []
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


def _chunks(inputs: Iterable[Input]) -> Iterator[list[Input]]:
    chunk: list[Input] = []
    size, length = 0, _MIN_CHUNK_ITEMS
    for source in inputs:
        weight = _CHUNK_BYTES + 1 if _is_streamed(source) else source.size
        if chunk and (size + weight > _CHUNK_BYTES or len(chunk) == length):
            yield chunk
            chunk, size = [], 0
            length = min(max(_MIN_CHUNK_ITEMS, source.position // _CHUNK_SHARE), _MAX_CHUNK_ITEMS)
        chunk.append(source)
        size += weight
    if chunk:
        yield chunk
