"""Real DALI, on the CPU. In a process of its own, since it and TensorFlow each bring a protobuf."""

import importlib.util
import json
import types

import numpy as np
import pytest

import shardwright
from shardwright import UsageError, dali
from shardwright.builders.image_folder import ImageFolder
from shardwright.builders.video_sequences import VideoSequences
from shardwright.pipelines.find_builder import find_builder
from tests.support import records, samples
from tests.support.records import example, video

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("nvidia"), reason="DALI runs on Linux only"
)

START = """
import json, sys
from nvidia.dali import fn, pipeline_def
import shardwright, shardwright.dali

def run(define, batch_size):
    pipeline = pipeline_def(define)(batch_size=batch_size, num_threads=1, device_id=None)
    return pipeline

def rows(outputs):
    return [[each.at(n).tolist() for each in outputs] for n in range(len(outputs[0]))]
"""
IMAGES = """
def define():
    arguments = shardwright.dali.tfrecord_arguments(sys.argv[1], index_dir=sys.argv[2])
    example = fn.readers.tfrecord(**arguments)
    return example["image"], example["label"], fn.shapes(fn.decoders.image(example["image"]))
print(json.dumps(rows(run(define, 60).run())))
"""
CLIPS = """
def define():
    clip = fn.readers.tfrecord(**shardwright.dali.tfrecord_arguments(sys.argv[1]))
    frames = fn.stack(*[fn.decoders.image(clip[f"image/encoded/{n}"]) for n in range(2)])
    return frames, clip["image/id"], clip["point_2d/ragged_flat_values"], clip["count"]
print(json.dumps(rows(run(define, 3).run())))
"""
KEYS = """
arguments = shardwright.dali.tfrecord_arguments(sys.argv[1], index_dir=sys.argv[2])
print(json.dumps(list(arguments["features"])))
"""
SEQUENCES = """
def epochs(shard_id):
    def define():
        dataset = shardwright.open(sys.argv[1])
        source = shardwright.dali.SequenceSource(dataset, 2, 3, shard_id=shard_id, num_shards=2)
        clip = source.outputs()
        frames = fn.stack(*map(fn.decoders.image, clip["image/encoded"]))
        return clip["sequence_id"], clip["image/id"], frames, *clip["point_2d"]
    pipeline = run(define, 2)
    for _ in range(2):
        found = []
        try:
            while True:
                found += rows(pipeline.run())
        except StopIteration:
            pipeline.reset()
        yield found
print(json.dumps([first + second for first, second in zip(epochs(0), epochs(1))]))
"""


def run(program, *arguments):
    return json.loads(samples.run("python", "-c", START + program, *arguments).stdout)


def test_dali_reads_our_shards_and_indexed_plain_files(pets, tmp_path):
    path = samples.build(pets, tmp_path, num_shards=12).path
    expected = [
        [list(each["image"]), each["label"], list(samples.pixels(each["image"]).shape)]
        for each in shardwright.open(path)
    ]
    assert run(IMAGES, path, "") == expected
    plain = records.write(tmp_path / "plain", records.read(samples.shard_paths(path)))
    samples.run("shardwright", "index", plain, "--out", tmp_path / "index")
    assert run(IMAGES, plain, tmp_path / "index") == expected


@pytest.mark.slow
def test_dali_reads_an_updated_dataset_and_a_list_of_datasets(tmp_path):
    source = samples.image_folder(tmp_path / "in", train=10)
    first = samples.build(source, tmp_path, num_shards=3).path
    next(source.rglob("*.jpg")).unlink()
    samples.write_files(source, {"train/ant/0.jpg": samples.jpeg(99)})
    builder = ImageFolder(data_dir=tmp_path, num_shards=3)
    second = builder.build(source, update=True, version="1.1.0", progress=False).path
    program = IMAGES.replace("sys.argv[1], index_dir=sys.argv[2]", "sys.argv[1:]")
    expected = [[list(each["image"]), each["label"]] for each in shardwright.open([second, first])]
    assert [row[:2] for row in run(program, second, first)] == expected


def test_a_feature_that_a_plain_record_lacks_is_never_read(tmp_path):
    both = [example({"a": 1, "b": 5, "c": b"x"}), example({"a": 2})]
    plain = records.write(tmp_path / "plain", both)
    first, second = (len(each) + 16 for each in both)
    (tmp_path / "plain.idx").write_text(f"0 {first}\n{first} {second}\n")
    assert run(KEYS, plain, tmp_path) == ["a"]
    with pytest.raises(UsageError, match="'b', which some records"):
        dali.tfrecord_arguments(plain, features=["a", "b"], index_dir=tmp_path)


def test_a_list_of_the_context_is_never_cut_like_frames(tmp_path):
    source = records.write(tmp_path / "in", [example({"tags": [7, 8, 9]}, {"a": [1], "b": [1, 2]})])
    batch = types.SimpleNamespace(epoch_idx=0, iteration=0)

    def clip(*features):
        outputs = dali.SequenceSource(shardwright.open(source, features=features), 1, 2)(batch)
        return sorted(each.tolist() for (each,) in outputs)

    assert clip("tags", "b") == [[1, 2], [7, 8, 9]]
    with pytest.raises(UsageError, match="per-frame list"):
        clip("tags")
    with pytest.raises(shardwright.DatasetError, match=r"record 0: .*'a': 1, 'b': 2"):
        clip("a", "b")


def test_dali_reads_clips(tmp_path):
    source = records.write(tmp_path / "in", [example(*video(0))])
    path = samples.build(source, tmp_path, VideoSequences, clip_length=2).path
    for found, clip in zip(run(CLIPS, path), shardwright.open(path, decode=True), strict=True):
        assert samples.distance(found[0], clip["image/encoded"]) < 3
        assert found[1:] == [clip["image/id"], [v for frame in clip["point_2d"] for v in frame], 5]


def test_sequence_examples_come_once_in_each_epoch_over_all_shards(tmp_path):
    lengths = [2, 3, 9, 9, 9, 9, 9]
    source = records.write(tmp_path / "in", [example(*video(*each)) for each in enumerate(lengths)])
    first, second = run(SEQUENCES, source)
    for epoch in (first, second):
        numbers = [int(bytes(name).rpartition(b"-")[2]) for name, *_ in epoch]
        assert sorted(numbers) == list(range(7))
        for number, (_, places, frames, points, counts) in zip(numbers, epoch, strict=True):
            lists = video(number, lengths[number])[1]
            assert places == [min(places[0] + n, lengths[number] - 1) for n in range(3)]
            pixels = np.array([samples.pixels(lists["image/encoded"][place]) for place in places])
            assert samples.distance(frames, pixels) < 3
            assert points == [value for place in places for value in lists["point_2d"][place]]
            assert counts == [len(lists["point_2d"][place]) for place in places]
    assert [each[:2] for each in first] != [each[:2] for each in second]


def test_what_dali_cannot_read_is_refused(pets, tmp_path):
    with pytest.raises(UsageError, match="uncompressed TFRecord"):
        dali.tfrecord_arguments(samples.build(pets, tmp_path, config="avro").path)
    with pytest.raises(UsageError, match="whole shards"):
        dali.tfrecord_arguments(samples.build(pets, tmp_path).path, "train[:5]")


def test_a_list_of_float64_is_refused_for_its_type(tmp_path):
    source = samples.write_files(tmp_path / "in", {"rows.jsonl": b'{"x": [0.1, 0.2]}\n'})
    path = samples.build(source, tmp_path, find_builder("table")).path
    program = "shardwright.dali.tfrecord_arguments(sys.argv[1], features=['x'])"
    refusal = f"try:\n    {program}\nexcept ValueError as error:\n    print(json.dumps(str(error)))"
    assert "'x', a list of float64" in run(refusal, path)
