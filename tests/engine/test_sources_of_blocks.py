"""The other kind of source: one whose items are blocks that each hold many examples."""

import asyncio
import dataclasses
import os
import threading
import tracemalloc

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import (
    BadInputError,
    BuildError,
    DatasetError,
    FileRange,
    Item,
    Listing,
    UsageError,
)
from tests.support import samples

WIDTH = 8


@dataclasses.dataclass(frozen=True)
class NumberSource:
    root: str
    block_size: int

    def list(self):
        size = os.path.getsize(f"{self.root}/numbers")
        ranges = [
            FileRange("numbers", min(self.block_size, size - offset), offset)
            for offset in range(0, size, self.block_size)
        ]
        return Listing([Item("train", f"numbers@{each.offset}", (each,)) for each in ranges])

    def load(self, item, files):
        with files[0].open() as stream:
            for line in stream:
                if line.startswith(b"bad"):
                    yield BadInputError("not a number")
                elif line.startswith(b"cut"):
                    raise BadInputError("cut short")
                else:
                    number = int(line[:WIDTH])
                    yield {"number": number, "halves": [number / 2] * (number % 3), "raw": line}


class Numbers(shardwright.Builder, skip_registration=True):
    block_size = 10 * WIDTH

    def source(self, root):
        return NumberSource(root, self.block_size)

    def features(self, listing):
        halves = tfds.features.Sequence(np.float32)
        return tfds.features.FeaturesDict({"number": np.int64, "halves": halves, "raw": np.str_})


def numbers(tmp_path, replaced=()):
    lines = {**{number: str(number) for number in range(95)}, **dict(replaced)}
    text = "".join(f"{line:{WIDTH - 1}}\n" for line in lines.values())
    return samples.write_files(tmp_path / "in", {"numbers": text.encode()})


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_blocks_give_every_example_once(name, tmp_path):
    result = samples.build(numbers(tmp_path), tmp_path, Numbers, config=name, num_shards=3)
    dataset = shardwright.open(result.path)
    assert sorted(each["number"] for each in dataset) == list(range(95))
    assert all(e["halves"] == [e["number"] / 2] * (e["number"] % 3) for e in dataset)
    through_tfds = Numbers(data_dir=tmp_path, config=name).as_dataset(split="train")
    found = {each["number"]: each["halves"].tolist() for each in tfds.as_numpy(through_tfds)}
    assert found == {each["number"]: each["halves"] for each in dataset}


def test_one_example_or_the_rest_of_a_block_can_be_skipped(tmp_path):
    source = numbers(tmp_path, {3: "bad", 17: "cut"})
    result = samples.build(source, tmp_path, Numbers, on_error="skip")
    assert result.skipped == (
        ("numbers@0", "example 4: not a number"),
        ("numbers@80", "cut short (all after its first 7 examples is left out)"),
    )
    assert result.splits["train"]["examples"] == 95 - 1 - 3


def test_a_bug_is_never_skipped_and_names_its_input_and_line(tmp_path):
    with pytest.raises(BuildError, match=r"numbers@160: ValueError.*test_sources_of_blocks\.py:"):
        samples.build(numbers(tmp_path, {25: "twenty"}), tmp_path, Numbers, on_error="skip")
    assert not list(tmp_path.rglob(".draft-*"))  # Each task has ended.


@pytest.mark.parametrize("kind", [asyncio.CancelledError, DatasetError, UsageError])
def test_an_error_of_any_kind_names_its_input(kind, tmp_path, monkeypatch):
    def load(*_):
        raise kind("why")

    monkeypatch.setattr(NumberSource, "load", load)
    with pytest.raises(
        kind if kind is UsageError else BuildError, match=r"numbers@\d+: .*why( .at .*)?$"
    ):
        samples.build(numbers(tmp_path), tmp_path, Numbers, on_error="skip")


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (Item("train", "odd", meta=np.int64(1)), r"^odd: .*JSON.*int64"),
        (Item(None, "odd"), r"None \(from odd\) cannot name a split"),
    ],
)
def test_an_item_that_cannot_be_planned_is_named(item, message, tmp_path, monkeypatch):
    monkeypatch.setattr(NumberSource, "list", lambda _: Listing([Item("train", "sound"), item]))
    with pytest.raises(BuildError, match=message):
        samples.build(numbers(tmp_path), tmp_path, Numbers)


def test_a_feature_that_cannot_be_stored_is_refused_by_name(tmp_path):
    class Complex(Numbers, skip_registration=True):
        def features(self, listing):
            return {"episode": tfds.features.Tensor(shape=(2, 2), dtype=np.str_)}

    with pytest.raises(shardwright.UsageError, match="feature 'episode'"):
        samples.build(numbers(tmp_path), tmp_path, Complex)


def test_a_file_that_changes_during_the_build_is_named(tmp_path):
    class Shrinking(Numbers, skip_registration=True):
        def features(self, listing):
            (tmp_path / "in/numbers").write_bytes(b"")
            return super().features(listing)

    with pytest.raises(BuildError, match="numbers changed during the build"):
        samples.build(numbers(tmp_path), tmp_path, Shrinking, on_error="skip")


@pytest.mark.parametrize("block_size", [1 << 17, 1 << 27], ids=["many files", "one block"])
def test_memory_does_not_grow_with_the_payload(block_size, tmp_path):
    builder = type("Large", (Numbers,), {"block_size": block_size}, skip_registration=True)
    source = samples.write_files(
        tmp_path / "in", {"numbers": (b"1".ljust(2**17 - 1) + b"\n") * 1024}
    )
    samples.build(numbers(tmp_path / "warm-up"), tmp_path / "warm-up", Numbers)
    tracemalloc.start()
    try:
        result = samples.build(source, tmp_path, builder, num_shards=1, workers=2)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.splits["train"]["bytes"] > 128 << 20
    assert peak < 32 << 20


MEETING = threading.Barrier(3, timeout=60)


class MeetingSource(NumberSource):
    def list(self):
        return Listing([Item("train", str(n), (FileRange("block", 1 << 20),)) for n in range(3)])

    def load(self, item, files):
        MEETING.wait()
        yield {"number": 0, "halves": [], "raw": b""}


@pytest.mark.parametrize("num_shards", [1, 3])
def test_every_core_works_at_once_however_few_the_shards(num_shards, tmp_path, monkeypatch):
    class Meeting(Numbers, skip_registration=True):
        def source(self, root):
            return MeetingSource(root, 0)

    monkeypatch.setattr(shardwright.util.concurrency, "core_count", lambda: 3)
    monkeypatch.setattr("shardwright.util.forking.can_fork", lambda *_: False)  # Threads meet here.
    source = samples.write_files(tmp_path / "in", {"block": bytes(1 << 20)})
    result = samples.build(source, tmp_path, Meeting, num_shards=num_shards)
    assert result.splits["train"]["examples"] == 3


def test_a_source_may_name_its_own_methods_as_it_likes(tmp_path):
    class Busy(NumberSource):
        incidental = finish = media_settings = file_of = "the user's own"

    class BusyNumbers(Numbers, skip_registration=True):
        def source(self, root):
            return Busy(root, self.block_size)

    result = samples.build(numbers(tmp_path), tmp_path, BusyNumbers)
    assert len(shardwright.open(result.path)) == 95
