import numpy as np
import pytest

from shardwright.formats import DamageError
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Field, list_of

FRAMES = [b"one", b"", bytes(range(256)) * 70]
CASES = [
    (Field("media", "audio"), FRAMES[2], True),
    (list_of("media", "image"), FRAMES, True),
    (list_of("media", "image", packing="steps"), FRAMES, True),
    (list_of("media", "image"), [], False),
    (list_of("media", "image", packing="keyed", shape=(3,)), FRAMES, False),
    (Field("media", "audio", nullable=True), None, False),
]


def codec_of(field):
    return ExampleCodec([Field("a", "int"), field, Field("z", "text")])


@pytest.mark.parametrize(("field", "value", "is_viewed"), CASES, ids=range(len(CASES)))
def test_views_give_the_same_example_without_a_copy(field, value, is_viewed):
    example = {"a": 300, "media": value, "z": "media"}
    record = codec_of(field).encode(example)
    found = codec_of(field).decode_with_views(memoryview(record), "media")
    assert found == example
    parts = found["media"] if isinstance(value, list) else [found["media"]]
    assert any(getattr(part, "obj", None) is record for part in parts) == is_viewed


@pytest.mark.parametrize("field", [case[0] for case in CASES[:3]], ids=range(3))
def test_a_changed_record_gives_what_protobuf_gives(field):
    def outcome(decode, *arguments):
        try:
            return decode(*arguments)
        except DamageError:
            return "damaged"

    codec, random = codec_of(field), np.random.default_rng(0)
    record = codec.encode({"a": 1, "media": [b"x", b"yz"] if field.children else b"x", "z": "z"})
    for _ in range(3000):
        changed = bytearray(record * random.choice([1, 1, 2]))
        at = random.integers(len(changed))
        changed[at : at + random.integers(3)] = [random.choice([0, 1, 2, 10, 18, 26, 128, 255])]
        view = memoryview(bytes(changed))
        assert outcome(codec.decode_with_views, view, "media") == outcome(codec.decode, view)
