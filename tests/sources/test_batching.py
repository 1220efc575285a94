"""Gathering examples into batches changes neither what is stored nor what is refused."""

import types

import hypothesis
import numpy as np
from hypothesis import strategies as st

from shardwright import BadInputError
from shardwright.schema.encoding import make_encoder
from shardwright.schema.field import Field, list_of
from shardwright.sources import batching

FIELDS = [
    Field("text", "text"),
    Field("count", "int"),
    list_of("ids", Field("", "int", dtype="int16")),
]
ODD = st.sampled_from(
    [None, True, 1.0, "1", b"1", 2**15, 2**64, np.int64(3), np.float32(2), [1], "\ud800"]
)
PLAIN = st.fixed_dictionaries(
    {"text": st.text(max_size=3), "count": st.integers(-9, 9), "ids": st.lists(st.integers(-9, 9))}
)
SPOILED = st.builds(
    lambda row, name, value, nested: row | {name: [1, value] if nested else value},
    *(PLAIN, st.sampled_from(["text", "count", "ids", "extra"]), ODD, st.booleans()),
)


def outcomes(records):
    found = []
    for record in records:
        if not isinstance(record, dict):
            found += record.to_pylist()
            continue
        try:
            found.append(make_encoder(FIELDS)(record))
        except (TypeError, BadInputError) as error:
            found.append(str(error))
    return repr(found)


def batched(examples):
    loader = types.SimpleNamespace(load=lambda item, files: examples)
    return batching.BatchingLoader(loader, FIELDS).load_batches(None, [])


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.lists(PLAIN | SPOILED, max_size=5))
def test_a_batch_holds_what_the_encoder_would_store(monkeypatch, examples):
    monkeypatch.setattr(batching, "_MIN_BATCH_SIZE", 1)
    assert outcomes(batched(examples)) == outcomes(examples)


def test_a_generator_may_reuse_its_list():
    def generate():
        example = {"text": "", "count": 0, "ids": [0]}
        for number in range(200):
            example["ids"][0] = example["count"] = number
            yield example

    (batch,) = batched(generate())
    assert batch["ids"].to_pylist() == [[number] for number in range(200)]
