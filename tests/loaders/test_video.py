import itertools

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import UsageError, VideoLoader
from shardwright.builders.video_sequences import VideoSequences
from shardwright.formats.tfrecord import shard
from shardwright.pipelines import throughput
from tests.support import literal, movies, samples

KINDS = ("mp4", "mov", "mkv", "webm", "avi")
COUNTS = {f"{'ab'[n % 2]}/{n}.{kind}": 3 + 6 * n for n, kind in enumerate(KINDS)}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    files = {name: movies.movie(count, name[4:]) for name, count in COUNTS.items()}
    source = samples.write_files(folder / "in", files)
    return {
        name: shardwright.open(
            samples.build(source, folder / name, VideoSequences, video_layout=name).path
        )
        for name in ("video", "sequence", "file", "frame")
    }


@pytest.fixture(params=["video", "sequence", "file"])
def dataset(request, built, monkeypatch):
    monkeypatch.setattr(shard, "_MIN_VIEWED", 2500)  # The longer videos are read as views.
    return built[request.param]


def clips(loader):
    for batch in loader:
        yield from zip(batch["sequence_id"], batch["video"], batch["video_frames"], strict=True)


def test_an_epoch_has_a_clip_of_each_video_from_anywhere_in_it(dataset):
    loader = VideoLoader(dataset, 2, frames=4, size=(24, 32), stride=2, crop="none", start="random")
    assert [batch["video"].shape for batch in loader] == [(n, 4, 24, 32, 3) for n in (2, 2, 1)]
    starts = {name: set() for name in COUNTS}
    for name, clip, numbers in clips(itertools.chain(*[loader] * 12)):
        wanted = [min(numbers[0] + 2 * n, COUNTS[name] - 1) for n in range(4)]
        assert list(map(movies.number_of, clip)) == list(numbers) == wanted
        assert clip.dtype == np.uint8
        starts[name].add(numbers[0])
    assert (starts["a/0.mp4"], starts["b/1.mov"]) == ({0}, {0, 1, 2})


def test_a_fixed_crop_takes_the_middle_of_the_video_unless_told_otherwise(dataset):
    def starts(**options):
        return {name: n[0] for name, _, n in clips(VideoLoader(dataset, frames=3, **options))}

    assert starts(crop="center") == {name: (count - 2) // 2 for name, count in COUNTS.items()}
    assert starts(shuffle=False) == starts(crop="center")
    assert set(starts(start="first").values()) == {0}


def test_frames_and_files_give_the_same_clips_whatever_the_workers(built):
    def epoch(layout, workers):
        return list(clips(VideoLoader(built[layout], 2, 4, 32, seed=3, workers=workers)))

    for ours, theirs in zip(epoch("video", 1), epoch("file", 3), strict=True):
        assert (ours[0], list(ours[2])) == (theirs[0], list(theirs[2]))
        assert samples.distance(ours[1], theirs[1]) < 6


def test_a_clip_has_one_crop_and_one_flip(tmp_path):
    still = {"frames": [np.asarray(samples.picture(1, noise=60))] * 5}
    stills = literal.dataset(
        tmp_path, {"frames": tfds.features.Video((None,) * 3 + (3,))}, [still] * 6
    )
    (batch,) = VideoLoader(stills, frames=5, size=16)
    assert list(batch) == ["video", "video_frames"]
    assert (batch["video"] == batch["video"][:, :1]).all()
    assert len({clip.tobytes() for clip in batch["video"]}) == 6


def test_it_resumes_and_takes_a_transform_of_whole_clips(dataset):
    def loader(**options):
        return VideoLoader(dataset, 2, 4, 16, **options)

    first = loader()
    next(batches := iter(first))
    second = loader(transform=lambda clip, rng: clip[::-1], mean=0, channels_first=True)
    second.load_state_dict(first.state_dict())
    for plain, found in zip(batches, second, strict=True):
        wanted = np.moveaxis(plain["video"][:, ::-1], -1, 1) / 255
        np.testing.assert_allclose(found["video"], wanted, atol=1e-6)
    with pytest.raises(UsageError, match="another stride"):
        loader(stride=2).load_state_dict(first.state_dict())


def test_a_video_without_frames_is_named(tmp_path):
    features = {"frames": tfds.features.Sequence(tfds.features.Image())}
    empty = literal.dataset(tmp_path, features, [{"frames": []}])
    with pytest.raises(shardwright.DatasetError, match="record 0: the video has no frames"):
        list(VideoLoader(empty))
    assert "decode" in throughput.run(empty.path, seconds=0.01).stages


@pytest.mark.parametrize("wrong", [{"frames": 0}, {"stride": 0}, {"start": "last"}, {"size": 0}])
def test_a_wrong_argument_is_named(built, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        VideoLoader(built["video"], **wrong)


def test_single_frames_are_not_a_video(built):
    with pytest.raises(UsageError, match=r"lists of 8-bit frames, which .* lacks"):
        VideoLoader(built["frame"])


def test_the_throughput_stage_uses_it(dataset, monkeypatch):
    used, decode = [], VideoLoader._decode
    monkeypatch.setattr(VideoLoader, "_decode", lambda *given: used.append(1) or decode(*given))
    assert throughput.run(dataset.path, seconds=0.01, size=16).stages["decode"].examples >= 1
    assert used
