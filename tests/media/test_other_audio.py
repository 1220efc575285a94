"""The recordings that libsndfile cannot decode."""

import io

import av
import numpy as np
import pytest

from shardwright import BadInputError, UnsupportedInputError, describe_audio
from shardwright.builders.audio_folder import AudioFolder
from shardwright.media.audio import codec
from tests.support import samples

RATE = 48000
TONE = (9000 * np.sin(np.arange(RATE)[:, None] / [20, 31])).astype(np.int16)


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def recording(container, encoder, out=None, tracks=1):
    out = out or io.BytesIO()
    with av.open(out, "w", container) as file:
        streams = [file.add_stream(encoder, RATE, layout="stereo") for _ in range(tracks)]
        for stream in streams:
            stream.bit_rate = 128_000
        for stream in streams:
            frame = av.AudioFrame.from_ndarray(TONE.reshape(1, -1), "s16", "stereo")
            frame.sample_rate, frame.pts = RATE, 0
            file.mux([*stream.encode(frame), *stream.encode(None)])
    return out.getvalue()


def crc(data, bits, polynomial):
    value = 0
    for byte in data:
        value ^= byte << bits - 8
        for _ in range(8):
            value = (value << 1 ^ (polynomial if value >> bits - 1 else 0)) % 2**bits
    return value.to_bytes(bits // 8)


def twenty_bit_flac(values):
    """One frame of 192 samples, stored verbatim."""
    info = b"\0\xc0\0\xc0" + bytes(6) + (RATE << 44 | 19 << 36 | 192).to_bytes(8) + bytes(16)
    header = b"\xff\xf8\x10\x0a\0"
    packed = sum(int(v) % 2**20 << 20 * n for n, v in enumerate(values[::-1])).to_bytes(480)
    frame = header + crc(header, 8, 0x07) + b"\x02" + packed
    return b"fLaC\x80\0\0\x22" + info + frame + crc(frame, 16, 0x8005)


LOSSLESS = {
    "piped.flac": lambda: recording("flac", "flac", Pipe()),
    "flac.oga": lambda: recording("ogg", "flac"),
    "alac.m4a": lambda: recording("ipod", "alac"),
}
LOSSY = {
    "aac.m4a": lambda: recording("ipod", "aac"),
    "opus.webm": lambda: recording("webm", "libopus"),
    "live.webm": lambda: recording("webm", "libopus", Pipe()),
    "raw.aac": lambda: recording("adts", "aac"),
    "old.wma": lambda: recording("asf", "wmav2"),
}


def test_each_is_stored_as_it_is_and_decodes_in_full(tmp_path):
    files = {name: make() for name, make in (LOSSLESS | LOSSY).items()}
    result = samples.build(samples.write_files(tmp_path / "in", files), tmp_path, AudioFolder)
    assert {each["filename"]: each["audio"] for each in samples.examples(result)} == files
    for each in samples.examples(result, decode=True):
        name, audio = each["filename"], each["audio"]
        assert (audio.shape, audio.dtype) == ((each["num_samples"], 2), np.float32)
        assert (each["sample_rate"], each["channels"]) == (RATE, 2)
        if name in LOSSLESS:
            assert np.array_equal(audio, TONE / 32768)
        elif name.endswith(("m4a", "webm")):
            assert samples.distance(audio[: RATE - 99], TONE[:-99] / 32768) < 0.01
        else:
            assert abs(len(audio) - RATE) < 4096


def test_twenty_bit_flac_is_exact():
    values = np.arange(-96, 96) * 5003
    assert describe_audio(twenty_bit_flac(values)) == (RATE, 1, 192)
    assert np.array_equal(codec.decode(twenty_bit_flac(values)), values / 2**19)


@pytest.mark.parametrize("name", [*LOSSLESS, "aac.m4a", "opus.webm", "raw.aac"])
@pytest.mark.parametrize("kept", [0.003, 0.6, 0.995])
def test_a_truncated_one_is_called_so(name, kept):
    data = (LOSSLESS | LOSSY)[name]()
    with pytest.raises(BadInputError, match="truncated") as caught:
        codec.check(data[: int(len(data) * kept)], full=False)
    assert not isinstance(caught.value, UnsupportedInputError)


def test_a_damaged_frame_of_a_piped_flac_is_found():
    data = bytearray(LOSSLESS["piped.flac"]())
    data[len(data) * 3 // 4] ^= 4
    with pytest.raises(BadInputError, match="corrupt FLAC"):
        codec.check(bytes(data), full=True)


def test_several_tracks_are_unsupported_and_a_video_is_no_recording(tmp_path):
    with pytest.raises(UnsupportedInputError, match="2 audio tracks"):
        describe_audio(recording("webm", "libopus", tracks=2))
    with av.open(tmp_path / "film.webm", "w") as file:
        stream = file.add_stream("libvpx", 1, width=16, height=16)
        file.mux([*stream.encode(av.VideoFrame(16, 16)), *stream.encode(None)])
    samples.write_files(tmp_path, {"a.flac": samples.sound()})
    assert [item.key for item in AudioFolder().items(str(tmp_path)).items] == ["a.flac"]
