"""Reads a file as tables with a column for each feature, and names the record in an error."""

import bisect
import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Mapping

import pyarrow as pa

from shardwright.errors import DatasetError, UsageError
from shardwright.formats.avro import arrays, types
from shardwright.formats.avro.arrays import BadValueError
from shardwright.formats.avro.decoding import Decoder, UndecodableError, to_arrow
from shardwright.formats.avro.types import Type
from shardwright.readers.tfio_avro import columns, evolution, keys
from shardwright.readers.tfio_avro.features import Feature
from shardwright.readers.tfio_avro.files import AvroFile, BlockReader
from shardwright.util import concurrency


class FeatureReader:
    """Checks the features against the reader's schema, `root`. Threads can share it."""

    def __init__(self, root: Type, features: Mapping[str, Feature]) -> None:
        self.columns = []
        for key, feature in features.items():
            with _with_feature_name(key):
                self.columns.append(columns.create(key, feature, root))
        self._wanted = keys.narrowed(root, [path for each in self.columns for path in each.paths])
        self._table(pa.array([], arrays.arrow_type(self._wanted)))
        self._plans = functools.lru_cache(16)(self._plan)

    def check(self, file: AvroFile) -> None:
        """Raises if the file's schema cannot be read as the reader's."""
        self._open(file)

    def tables(self, file: AvroFile, size: int) -> Iterator[pa.Table]:
        blocks, decoder, plan = self._open(file)
        decoded = _decoded(file, blocks, decoder, size)
        # Another thread reads, checks and decodes the next run while this one is used.
        coming = concurrency.ordered_map(lambda _: next(decoded, None), itertools.count(), 1)
        for first, records in iter(functools.partial(next, coming), None):
            try:
                table = self._table(plan.convert(records, 0))
            except BadValueError as error:
                number, problem = self._first_problem(records, plan)
                raise DatasetError(f"{file.path}, record {first + number}: {problem}") from error
            yield table

    def _open(self, file: AvroFile) -> tuple[BlockReader, Decoder, evolution.Plan]:
        blocks = BlockReader(file)
        try:
            return blocks, *self._plans(json.dumps(blocks.header.schema))
        except evolution.MismatchError as error:
            raise DatasetError(f"{file.path} does not fit the reader's schema: {error}") from error
        except ValueError as error:
            raise _invalid_schema(file, error) from error

    def _plan(self, schema: str) -> tuple[Decoder, evolution.Plan]:
        writer = types.parse(json.loads(schema))
        plan = evolution.plan(writer, self._wanted)
        return Decoder(writer, plan.stored), plan

    def _table(self, records: pa.Array) -> pa.Table:
        extracted = {}
        for number, column in enumerate(self.columns):
            with _with_feature_name(column.key):
                extracted[str(number)] = column.extract(records)
        return pa.table(extracted)

    def _first_problem(self, records: pa.Array, plan: evolution.Plan) -> tuple[int, str]:
        """Whole columns are checked at once, so the record is found by bisection."""

        def problem(start: int, stop: int) -> str:
            try:
                self._table(plan.convert(records[start:stop], 0))
            except BadValueError as error:
                return str(error)
            return ""

        first = bisect.bisect(range(len(records)), False, key=lambda n: bool(problem(0, n + 1)))
        return first, problem(first, first + 1)


def _decoded(
    file: AvroFile, blocks: BlockReader, decoder: Decoder, size: int
) -> Iterator[tuple[int, pa.Array]]:
    """Yields the records of each run, after the number of its first one."""
    program = decoder.native.program if decoder.native else None
    for run in blocks.runs(size, program):
        records = to_arrow(program, run.located) if program and run.located else None
        try:
            yield run.first, decoder.decode(run.blocks()) if records is None else records
        except UndecodableError as error:
            raise DatasetError(f"{file.path}, {error}") from error


def schema_of(file: AvroFile) -> Type:
    try:
        return types.parse(BlockReader(file).header.schema)
    except ValueError as error:
        raise _invalid_schema(file, error) from error


def _invalid_schema(file: AvroFile, error: ValueError) -> DatasetError:
    return DatasetError(f"{file.path}: its schema is not valid: {error}")


@contextlib.contextmanager
def _with_feature_name(key: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, BadValueError) as error:
        raise type(error)(f"Feature {key!r}: {error}") from error
