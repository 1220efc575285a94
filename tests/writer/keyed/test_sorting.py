"""The external sort gives every record once, in order, however the records arrive."""

import collections
import itertools
import os

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from shardwright.formats import record_arrays
from shardwright.writer.keyed import key_ranges, runs
from shardwright.writer.keyed.key_ranges import Histogram
from shardwright.writer.keyed.runs import KeyedRecords, Merge, RunWriter

KEYS = st.integers(0, 2**128 - 1) | st.integers(0, 300) | st.integers(0, 9).map(lambda n: n << 64)
RECORDS = st.lists(st.tuples(KEYS, st.binary(max_size=60)), min_size=1, max_size=80)


@pytest.fixture(autouse=True)
def tiny_limits(monkeypatch):
    for name, value in (("BLOCK_SIZE", 900), ("_MAX_ENTRIES", 12), ("_READ_SIZE", 100)):
        monkeypatch.setattr(runs, name, value)
    monkeypatch.setattr(runs, "_ENTRIES_AT_ONCE", 5)
    monkeypatch.setattr(record_arrays, "_SMALL_RECORD", 10)
    monkeypatch.setattr(record_arrays, "_ARRAY_SIZE", 50)
    monkeypatch.setattr(runs, "_LARGE_RECORD", 20)
    monkeypatch.setattr(runs, "_OPEN_BLOCKS", 2)
    monkeypatch.setattr(record_arrays, "_LARGE_RECORD", 40)
    monkeypatch.setattr(record_arrays, "_GATHERED_SIZE", 70)
    monkeypatch.setattr(key_ranges, "_MAX_BUCKETS", 8)


def batch(pairs):
    keys, records = [key.to_bytes(16) for key, _ in pairs], [record for _, record in pairs]
    return KeyedRecords.of(keys, [b"name"] * len(keys), records, [0] * len(keys))


@hypothesis.given(RECORDS, st.integers(1, 9), st.integers(1, 7))
def test_the_shards_join_to_the_sorted_records(tmp_path_factory, pairs, batch_size, num_shards):
    batches = [batch(pairs[at : at + batch_size]) for at in range(0, len(pairs), batch_size)]
    writer = RunWriter(str(tmp_path_factory.mktemp("runs")))
    histogram = Histogram()
    for each in batches:
        writer.add(each)
        histogram = Histogram.merge([histogram, each.histogram()])
    written, ranges = writer.finish(), histogram.cut_by_size(num_shards, 0)
    assert ranges == Histogram.merge([batch(pairs[::-1]).histogram()]).cut_by_size(num_shards, 0)
    found = []
    for keys in ranges:
        merge = Merge(written, keys.start, keys.stop, by_content=False)
        merge.keep(np.arange(keys.first, keys.last))
        assert len(merge.entries) == keys.examples > 0
        found += [record for each in merge.batches() for record in each.to_pylist()]
    assert found == [record for _, record in sorted(pairs, key=lambda pair: pair[0])]


@hypothesis.given(st.lists(KEYS, min_size=1, max_size=40))
def test_a_histogram_has_the_least_shift_that_fits(keys):
    histogram = Histogram.merge([batch([(key, b"") for key in keys]).histogram()])
    shift = next(n for n in range(129) if len({key >> n for key in keys}) <= 8)
    counts = collections.Counter(key >> shift << shift for key in sorted(keys))
    assert histogram.shift == shift
    assert list(map(key_ranges.as_number, histogram.starts.tolist())) == list(counts)
    assert histogram.counts.tolist() == list(counts.values())


@hypothesis.given(RECORDS)
def test_each_record_gets_one_group_of_its_own_range(pairs):
    records = batch(pairs)
    groups = Histogram.merge([records.histogram()]).groups(200)
    assigned = groups.assign(np.array(records.keys, key_ranges.KEY), records.hashes())
    assert sorted(itertools.chain(*assigned.values())) == list(range(len(pairs)))
    bounds = [*map(key_ranges.as_number, groups.starts.tolist()), 2**128]
    for (number, _), positions in assigned.items():
        assert all(bounds[number] <= pairs[at][0] < bounds[number + 1] for at in positions)


def test_a_records_group_depends_on_nothing_but_the_record():
    pairs = [(7, b"%060d" % number) for number in range(200)]
    groups = Histogram.merge([batch(pairs).histogram()]).groups(2000)
    together = batch(pairs).by_group(groups)
    assert len(together) > 4
    for group, records in together.items():
        for record in records.records.to_pylist():
            assert list(batch([(7, record)]).by_group(groups)) == [group]


@pytest.mark.parametrize("size", [5, 50])
def test_a_truncated_run_is_named(size, tmp_path):
    writer = RunWriter(str(tmp_path))
    writer.add(batch([(1, b"x" * size)]))
    (run,) = writer.finish()
    os.truncate(f"{run.path}.0", 6)
    with pytest.raises(OSError, match="a temporary file of the build, is truncated"):
        list(Merge([run], 0, 2, by_content=False).batches())
