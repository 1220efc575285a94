"""The recordings that libsndfile cannot decode."""

import io

import av
import numpy as np
import pytest

import shardwright
from shardwright import BadInputError, BuildError, UnsupportedInputError, describe_audio
from shardwright.builders.audio_folder import AudioFolder
from shardwright.media.audio import codec
from tests.support import movies, samples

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
    "sound.mp4": lambda: recording("mp4", "aac"),
    "sound.3gp": lambda: recording("3gp", "aac"),
    "sound.asf": lambda: recording("asf", "wmav2"),
    "sound.avi": lambda: recording("avi", "pcm_s16le"),
    "sound.flv": lambda: recording("flv", "aac"),
    "sound.ts": lambda: recording("mpegts", "aac"),
    "sound.mpg": lambda: recording("mpeg", "mp2"),
    "layer2.mp2": lambda: recording("mp2", "mp2"),
    "layer2.mp3": lambda: recording("mp2", "mp2") + b"APETAGEX".ljust(900, b"x"),
    "layer2.wav": lambda: recording("wav", "mp2"),
    "layer3.wav": lambda: recording("wav", "libmp3lame"),
    "piped.wav": lambda: recording("wav", "libmp3lame", Pipe()),
    "yamaha.wav": lambda: recording("wav", "adpcm_yamaha"),
}


def test_each_is_stored_as_it_is_and_decodes_in_full(tmp_path):
    files = {name: make() for name, make in (LOSSLESS | LOSSY).items()}
    result = samples.build(samples.write_files(tmp_path / "in", files), tmp_path, AudioFolder)
    assert {each["filename"]: each["audio"] for each in samples.examples(result)} == files
    decoded = samples.examples(result, decode=True)
    (batch,) = shardwright.AudioLoader(shardwright.open(result.path), len(files), shuffle=False)
    for each, loaded in zip(decoded, batch["audio"], strict=True):
        assert np.array_equal(loaded[: each["num_samples"]], each["audio"])
        name, audio = each["filename"], each["audio"]
        assert (audio.shape, audio.dtype) == ((each["num_samples"], 2), np.float32)
        assert (each["sample_rate"], each["channels"]) == (RATE, 2)
        if name in LOSSLESS:
            assert np.array_equal(audio, TONE / 32768)
        elif name.endswith(("m4a", "webm")):
            assert samples.distance(audio[: RATE - 99], TONE[:-99] / 32768) < 0.01
        else:
            assert abs(len(audio) - RATE) < 4096
            assert abs(audio[4096:-4096].std() - (TONE / 32768).std()) < 0.015


@pytest.mark.parametrize(("container", "piped"), [("wav", False), ("wav", True), ("au", False)])
def test_g722_is_read(container, piped):
    tone, out = np.ascontiguousarray(TONE[:16000, 0]), Pipe() if piped else io.BytesIO()
    with av.open(out, "w", container) as file:
        stream = file.add_stream("g722", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    data = out.getvalue()
    assert describe_audio(data) == (16000, 1, 16000)
    assert samples.distance(codec.decode(data)[22:], tone[:-22] / 32768) < 0.005  # Its delay.
    if not piped:
        with pytest.raises(BadInputError, match="truncated"):
            codec.check(data[:-4000], full=False)


def test_layer_1_is_read():
    silent_frame = b"\xff\xff\x44\xc0".ljust(128, b"\0")  # 128 kbit/s, 48 kHz, mono.
    assert np.array_equal(codec.decode(10 * silent_frame), np.zeros(3840))


@pytest.mark.parametrize("container", ["mp3", "mp2"])
def test_what_comes_before_the_first_frame_makes_no_difference(container):
    data = recording(container, {"mp3": "libmp3lame", "mp2": "mp2"}[container])
    random, wanted = np.random.default_rng(0), codec.decode(data)
    tag = b"ID3\3\0\0\0\0\0\4" + bytes(4)
    starts = [bytes(1), bytes(417), bytes(100_000), b" " * 5000, tag + bytes(100_000)]
    starts += [b"x" + random.bytes(size) for size in random.integers(1000, size=10)]
    for start in starts:
        codec.check(start + data, full=True)
        assert np.array_equal(codec.decode(start + data), wanted)
    with pytest.raises(BadInputError, match="not audio of a known kind"):
        codec.check(random.bytes(5000) + data, full=True)


def test_only_a_video_file_without_video_is_a_recording(tmp_path):
    sound = recording("mp4", "aac")
    files = {"a.mp4": sound, "a.txt": b"Hello", "b.mp4": movies.movie(2)}
    files["c.ogv"] = movies.movie(2, "ogv")
    source = samples.write_files(tmp_path / "in", files)
    (example,) = samples.examples(samples.build(source, tmp_path / "out", AudioFolder))
    assert (example["audio"], example["text"]) == (sound, "Hello")
    samples.write_files(source, {"cut.mp4": sound[:-900], "cut.txt": b"Bye"})
    with pytest.raises(BuildError, match=r"cut\.mp4: truncated"):
        samples.build(source, tmp_path / "cut", AudioFolder)


def test_twenty_bit_flac_is_exact():
    values = np.arange(-96, 96) * 5003
    assert describe_audio(twenty_bit_flac(values)) == (RATE, 1, 192)
    assert np.array_equal(codec.decode(twenty_bit_flac(values)), values / 2**19)


@pytest.mark.parametrize("name", sorted({*LOSSLESS, *LOSSY} - {"live.webm", "sound.ts"}))
@pytest.mark.parametrize("kept", [0.003, 0.6, 0.995])
def test_a_truncated_one_is_called_so(name, kept):
    data = (LOSSLESS | LOSSY)[name]().partition(b"APETAGEX")[0]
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
