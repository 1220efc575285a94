import numpy as np
import pytest

import shardwright
from shardwright import BuildError, UsageError
from shardwright.builders.video_sequences import VideoSequences
from shardwright.sources.video import files
from shardwright.writer.monitor import Activity
from tests.support import movies, samples

VIDEOS = {
    f"{split}/{name}.{kind}": movies.movie(5 + n, kind.lower())
    for n, (split, name, kind) in enumerate(
        [
            ("train", "jump/a", "mp4"),
            ("train", "jump/b", "MOV"),
            ("train", "run/a", "mkv"),
            ("train", "run/b", "webm"),
            ("test", "run/c", "avi"),
        ]
    )
}
ONE = {"a.mp4": movies.movie(10)}


def build(folder, inputs, **options):
    source = samples.write_files(folder / "in", inputs)
    return samples.build(source, folder / "out", VideoSequences, **options)


def numbers(frames):
    return [movies.number_of(samples.pixels(frame)) for frame in frames]


@pytest.mark.parametrize(
    "options",
    [{}, {"video_layout": "sequence"}, {"video_layout": "frame"}, {"clip_length": 4}],
    ids=str,
)
def test_files_give_what_folders_of_their_frames_give(options, tmp_path):
    frames = {
        f"{name}/{number:06}.jpg": samples.encoded(samples.Image.fromarray(movies.picture(number)))
        for n, name in enumerate(VIDEOS)
        for number in range(5 + n)
    }

    def comparable(result, split):
        for example in samples.examples(result, split):
            stored = example["image/encoded"]
            shown = numbers([stored] if isinstance(stored, bytes) else stored)
            yield repr({**example, "image/encoded": shown})

    ours = build(tmp_path / "files", {**VIDEOS, "train/run/a.jpg": samples.jpeg()}, **options)
    wanted = build(tmp_path / "frames", frames, **options)
    for split in ("train", "test"):
        assert sorted(comparable(ours, split)) == sorted(comparable(wanted, split))
    assert "not video files: train/run/a.jpg" in " ".join(ours.notes)


def test_the_rate_the_size_and_the_rotation_apply_and_stock_tfds_reads_them(tmp_path):
    inputs = {"a.mp4": movies.movie(10, turn=(90,))}
    result = build(tmp_path, inputs, frame_rate=4, short_side=24, quality=95, restart_markers=True)
    (video,) = samples.through_tfds(result)
    assert (video["count"], video["image/filename"][1]) == (4, b"a.mp4/000002.jpg")
    pixels = np.array(video["image/encoded"])
    assert list(map(movies.number_of, pixels)) == [0, 2, 5, 7]
    assert samples.distance(pixels[0], np.rot90(movies.picture(0, (32, 24)))) < 12
    assert b"\xff\xdd" in samples.examples(result)[0]["image/encoded"][0]
    with pytest.raises(BuildError, match="overwrite"):
        build(tmp_path, {}, frame_rate=5, short_side=24, quality=95, restart_markers=True)


def test_every_container_is_read_and_typescript_is_not(tmp_path):
    videos = {f"a.{kind}": movies.movie(3, kind) for kind in movies.KINDS}
    result = build(tmp_path, {**videos, "player.ts": b"export const rate = 10;\n"})
    found = {e["sequence_id"]: numbers(e["image/encoded"]) for e in samples.examples(result)}
    assert found == {name: [0, 1, 2] for name in videos}
    assert "player.ts" in " ".join(result.notes)
    with pytest.raises(BuildError, match=r"b\.ts: a web page"):
        build(tmp_path / "other", {**ONE, "b.ts": b"<html>"})


def test_the_layout_file_keeps_the_bytes(tmp_path):
    result = build(tmp_path, VIDEOS, video_layout="file")
    stored = {each["sequence_id"]: each["video"] for each in samples.examples(result, "all")}
    assert stored == VIDEOS
    wanted = {"sequence_id": b"test/run/c.avi", "count": 9, "label": 1}
    assert samples.through_tfds(result, "test") == [{**wanted, "video": VIDEOS["test/run/c.avi"]}]
    decoded = shardwright.open(result.path, "test", decode=True)
    assert list(map(movies.number_of, decoded[0]["video"])) == list(range(9))
    assert np.array_equal(next(iter(decoded.to_tf()))["video"], decoded[0]["video"])


@pytest.mark.parametrize("options", [{"clip_length": 2}, {"video_layout": "file"}], ids=str)
def test_a_bad_file_is_named_and_left_out_whole(options, tmp_path):
    damaged = bytearray(movies.movie(20))
    end = damaged.index(b"moov") - 4
    damaged[end - 60 : end] = b"\xff" * 60
    inputs = {**ONE, "cut.mkv": movies.movie(20, "mkv")[:-200], "late.mp4": bytes(damaged)}
    with pytest.raises(BuildError, match=r"in/(cut\.mkv|late\.mp4): truncated"):
        build(tmp_path, inputs, **options)
    result = build(tmp_path, {}, on_error="skip", **options)
    assert [each.source for each in result.skipped] == ["cut.mkv", "late.mp4"]
    assert {each["sequence_id"] for each in samples.examples(result)} == {"a.mp4"}


def test_videos_come_from_an_archive_a_table_of_labels_or_one_path(tmp_path):
    table = b"file_name,caption\na.mp4,A gray wall\n"
    packed = samples.archive(tmp_path / "in.zip", {"metadata.csv": table, **ONE})
    (video,) = samples.examples(samples.build(packed, tmp_path / "zip", VideoSequences))
    assert (video["caption"], numbers(video["image/encoded"])) == ("A gray wall", [*range(10)])
    alone = samples.write_files(tmp_path, ONE) / "a.mp4"
    (same,) = samples.examples(samples.build(alone, tmp_path / "one", VideoSequences))
    assert same["image/encoded"] == video["image/encoded"]


def test_frames_wait_on_disk_and_only_a_whole_video_has_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SPOOL_MEMORY", 100)
    monkeypatch.setattr(files, "MAX_READ", 3000)
    with pytest.raises(BuildError, match=r"a\.mp4: its frames come to over 2 GB; pass --clip"):
        build(tmp_path, ONE)
    clips = samples.examples(build(tmp_path, {}, clip_length=6, clip_stride=4))
    assert [numbers(clip["image/encoded"]) for clip in clips] == [[*range(6)], [*range(4, 10)]]


@pytest.mark.parametrize("layout", ["video", "file"])
def test_decoding_a_long_video_counts_as_progress(layout, tmp_path, monkeypatch):
    steps, finish = [], Activity.finish
    monkeypatch.setattr(
        Activity, "finish", lambda its, n: steps.append(its.steps) or finish(its, n)
    )
    assert len(samples.examples(build(tmp_path, ONE, video_layout=layout))) == 1
    assert steps[-1] > 10


def test_a_huge_gap_in_time_is_refused_before_it_fills_memory(tmp_path):
    inputs = {"a.webm": movies.movie(2, "webm", times=[0, 10**7])}
    with pytest.raises(BuildError, match="over 10,000,000 frames"):
        build(tmp_path, inputs, frame_rate=100)


def test_shards_are_sized_by_the_frames_and_not_by_the_files(tmp_path):
    video = movies.movie(20, size=(320, 240))
    result = build(tmp_path, {f"{n}.mp4": video for n in range(4)}, shard_size=8 * len(video))
    assert len(samples.shard_paths(result.path)) == 4


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        (ONE, {"frame_rate": 0}, UsageError, "frame_rate must be over 0"),
        (ONE, {"video_layout": "file", "frame_rate": 2}, UsageError, "cannot take frame_rate"),
        (ONE, {"video_layout": "file", "short_side": 8}, UsageError, "cannot take short_side"),
        ({"a/1.jpg": samples.jpeg()}, {"frame_rate": 2}, UsageError, "a source of video files"),
        ({**ONE, "b/1.jpg": samples.jpeg()}, {}, BuildError, "build the two kinds apart"),
    ],
    ids=range(5),
)
def test_what_does_not_fit_is_named(inputs, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        build(tmp_path, inputs, **options)
