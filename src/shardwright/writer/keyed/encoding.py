"""Gives a split's elements their records and sort keys, on every core and in bounded memory."""

import collections
import dataclasses
import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.errors import BadInputError, BuildError, blame
from shardwright.formats import record_arrays
from shardwright.formats.tfds.capture import Capturer, has_only_plain_values
from shardwright.formats.tfds.encoder import FeatureEncoder, Serialized
from shardwright.formats.tfds.exact import ExactCapturer, with_doubles
from shardwright.formats.tfds.serialized import serialized_fields
from shardwright.schema.field import Field
from shardwright.util import concurrency, forking
from shardwright.writer.keyed import elements, key_names
from shardwright.writer.keyed.elements import NO_KEY
from shardwright.writer.keyed.key_ranges import KEY_BITS
from shardwright.writer.keyed.runs import KeyedRecords, SplitSummary, Tally
from shardwright.writer.keyed.serializing import FieldEncoder, Serializer

_MIN_EXAMPLES, _BATCH_EXAMPLES, _BATCH_BYTES = 32, 4096, 4 << 20
_MAX_PENDING_BYTES = 64 << 20  # Of the arrays and files that wait for a thread.
# A larger example costs more to send to another process than to serialize here.
_MAX_FORKED_EXAMPLE_BYTES = 16 << 10
_MAX_SUMMARIES = 128

# "hash" is TFDS's shuffle. "key" is its `disable_shuffling`, which takes whole numbers for keys.
# "key or position" is the same for a generator, whose other keys stand for their position.
Order = Literal["hash", "key", "key or position"]


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How the examples of a split become records. It is sent to the workers."""

    features: Any  # TFDS's, which encode the examples. They are None if the `fields` do.
    split: str
    order: Order = "hash"
    takes_bare_examples: bool = False  # Whether an element may be an example, or an Arrow batch.
    is_stateless: bool = False  # Whether the user has declared their own features to be.
    is_exact: bool = False  # Whether a value that TFDS would change is an error.
    fields: Sequence[Field] = ()


_Batch = tuple[KeyedRecords, SplitSummary]


class _Taken(NamedTuple):
    keys: list[Any]
    values: list[Any]


class KeyedEncoder:
    """Takes the elements of a split one at a time, and gives batches of records in their order.

    Images, audio and video are encoded on `workers` threads. With `may_fork`, the rest is
    serialized in as many processes, since Python code cannot use several cores otherwise.
    """

    def __init__(self, encoding: Encoding, workers: int, may_fork: bool = False) -> None:
        self._encoding, self._workers, self._may_fork = encoding, workers, may_fork
        self._threads = concurrency.Pool(workers)
        self._processes: forking.ForkPool | None = None
        self._runs_users_code = False
        self._serializer = self._make_serializer()
        self._names = {field.name for field in self._serializer.fields}
        self._batch, self._batch_limit = _Taken([], []), _MIN_EXAMPLES
        self._pending: collections.deque[Callable[[], _Batch]] = collections.deque()
        self._jobs: collections.deque[tuple[Future[Any], int]] = collections.deque()
        self._job_bytes = 0
        self._uses_threads = False
        self._count = 0  # Of the examples before those of `_batch`.
        self._summaries: list[SplitSummary] = []

    def add(self, element: Any) -> Iterable[KeyedRecords]:
        """Returns the batches that have become ready. The caller must iterate over them."""
        if type(element) is tuple and len(element) == 2:
            key, example = element
        elif type(element) is dict and self._encoding.takes_bare_examples:
            key, example = NO_KEY, element
        elif type(element) is elements.Gathered:
            return itertools.chain.from_iterable(map(self.add, element.elements))
        elif elements.is_arrow(element) and self._encoding.takes_bare_examples:
            return self._add_arrow(element)
        else:
            key, example = self._unpack(element)
        keys, values = self._batch
        try:
            values.append(self._serializer.take(example))
        except (Exception, SystemExit) as error:
            raise self._error_at(key, error) from error
        if self._encoding.order == "key or position" and not isinstance(key, int):
            key = self._count + len(keys)
        keys.append(key)
        if len(keys) < self._batch_limit and self._serializer.size < _BATCH_BYTES:
            return ()
        self._start_batch()
        ahead = 2 * self._workers if self._processes else int(self._uses_threads)
        return [self._next_batch() for _ in range(len(self._pending) - ahead)]

    def flush(self) -> Iterator[KeyedRecords]:
        if self._batch.keys:
            self._start_batch()
        while self._pending:
            yield self._next_batch()

    def take_summary(self) -> SplitSummary:
        """Returns the summary of the batches that it has given since the last call."""
        summaries, self._summaries = self._summaries, []
        return SplitSummary.merge(summaries)

    def close(self) -> None:
        self._threads.close()
        if self._processes:
            self._processes.close()

    def _make_serializer(self) -> Serializer:
        encoding = self._encoding
        if encoding.features is None:
            return Serializer(encoding.fields, FieldEncoder(encoding.fields), is_plain=True)
        kind = ExactCapturer if encoding.is_exact else Capturer
        capturer = kind(encoding.features, self._submit, encoding.is_stateless)
        self._runs_users_code = bool(capturer.users_features)
        fields = with_doubles(serialized_fields(encoding.features))
        by_features = FeatureEncoder(capturer, fields, encoding.is_exact)
        return Serializer(fields, by_features, has_only_plain_values(encoding.features))

    def _add_arrow(self, element: pa.RecordBatch | pa.Table) -> Iterator[KeyedRecords]:
        try:
            for batch in elements.batches_of(element):
                is_large = len(batch) >= _MIN_EXAMPLES  # The rows of small ones are gathered.
                done = self._serializer.serialize_arrow(batch) if is_large else None
                if done:
                    yield self._noted(self._keyed([NO_KEY] * len(batch), done))
                    continue
                for row in self._serializer.rows_of(batch):
                    yield from self.add(row)
        except (TypeError, ValueError, KeyError, ArithmeticError, pa.ArrowException) as error:
            raise blame(f"Split {self._encoding.split}, an Arrow batch", error) from error

    def _next_batch(self) -> KeyedRecords:
        return self._noted(self._pending.popleft()())

    def _noted(self, batch: _Batch) -> KeyedRecords:
        records, summary = batch
        self._summaries.append(summary)
        if len(self._summaries) > _MAX_SUMMARIES:
            self._summaries = [self.take_summary()]
        return records

    def _unpack(self, element: Any) -> tuple[Any, Any]:
        takes_bare_examples = self._encoding.takes_bare_examples
        found = elements.unpack(element, self._names) if takes_bare_examples else None
        if found:
            return found
        if isinstance(element, tuple | list) and len(element) == 2:
            return element[0], element[1]
        others = ", rows or Arrow batches" if takes_bare_examples else ""
        raise BuildError(
            f"Split {self._encoding.split} must yield (key, example) pairs{others}, and it yields "
            f"{reprlib.repr(element)}"
        )

    def _submit(self, size: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if self._workers == 1 or self._processes:
            return function(*arguments)
        self._uses_threads = True
        while self._jobs and (self._jobs[0][0].done() or self._job_bytes > _MAX_PENDING_BYTES):
            future, its_size = self._jobs.popleft()
            future.exception()  # This only waits. The example's batch reports a failure.
            self._job_bytes -= its_size
        self._jobs.append((self._threads.submit(function, *arguments), size))
        self._job_bytes += size
        return self._jobs[-1][0]

    def _start_batch(self) -> None:
        batch, size = self._batch, self._serializer.size
        self._batch = _Taken([], [])
        self._serializer.reset_size()
        self._count += len(batch.keys)
        # The first batches are small, so that a slow feature soon has work for every process.
        self._batch_limit = min(_BATCH_EXAMPLES, _MIN_EXAMPLES + self._count // 16)
        if (
            self._may_fork
            and not self._processes
            and self._is_worth_forking(size // len(batch.keys))
        ):
            self._processes = forking.ForkPool(self._workers, self._finish)
        if self._processes:
            self._pending.append(self._processes.submit(batch).result)
        else:
            self._pending.append(lambda: self._finish(batch))

    def _is_worth_forking(self, example_size: int) -> bool:
        is_python_bound = self._runs_users_code or (
            example_size < _MAX_FORKED_EXAMPLE_BYTES and self._count > _BATCH_EXAMPLES
        )
        if self._workers == 1 or self._uses_threads or not is_python_bound or self._count <= 64:
            return False
        return forking.can_fork(runs_users_code=self._runs_users_code)

    def _finish(self, batch: _Taken) -> _Batch:
        try:
            done = self._serializer.serialize(batch.values)
        except Exception:
            for key, values in zip(*batch, strict=True):
                try:
                    self._serializer.serialize([values])
                except Exception as error:
                    raise self._error_at(key, error) from error
            raise
        return self._keyed(batch.keys, done)

    def _keyed(self, given: list[Any], done: Serialized) -> _Batch:
        split, names = self._encoding.split, None
        if self._encoding.order != "hash":
            keys = list(map(self._as_number, given))
            names = list(map(key_names.name_of, given))
        elif all(key is NO_KEY for key in given):
            keys = key_names.sort_keys(split, record_arrays.views(done.records))
        else:
            names = list(map(self._name_of, given))
            pairs = zip(names, record_arrays.views(done.records), strict=True)
            keys = key_names.sort_keys(split, (name[1:] if name else its for name, its in pairs))
        records = KeyedRecords.of(keys, names, done.records, done.fingerprints)
        tally = Tally.of(records.hashes())
        return records, SplitSummary((), records.histogram(), done.statistics, done.not_utf8, tally)

    def _name_of(self, key: object) -> bytes:
        try:
            return b"" if key is NO_KEY else key_names.name_of(key)
        except TypeError as error:
            raise self._error_at(key, error.with_traceback(None)) from error

    def _as_number(self, key: Any) -> bytes:
        half = 1 << KEY_BITS - 1
        if not isinstance(key, int | np.integer) or not -half <= int(key) < half:
            raise self._error_at(key, TypeError("with disable_shuffling, a key must be an int"))
        return (int(key) + half).to_bytes(KEY_BITS // 8)

    def _error_at(self, key: Any, error: BaseException) -> BuildError:
        example = "an example" if key is NO_KEY else f"the example with the key {key!r}"
        where = " ".join(reversed(getattr(error, "__notes__", ())))
        source = f"Split {self._encoding.split}, {example}"
        is_explained = isinstance(error, BadInputError) or not error.__traceback__
        cause = f"{source}: {error}" if is_explained else blame(source, error)
        return BuildError(f"{cause} {where}".rstrip())
