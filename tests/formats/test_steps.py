"""The marks and the lengths of RLDS episodes."""

import json
import random

import numpy as np
import pytest
import tensorflow_datasets as tfds

from shardwright.formats import manifest, record_arrays
from shardwright.formats.tfrecord import steps, wire
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Field, list_of
from shardwright.storage.checksums import extend_crc32c
from tests.support import literal

STEP = (
    Field("text", "text"),
    Field("flag", "bool"),
    Field("exact", "double"),
    Field("large", "int", dtype="uint64"),
    Field("counts", "tensor", shape=(2, 2), dtype="int64"),
    Field("action", "tensor", shape=(3,), dtype="float32"),
    Field("points", "tensor", shape=(None, 2), dtype="int16", packing="zlib"),
)
FIELDS = (Field("name", "text"), list_of("steps", Field("", "record", children=STEP)))


def random_episode(rng):
    def step():
        counts = [rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in range(4)]
        return {
            "text": "é" * rng.choice([0, 1, 70, 9000]),
            "flag": rng.random() < 0.5,
            "exact": rng.random(),
            "large": rng.getrandbits(64),
            "counts": np.reshape(counts, (2, 2)),
            "action": np.float32([rng.random(), np.inf, -0.0]),
            "points": np.full((rng.randrange(1, 4), 2), rng.randrange(99), np.int16),
        }

    return {"name": "a", "steps": [step() for _ in range(rng.choice([0, 1, 2, 30]))]}


def test_any_range_of_steps_is_found_verified_and_decoded():
    rng, columns = random.Random(0), steps.step_columns(FIELDS)
    assert len(columns) == len(STEP)
    for _ in range(40):
        episode = random_episode(rng)
        record = ExampleCodec(FIELDS).encode(episode)
        marks = steps.mark_steps(record, columns)
        assert len(marks) == len(episode["steps"]) + 1
        for number, column in enumerate(columns if episode["steps"] else ()):
            first, stop = sorted(rng.sample(range(len(marks)), 2))
            (start, before), (end, after) = marks[[first, stop], number].tolist()
            assert extend_crc32c(before, record[start:end]) == after
            wanted = [step[column.field.name] for step in episode["steps"][first:stop]]
            np.testing.assert_equal(list(column.decode([record[start:end]] * 2)), wanted * 2)


def test_a_record_that_is_unusual_or_uneven_has_no_marks():
    fields = [list_of("steps", Field("", "record", children=STEP[4:6]))]
    columns = steps.step_columns(fields)

    def record(counts, action, list_name="float_list"):
        entries = wire.entry("steps/counts", wire.feature("int64_list", counts))
        return wire.message(
            entries + wire.entry("steps/action", wire.feature(list_name, action)), None
        )

    whole = record([1] * 8, [1] * 6)
    assert steps.mark_steps(whole, columns).shape == (3, 2)
    unusual = [record([1] * 8, [1] * 3), record([1] * 9, [1] * 6), whole + whole]
    unusual += [record([1] * 8, [1] * 6, "int64_list"), *(whole[:at] for at in range(len(whole)))]
    assert not any(steps.mark_steps(each, columns) is not None for each in unusual)


def test_episodes_are_counted_in_each_form_that_a_shard_takes():
    episodes = [random_episode(random.Random(seed)) for seed in range(6)]
    records = list(map(ExampleCodec(FIELDS).encode, episodes))
    counter = steps.StepCounter(FIELDS)
    for record in (episodes[0], records[1], record_arrays.of(records[2:])):
        counter.add(record)
    assert counter.lengths() == " ".join(str(len(each["steps"])) for each in episodes)
    counter.add(b"")
    assert counter.lengths() == ""


def test_the_manifest_has_the_lengths_of_episodes(tmp_path):
    declared = {"steps": tfds.features.Dataset({"reward": np.float32})}
    dataset = literal.dataset(
        tmp_path, declared, [{"steps": [{"reward": 1}] * n} for n in (3, 0, 12)]
    )
    (shard,) = manifest.find(dataset.path).shards
    assert shard.steps == "3 0 12"
    stored = json.loads(manifest.find(dataset.path).to_json())
    assert "steps" not in stored["splits"]["train"]["shards"][0]
    stored["splits"]["train"]["steps"] = ["3 0"]
    with pytest.raises(ValueError, match="a length for each episode"):
        manifest.Manifest.from_json(json.dumps(stored).encode())
