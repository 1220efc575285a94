import io

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from shardwright import BadInputError, describe_audio, media
from shardwright.schema.field import Field
from tests.support import movies, samples

CASES = {
    "image": (np.arange(18, dtype=np.uint8).reshape(2, 3, 3), (3, 2), None),
    "audio": (np.linspace(-1, 1, 80, dtype=np.float32), (10,), "WAV, 8,000 Hz, 1 channel"),
}


@pytest.mark.parametrize("kind", CASES)
def test_each_codec_encodes_prepares_measures_and_decodes(kind):
    array, measures, encoding = CASES[kind]
    codec = Field("a", kind, sample_rate=8000).codec()
    data = codec.encode(array)
    assert codec.encode(io.BytesIO(data)) == data
    assert codec.prepare(data, media.MediaOptions()) == (data, None)
    assert codec.measure(data) == (measures, encoding)
    assert np.array_equal(codec.decode(data), array)
    with pytest.raises(BadInputError, match="a web page"):
        codec.prepare(b"<html>", media.MediaOptions())


def test_a_video_file_is_checked_measured_and_decoded():
    assert set(media.KINDS) == {*CASES, "video"}
    codec, data = Field("a", "video").codec(), movies.movie(5)
    assert codec.prepare(codec.encode(io.BytesIO(data)), media.MediaOptions()) == (data, None)
    assert codec.measure(data) == ((64, 48, 500), None)
    assert codec.decode(data).shape == (5, 48, 64, 3)


@given(st.sampled_from([8000, 44100, 192000]), st.integers(1, 8), st.integers(8, 70_000))
def test_flac_is_measured_as_libsndfile_does_without_opening_it(rate, channels, length):
    codec = Field("a", "audio", sample_rate=rate).codec()
    data = codec.encode(np.zeros((length, channels), np.int16))
    assert describe_audio(data) == (rate, channels, length)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(soundfile, "SoundFile")
        (milliseconds,), encoding = codec.measure(data)
    assert milliseconds == round(1000 * length / rate)
    assert encoding.removesuffix("s") == f"FLAC, {rate:,} Hz, {channels} channel"


def test_a_flac_file_of_unknown_length_is_measured_by_decoding():
    data = samples.sound()
    assert Field("a", "audio").codec().measure(data[:22] + bytes(4) + data[26:])[0] == (500,)
