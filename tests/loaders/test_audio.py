import io
import itertools
import json
import pickle

import av
import numpy as np
import pytest
import soundfile

import shardwright
from shardwright import AudioLoader, DatasetError, UsageError
from shardwright.builders.audio_folder import AudioFolder
from shardwright.formats.tfrecord import shard
from shardwright.loaders import order
from shardwright.media.audio import codec
from shardwright.pipelines import rates, throughput
from tests.support import literal, samples

FILES = {
    f"{'ab'[n % 2]}/{n}.{kind.lower()}": samples.sound(n, 0.05 + n * 37 % 45 / 60, kind=kind)
    for n, kind in zip(range(45), itertools.cycle(["FLAC", "FLAC", "WAV", "OGG"]))
}
WAVES = {name: soundfile.read(io.BytesIO(data), dtype="float32")[0] for name, data in FILES.items()}


def build(folder, files, **options):
    source = samples.write_files(folder / "in", files)
    return shardwright.open(samples.build(source, folder, AudioFolder, **options).path)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return build(tmp_path_factory.mktemp("sounds"), FILES, num_shards=2)


@pytest.fixture(autouse=True)
def _read_the_longer_recordings_as_views(monkeypatch):
    monkeypatch.setattr(shard, "_MIN_VIEWED", 8000)


def names(batches):
    return [batch["filename"] for batch in batches]


def same(first, second):
    pairs = zip(first, second, strict=True)
    return all(np.array_equal(one[key], two[key]) for one, two in pairs for key in one)


def test_an_epoch_has_soundfiles_samples_padded_with_zeros(dataset):
    loader = AudioLoader(dataset, batch_size=8, workers=2)
    seen = []
    for batch in itertools.chain(loader, loader):  # The batches reuse one another's memory.
        assert batch["audio"].shape == (len(batch["label"]), batch["audio_length"].max())
        assert (batch["audio"].dtype, batch["audio_length"].dtype) == (np.float32, np.int64)
        for row, length, name in zip(
            batch["audio"], batch["audio_length"], batch["filename"], strict=True
        ):
            assert np.array_equal(row[:length], WAVES[name])
            assert not row[length:].any()
            seen.append(name)
    assert sorted(seen) == sorted([*FILES] * 2)


def test_a_window_is_a_slice_from_anywhere_in_its_recording(dataset):
    loader, places = AudioLoader(dataset, 8, seconds=0.25), []
    for batch in itertools.chain(loader, loader, loader):
        assert batch["audio"].shape[1:] == (4000,)
        columns = (batch[key] for key in ("audio", "audio_start", "audio_length", "filename"))
        for row, start, length, name in zip(*columns, strict=True):
            assert length == min(4000, len(WAVES[name]))
            assert np.array_equal(row, np.pad(WAVES[name][start:][:length], (0, 4000 - length)))
            places += [start / (len(WAVES[name]) - 4000)] if len(WAVES[name]) > 4000 else []
    assert np.quantile(places, [0, 0.5, 1]) == pytest.approx([0, 0.5, 1], abs=0.12)


@pytest.mark.parametrize("options", [{"seconds": 0.1}, {"group_by_length": True}], ids=str)
def test_it_resumes_and_shares_an_epoch_whatever_the_workers(dataset, options, monkeypatch):
    monkeypatch.setattr(order, "_POOL_STEPS", 4)
    wanted = list(AudioLoader(dataset, 4, workers=1, **options))
    first = AudioLoader(dataset, 4, workers=3, **options)
    taken = list(itertools.islice(first, 5))
    second = pickle.loads(pickle.dumps(AudioLoader(dataset, 4, **options)))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert same([*taken, *second], wanted)
    assert names(second) != names(wanted)
    with pytest.raises(UsageError, match=f"another {next(iter(options))}"):
        AudioLoader(dataset, 4).load_state_dict(first.state_dict())
    ranks = [names(AudioLoader(dataset, 2, rank=n, world_size=2, **options)) for n in range(2)]
    steps = [sorted(ours + theirs) for ours, theirs in zip(*ranks, strict=True)]
    assert steps[:-2] == list(map(sorted, names(wanted)))[:-2]  # The last step borrows.
    assert sorted(itertools.chain(*steps)) == sorted(FILES)
    other = AudioLoader(dataset, 7, **options)
    other.load_state_dict(first.state_dict())
    assert list(itertools.chain(*names(other))) == list(itertools.chain(*names(wanted[5:])))


def test_grouping_cuts_the_padding_and_shuffles_the_batches(dataset):
    def padding(batches):
        return sum(batch["audio"].size - batch["audio_length"].sum() for batch in batches)

    grouped = list(AudioLoader(dataset, 4, group_by_length=True))
    assert padding(grouped) < padding(AudioLoader(dataset, 4)) / 5
    assert [len(batch["audio"]) for batch in grouped] == [4] * 11 + [1]
    widths = [batch["audio"].shape[1] for batch in grouped]
    assert widths != sorted(widths)


def test_mixed_recordings_need_the_option_that_the_error_names(tmp_path):
    files = {"1.flac": samples.sound(rate=8000, channels=2), "2.wav": samples.sound(kind="WAV")}
    mixed = build(tmp_path, files)
    with pytest.raises(DatasetError, match=r"record 1 \(\d\.\w+\): .* channels; pass mono=True"):
        list(AudioLoader(mixed, shuffle=False))
    with pytest.raises(DatasetError, match="pass sample_rate"):
        list(AudioLoader(mixed, mono=True, seconds=0.1))
    (batch,) = AudioLoader(mixed, mono=True, sample_rate=4000)
    assert batch["audio"].shape == (2, 2000)
    described = [batch[key].tolist() for key in ("sample_rate", "channels", "num_samples")]
    assert described == [[4000, 4000], [1, 1], [2000, 2000]]
    assert samples.distance(*batch["audio"]) < 0.03  # They hold the same tone.


def test_one_of_several_features_is_chosen_by_name(tmp_path):
    pair = {"clean": samples.sound(1, channels=2), "noisy": samples.sound(2), "noisy_length": 1}
    features = {
        "clean": shardwright.Audio(),
        "noisy": shardwright.Audio(),
        "noisy_length": np.int64,
    }
    pairs = literal.dataset(tmp_path, features, [pair])
    (batch,) = AudioLoader(pairs, feature="clean")
    assert np.array_equal(batch["clean"][0], soundfile.read(io.BytesIO(pair["clean"]))[0])
    assert (batch["clean_length"], batch["noisy"]) == ([8000], [pair["noisy"]])
    with pytest.raises(UsageError, match="feature must be one of"):
        AudioLoader(pairs)
    with pytest.raises(UsageError, match="needs the name 'noisy_length'"):
        AudioLoader(pairs, feature="noisy")


def test_it_reads_what_only_ffmpeg_decodes(tmp_path):
    def encoded(container, name):
        out = io.BytesIO()
        with av.open(io.BytesIO(samples.sound())) as flac, av.open(out, "w", container) as file:
            stream = file.add_stream(name, 48000, layout="mono")
            for frame in (*flac.decode(audio=0), None):
                file.mux(stream.encode(frame))
        return out.getvalue()

    piped = (flac := samples.sound())[:22] + bytes(4) + flac[26:]  # It states no length.
    files = {"1.m4a": encoded("ipod", "aac"), "2.webm": encoded("webm", "libopus"), "3.flac": piped}
    others = build(tmp_path, files)
    (whole,) = AudioLoader(others)
    for row, length, name in zip(
        whole["audio"], whole["audio_length"], whole["filename"], strict=True
    ):
        assert np.array_equal(row[:length], codec.decode(files[name]))
    for batch in AudioLoader(others, 1, seconds=0.1):
        wanted = codec.decode(files[batch["filename"][0]])[batch["audio_start"][0] :]
        assert np.array_equal(batch["audio"][0], wanted[: batch["sample_rate"][0] // 10])


def test_a_recording_that_a_header_check_let_through_is_named(tmp_path):
    data = samples.sound(seconds=2)
    damaged = build(tmp_path, {"1.flac": data[:9000] + bytes(9) + data[9009:]}, check="header")
    with pytest.raises(DatasetError, match=r"record 0 \(1\.flac\): truncated or corrupt FLAC"):
        list(AudioLoader(damaged))


@pytest.mark.parametrize(
    "wrong",
    [
        {"seconds": 0},
        {"seconds": "1"},
        {"sample_rate": 16.5},
        {"group_by_length": True, "seconds": 1},
        {"feature": "label"},
    ],
)
def test_a_wrong_argument_is_named(dataset, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        AudioLoader(dataset, **wrong)


def test_the_throughput_stage_uses_it_in_batches_of_bounded_length(dataset, monkeypatch):
    sizes, decode = set(), AudioLoader._decode
    monkeypatch.setattr(AudioLoader, "_decode", lambda *its: sizes.add(len(its[1])) or decode(*its))
    monkeypatch.setattr(rates, "_AUDIO_BATCH_MILLISECONDS", 4000)  # The longest has 783.
    assert throughput.run(dataset.path, seconds=0.01).stages["decode"].examples >= 5
    assert sizes == {5}


def test_without_a_shuffle_a_window_is_central_unless_asked_otherwise(dataset):
    def starts(**options):
        (batch,) = AudioLoader(dataset, len(dataset), shuffle=False, seconds=0.1, **options)
        return batch["audio_start"].tolist()

    central = [max(0, each["num_samples"] - each["sample_rate"] // 10) // 2 for each in dataset]
    assert starts() == central != starts(start="random")
    assert set(starts(start="first")) == {0}
    with pytest.raises(UsageError, match="needs seconds"):
        AudioLoader(dataset, start="center")
