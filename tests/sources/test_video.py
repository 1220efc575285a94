import itertools
import json
import tracemalloc

import cv2
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

import shardwright
from shardwright import BuildError
from shardwright.builders.video_sequences import VideoSequences
from shardwright.sources import base
from shardwright.sources.video import records as video_records
from tests.support import records, samples
from tests.support.records import example, video

BOTH = pytest.mark.parametrize("name", ["tfrecord", "avro"])


def build(source, data_dir, **options):
    return samples.build(source, data_dir, VideoSequences, **options)


def expected(number, frames=5):
    context, lists = video(number, frames)
    names = [[name.decode() for name in each] for each in lists["object/name"]]
    return {**context, **lists, "sequence_id": f"chair/batch-{number}", "object/name": names}


def in_order(result, split=None, **options):
    return sorted(samples.examples(result, split, **options), key=lambda each: each["sequence_id"])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectron")
    records.write(folder / "chair_train-00000-of-00002", [example(*video(n)) for n in (0, 1)])
    records.write(folder / "chair_train-00001-of-00002", [example(*video(2))], "GZIP")
    records.write(folder / "chair_test-00000-of-00001", [example(*video(3, 2))], "ZLIB")
    return folder


@BOTH
@pytest.mark.parametrize("layout", ["video", "sequence"])
def test_a_video_is_an_example_with_its_lists(name, layout, shards, tmp_path):
    result = build(shards, tmp_path, config=name, video_layout=layout)
    assert in_order(result) == [expected(n) for n in range(3)]
    assert in_order(result, "test") == [expected(3, 2)]
    decoded = shardwright.open(result.path, "test", decode=True)
    assert [frame.shape for frame in decoded[0]["image/encoded"]] == [(24, 32, 3)] * 2
    tensors = next(iter(decoded.to_tf()))
    assert np.array_equal(tensors["image/encoded"], decoded[0]["image/encoded"])
    assert tensors["point_2d"].to_list() == expected(3, 2)["point_2d"]


def test_stock_tfds_reads_the_default_layout(shards, tmp_path):
    build(shards, tmp_path)
    (found,) = tfds.load("video_sequences", data_dir=tmp_path, split="test")
    assert found["image/encoded"].shape == (2, 24, 32, 3)
    assert found["point_2d"].to_list() == expected(3, 2)["point_2d"]
    assert found["sequence_id"] == b"chair/batch-3"


def test_tensorflow_parses_true_sequence_examples(shards, tmp_path):
    result = build(shards, tmp_path, video_layout="sequence")
    stored = records.read(samples.shard_paths(result.path, "test"))
    context, lists, _ = tf.io.parse_sequence_example(
        stored,
        {"count": tf.io.FixedLenFeature([], tf.int64)},
        {
            "image/encoded": tf.io.FixedLenSequenceFeature([], tf.string),
            "point_2d": tf.io.RaggedFeature(tf.float32),
        },
    )
    assert context["count"].numpy().tolist() == [2]
    assert lists["image/encoded"].numpy().tolist() == [expected(3, 2)["image/encoded"]]
    parse = tf.train.SequenceExample.FromString
    assert parse(stored[0]) == parse(example(*video(3, 2)))
    with pytest.raises(Exception, match=r"shardwright\.open"):
        tfds.builder_from_directory(result.path).as_dataset("test")


@BOTH
def test_a_frame_is_an_example_with_the_context(name, shards, tmp_path):
    result = build(shards, tmp_path, config=name, video_layout="frame")
    whole = expected(3, 2)
    assert samples.examples(result, "test") == [
        {key: value[n] if isinstance(value, list) else value for key, value in whole.items()}
        | {"frame_index": n}
        for n in range(2)
    ]
    assert result.splits["train"]["examples"] == 15


@BOTH
@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({"clip_length": 2}, [[0, 1], [2, 3], [4, 4]]),
        ({"clip_length": 2, "last_clip": "drop"}, [[0, 1], [2, 3]]),
        ({"clip_length": 3, "clip_stride": 2}, [[0, 1, 2], [2, 3, 4]]),
        ({"clip_length": 6}, [[0, 1, 2, 3, 4, 4]]),
    ],
)
def test_clips_have_a_fixed_length(name, options, frames, tmp_path):
    source = records.write(tmp_path / "one", [example(*video(0))])
    result = build(source, tmp_path, config=name, **options)
    found, whole = samples.examples(result), expected(0)
    assert [each["image/id"] for each in found] == frames
    for each, places in zip(found, frames, strict=True):
        assert (each["clip_start"], each["clip_frames"]) == (places[0], len(set(places)))
        for key in ("image/encoded", "point_2d"):
            assert each[key] == [whole[key][place] for place in places]
    if name == "tfrecord":
        assert [each["image/id"] for each in samples.through_tfds(result)] == frames


@pytest.mark.parametrize("packed", [False, True])
def test_folders_of_frames(packed, tmp_path):
    names = [
        f"{top}/frame{n}.jpg"
        for top in ("train/run/a", "train/sit/b", "test/run/c")
        for n in (1, 2, 10)
    ]
    source = samples.write_files(tmp_path / "in", names)
    files = samples.contents(source)
    result = build(samples.archive(tmp_path / "in.zip", files) if packed else source, tmp_path)
    assert in_order(result)[1] == {
        "sequence_id": "train/sit/b",
        "count": 3,
        "image/encoded": [files[name] for name in names[3:6]],
        "image/filename": names[3:6],
        "label": 1,
    }
    assert "gaps" in result.notes[-1]
    assert samples.through_tfds(result, "test")[0]["count"] == 3


def test_a_broken_frame_is_named(tmp_path):
    source = samples.write_files(tmp_path / "in", ["a/0.jpg", "a/1.jpg", "b/0.jpg"])
    (source / "a/1.jpg").write_bytes(samples.jpeg(size=(8, 8)))
    with pytest.raises(BuildError, match=r"in/a: image/encoded\[1\] is \(8, 8\), and the first"):
        build(source, tmp_path)
    (source / "a/1.jpg").write_bytes(samples.jpeg()[:900])
    with pytest.raises(BuildError, match=r"in/a: a/1\.jpg: .*truncated JPEG"):
        build(source, tmp_path)
    result = build(source, tmp_path, on_error="skip")
    assert samples.examples(result) == [
        {
            "sequence_id": "b",
            "count": 1,
            "image/encoded": [samples.jpeg(2)],
            "image/filename": ["b/0.jpg"],
        }
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"point_2d": None}, "it lacks the list 'point_2d'"),
        ({"image/encoded": [samples.jpeg(), None]}, "'image/encoded' is empty or unset at step 1"),
        ({"image/encoded": [b"\xff\xd8\xff"]}, r"image/encoded\[0\]: truncated JPEG"),
        ({"image/id": [0.5]}, "'image/id' is a float_list, not a int64_list at step 0"),
    ],
)
def test_an_odd_record_is_named_with_its_field(change, message, tmp_path):
    context, lists = video(1)
    odd = example(context, {k: v for k, v in (lists | change).items() if v is not None})
    source = records.write(tmp_path / "in/shard-0", [example(*video(0)), odd]).parent
    with pytest.raises(BuildError, match=f"in/shard-0, record 1: {message}"):
        build(source, tmp_path)
    assert samples.examples(build(source, tmp_path, on_error="skip")) == [expected(0)]


def test_an_unset_feature_is_an_empty_list_of_the_same_type(tmp_path):
    context, lists = video(0, 2)
    source = records.write(tmp_path / "in", [example(context, lists | {"point_2d": [None, [1.0]]})])
    result = build(source, tmp_path)
    assert samples.examples(result)[0]["point_2d"] == [[], [1.0]]
    assert "in, record 0, 'point_2d' is empty or unset" in result.notes[0]


def test_a_dataset_is_never_taken_for_its_own_input(tmp_path):
    records.write(tmp_path / "in", [example(*video(0))])
    build(tmp_path, tmp_path / "out", video_layout="sequence")
    with pytest.raises(shardwright.UsageError, match="outside the source"):
        build(tmp_path, tmp_path / "out", video_layout="sequence", overwrite=True)


def test_a_depth_map_keeps_its_bytes(tmp_path):
    depth = samples.encoded(Image.fromarray(np.full((4, 4), 1000, np.uint16)), "PNG")
    source = records.write(tmp_path / "in", [example({}, {"depth": [depth]})])
    assert samples.examples(build(source, tmp_path)) == [{"depth": [depth]}]


def test_a_schema_settles_what_a_sample_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(video_records, "_SCAN_BUDGET", 1)
    source = records.write(tmp_path / "in", [example({"id": n}, {"x": [[1] * n]}) for n in (1, 2)])
    with pytest.raises(BuildError, match="record 1: 'x' has 2 values, not 1 at step 0"):
        build(source, tmp_path)
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"id": "int64", "x": {"list": {"list": "int64"}}}))
    found = samples.examples(build(source, tmp_path, schema=str(schema)))
    assert sorted(each["x"] for each in found) == [[[1]], [[1, 1]]]


def test_damaged_shards_are_named(tmp_path):
    whole = records.write(tmp_path / "in/s-0", [example(*video(n)) for n in range(2)]).read_bytes()
    flipped = whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]
    files = {
        "s-1": whole[:-9],
        "s-2": flipped,
        "s-3": b"x" + whole[1:],
        "notes.tfrecord": b"Some text\n" * 9,
    }
    result = build(samples.write_files(tmp_path / "in", files), tmp_path, on_error="skip")
    assert result.splits["train"]["examples"] == 4
    assert [(source, reason.rpartition(": ")[2]) for source, reason in result.skipped] == [
        ("notes.tfrecord", "the length of its first record fails its checksum"),
        ("s-1", "a record is truncated"),
        ("s-2, record 0", "a record fails its checksum"),
        ("s-3", "the length of its first record fails its checksum"),
    ]


@BOTH
def test_memory_is_a_few_times_the_largest_record(name, shards, tmp_path):
    record = example({"id": 1}, {"blob": [b"\xff" * (1 << 20)] * 40})
    source = records.write(tmp_path / "in", [record] * 4)
    build(shards, tmp_path / "warm-up", config=name)
    tracemalloc.start()
    try:
        build(source, tmp_path, config=name, num_shards=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < {"tfrecord": 2.5, "avro": 4.5}[name] * len(record)


def frames_of(result, split=None):
    return {each["sequence_id"]: each["image/filename"] for each in in_order(result, split)}


def test_an_archive_for_each_video_keeps_its_split_and_class(tmp_path):
    for name in ("train/run/0.tar", "train/sit/v_1.zip", "test/run/v_2.zip"):
        inner = "v_2/" * name.endswith("v_2.zip")
        samples.archive(tmp_path / "in" / name, {f"{inner}{n}.jpg": samples.jpeg() for n in (1, 2)})
    result = build(tmp_path / "in", tmp_path)
    labels = {split: [each["label"] for each in in_order(result, split)] for split in result.splits}
    assert labels == {"train": [0, 1], "test": [0]}


def test_a_video_that_spans_shards_is_one_video(tmp_path):
    shards = {"part-0.tar": ["a/1", "a/2", "b/1"], "part-1.tar": ["a/1", "b/2", "b/10"]}
    for shard, names in shards.items():
        samples.archive(tmp_path / "in" / shard, {f"{n}.jpg": samples.jpeg() for n in names})
    result = build(tmp_path / "in", tmp_path)
    assert "continue in another archive: part-0.tar/b." in result.notes[0]
    assert frames_of(result) == {
        "part-0.tar/a": ["part-0.tar/a/1.jpg", "part-0.tar/a/2.jpg"],
        "part-0.tar/b": ["part-0.tar/b/1.jpg", "part-1.tar/b/2.jpg", "part-1.tar/b/10.jpg"],
        "part-1.tar/a": ["part-1.tar/a/1.jpg"],
    }


def test_the_names_of_frames_give_one_series_in_order(tmp_path):
    videos = {
        "timed": ["0.0", "0.25", "0.5", "10.125"],
        "counted": ["1.9", "1.10", "1.11"],
        "worded": ["1_walk", "2_walk", "3_run"],
    }
    expected = {name: [f"{name}/{n}.jpg" for n in its] for name, its in videos.items()}
    two = [f"two/{series}_{n}.jpg" for series in ("flow", "img") for n in (1, 2)]
    stray = [f"stray/{name}.jpg" for name in ("1", "2", "cover")]
    names = [*itertools.chain(*expected.values()), *two, *stray]
    source = samples.write_files(tmp_path / "in", names)
    result = build(source, tmp_path, on_error="skip")
    assert frames_of(result) == expected
    skipped = dict(result.skipped)
    assert "as in flow_1.jpg and img_1.jpg" in skipped["two"]
    assert "cover.jpg is not numbered like its other frames" in skipped["stray"]
    assert result.notes[0].endswith("in: worded.")


DEPTH = np.arange(12, dtype=np.uint16).reshape(3, 4) * 5001


@pytest.mark.parametrize("options", [{}, {"config": "avro"}, {"clip_length": 2}], ids=str)
def test_16_bit_frames_keep_their_values(options, tmp_path):
    files = {
        "a/0.png": samples.encoded(Image.fromarray(DEPTH), "PNG"),
        "a/1.tif": samples.encoded(Image.fromarray(DEPTH.astype(">u2")), "TIFF"),
    }
    result = build(samples.write_files(tmp_path / "in", files), tmp_path, **options)
    values = [DEPTH[..., None].tolist()] * 2
    assert np.array_equal(samples.examples(result, decode=True)[0]["image/encoded"], values)
    if not options:
        assert samples.through_tfds(result)[0]["image/encoded"] == values


def test_a_frame_that_would_lose_bits_or_pictures_is_named(tmp_path):
    pictures = [samples.picture(n) for n in range(2)]
    files = {
        "a/0.png": samples.encoded(pictures[0], "PNG"),
        "b/0.png": samples.encoded(Image.fromarray(DEPTH), "PNG"),
        "c/0.png": cv2.imencode(".png", np.dstack([DEPTH] * 3))[1].tobytes(),
        "d/0.tif": cv2.imencode(".tif", np.dstack([DEPTH] * 3))[1].tobytes(),
        "e/0.gif": samples.encoded(pictures[0], "GIF", save_all=True, append_images=pictures[1:]),
    }
    result = build(samples.write_files(tmp_path / "in", files), tmp_path, on_error="skip")
    assert [reason.partition(",")[0].partition(";")[0] for _, reason in result.skipped] == [
        "b/0.png: it is 16-bit gray",
        "c/0.png: the PNG has over 8 bits",
        "d/0.tif: the TIFF has over 8 bits",
        "e/0.gif: the GIF holds several pictures",
    ]


def test_options_of_folders_are_not_ignored_for_records(shards, tmp_path):
    with pytest.raises(shardwright.UsageError, match="label_pattern is for folders"):
        build(shards, tmp_path, label_pattern="(.*)_")


def test_a_folder_is_read_a_clip_at_a_time(tmp_path):
    samples.write_files(tmp_path, [f"a/{n}.jpg" for n in range(4)])
    source = VideoSequences(data_dir=tmp_path, clip_length=2).source(str(tmp_path))
    listing = source.list()
    (tmp_path / "a/2.jpg").unlink()
    first = next(base.load_all(source, listing))
    assert first["image/encoded"] == [samples.jpeg(0), samples.jpeg(1)]
