import io

import av
import numpy as np
import pytest
import soundfile
import soxr

from shardwright import BadInputError
from shardwright.media.audio import codec
from shardwright.media.audio.spans import Recording
from tests.support import samples


def whole(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]


def read(recording, start=0, length=None):
    length = recording.info.num_samples if length is None else length
    out = np.full((length, recording.info.channels), np.nan, np.float32)
    recording.read_into(out, start)
    return out


def decode_natively(data, start, out):
    return codec.fast_path.decode_spans([(data, start, out)])[0]


def signal(random, length, channels):
    """Stretches of tones, silence, noise and coarse steps, which need every kind of subframe."""
    times = np.arange(length)[:, None]
    tone = np.sin(times * random.uniform(0.001, 1, 6)).sum(1, keepdims=True) / 7
    tone = tone * random.choice([1, -1, 0.5, 0.01], channels)
    noise = random.uniform(-1, 1, (length, channels))
    parts = [tone, tone + noise / 100, tone * 0 + 0.25, noise, np.round(tone * 16) / 16]
    parts += [tone + (noise > 0.998) / 9, np.sign(tone)]
    return np.choose(random.integers(0, len(parts), length // 5000 + 1)[times // 5000], parts)


def by_libflac(random):
    out, channels = io.BytesIO(), random.choice([1, 1, 2, 2, 3, 8])
    subtype = random.choice(["PCM_S8", "PCM_16", "PCM_16", "PCM_24"])
    wave = signal(random, random.choice([1, 20, 4096, 4097, 45000, 45000]), channels)
    soundfile.write(out, wave, 16000, subtype, format="FLAC", compression_level=random.random())
    return out.getvalue()


def by_ffmpeg(random):
    """It has longer predictors than libFLAC, and any size of frame."""
    out, channels = io.BytesIO(), random.integers(1, 3)
    layout, bits = ("mono", "stereo")[channels - 1], random.choice([16, 32])
    options = {
        "frame_size": str(random.choice([64, 192, 1000, 4608])),
        "max_prediction_order": str(random.choice([4, 12, 32])),
        "ch_mode": str(random.choice(["indep", "left_side", "right_side", "mid_side"])),
    }
    wave = (signal(random, 21000, channels) * (2 ** (bits - 1) - 1)).astype(f"int{bits}")
    with av.open(out, "w", "flac") as container:
        stream = container.add_stream("flac", 11111, options, layout=layout, format=f"s{bits}")
        frame = av.AudioFrame.from_ndarray(wave.reshape(1, -1), f"s{bits}", layout)
        frame.sample_rate, frame.pts = 11111, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return out.getvalue()


@pytest.mark.parametrize("encode", [by_libflac, by_ffmpeg])
def test_the_extension_gives_exactly_soundfiles_samples(encode):
    random = np.random.default_rng(0)
    for _ in range(40):
        wanted = whole(data := encode(random))
        assert codec.fast_path.check(data)
        bounds = np.sort(random.integers(0, len(wanted) + 1, (6, 2))).tolist()
        for start, stop in [(0, len(wanted)), (len(wanted) - 1, len(wanted)), *bounds]:
            out = np.full_like(wanted[start:stop], np.nan)
            assert decode_natively(data, start, out) or start == len(wanted)
            assert np.array_equal(out, wanted[start:stop])
        assert not decode_natively(data, 1, np.empty_like(wanted))


def test_the_extension_declines_damage_or_is_not_affected_by_it():
    random = np.random.default_rng(0)
    wanted = whole(data := samples.sound(seconds=1.5, channels=2))[9000:15000]
    outcomes = set()
    for _ in range(400):
        damaged, at = bytearray(data), random.integers(42, len(data))
        damaged[at : at + random.choice([1, 1, 9, len(data)])] = random.bytes(1)
        out = np.empty_like(wanted)
        outcomes.add(succeeded := decode_natively(bytes(damaged), 9000, out))
        assert not succeeded or np.array_equal(out, wanted)
    assert outcomes == {True, False}


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "WAV", "subtype": "PCM_24"},
        {"kind": "WAV", "subtype": "IMA_ADPCM"},
        {"kind": "AIFF"},
        {"kind": "CAF", "subtype": "ALAC_16"},
        {"kind": "OGG"},
        {"kind": "OGG", "subtype": "OPUS"},
        {"kind": "MP3"},
    ],
    ids=str,
)
def test_a_span_of_any_kind_is_a_slice_of_the_whole(options, native, monkeypatch):
    if not native:
        monkeypatch.setattr(codec, "fast_path", None)
    data = samples.sound(seconds=1, channels=2, **options)
    assert np.array_equal(read(Recording(data)), codec.decode(data))
    assert np.array_equal(read(Recording(data), 9001, 3000), codec.decode(data)[9001:12001])


@pytest.mark.parametrize("native", [True, False])
def test_a_span_decodes_only_its_own_frames(native, monkeypatch):
    if not native:
        monkeypatch.setattr(codec, "fast_path", None)
    data = samples.sound(seconds=4)
    damaged = Recording(data[:2000] + bytes(50) + data[2050:-900] + bytes(900))
    assert np.array_equal(read(damaged, 30000, 8000), whole(data)[30000:38000])
    with pytest.raises(BadInputError, match="truncated or corrupt FLAC"):
        read(damaged)


@pytest.mark.parametrize("mono", [False, True])
@pytest.mark.parametrize(
    ("old", "new"), [(44100, 16000), (8000, 48000), (16000, 8000), (11111, 16000), (8000, 8000)]
)
def test_resampling_and_mixing_give_soxrs_result_for_the_whole_file(old, new, mono):
    data = samples.sound(seconds=2.3001, rate=old, channels=3)
    wanted = whole(data).mean(1, keepdims=True) if mono else whole(data)
    wanted = soxr.resample(wanted, old, new) if old != new else wanted
    recording = Recording(data, new, mono)
    assert recording.info == (new, wanted.shape[1], len(wanted))
    np.testing.assert_allclose(read(recording), wanted, atol=1e-6)
    for start in (0, 7, new + 4321, len(wanted) - 1000):
        np.testing.assert_allclose(read(recording, start, 1000), wanted[start:][:1000], atol=1e-5)
