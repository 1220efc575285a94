import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.builders.audio_folder import AudioFolder
from shardwright.builders.table import Table
from shardwright.formats.statistics import duplicates
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.formats.statistics.summary import LogHistogram
from shardwright.pipelines import convert, statistics
from shardwright.schema.field import Field
from tests.support import records, samples
from tests.support.samples import jpeg


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_the_statistics_of_images_come_from_the_manifest(name, tmp_path):
    files = {f"train/cat/{n}.jpg": jpeg(n, (40 + n, 30)) for n in range(5)}
    files |= {"train/dog/twin.jpg": jpeg(0, (40, 30)), "train/dog/bad.jpg": b""}
    files |= {"test/dog/leak.jpg": jpeg(4, (44, 30)), "test/dog/own.jpg": jpeg(9, (200, 30))}
    source = samples.write_files(tmp_path / "in", files)
    path = samples.build(source, tmp_path, config=name, num_shards=2, on_error="skip").path
    data = json.loads(samples.run("shardwright", "inspect", path, "--json").stdout)
    assert data["splits"]["test"]["shard_examples"] == [1, 1]
    assert data["classes"]["label"] == [
        {"name": "cat", "examples": {"test": 0, "train": 5}},
        {"name": "dog", "examples": {"test": 2, "train": 1}},
    ]
    width = data["spreads"]["image: width"]
    assert (width["count"], width["min"], width["max"]) == (8, 40, 200)
    assert data["skipped"] == [{"source": "train/dog/bad.jpg", "reason": "empty file"}]
    found = data["duplicates"]
    assert found["within"] == {"test": 0, "train": 1}
    assert found["across"] == [{"splits": ["train", "test"], "examples": 1}]
    assert [sorted(member["name"] for member in group) for group in found["groups"]] == [
        ["test/dog/leak.jpg", "train/cat/4.jpg"],
        ["train/cat/0.jpg", "train/dog/twin.jpg"],
    ]
    assert (
        "LEAK: images of test that are in train too: 1"
        in samples.run("shardwright", "inspect", path).stdout
    )


def test_durations_nulls_and_rows_that_differ_only_in_their_split(tmp_path):
    sounds = {f"{n}.flac": samples.sound(n, seconds=n) for n in (1, 2)}
    path = samples.build(samples.write_files(tmp_path / "in", sounds), tmp_path, AudioFolder).path
    samples.shard_paths(path)[0].unlink()  # It reads no shard.
    assert statistics.run(path).to_dict()["spreads"]["audio: milliseconds"]["total"] == 3000

    (tmp_path / "t.csv").write_text("a,set\n1,train\n,train\n1,test\n2,test\n")
    path = samples.build(tmp_path / "t.csv", tmp_path, Table, split_column="set").path
    data = statistics.run(path).to_dict()
    converted = convert.run(path, "avro", str(tmp_path)).path
    assert statistics.run(converted).duplicates == data["duplicates"]
    assert data["nulls"] == {"a": {"test": 0, "train": 1}}
    assert data["duplicates"]["across"] == [{"splits": ["train", "test"], "examples": 1}]


@given(st.lists(st.integers(0, 10**9), min_size=1), st.lists(st.integers(0, 10**9), min_size=1))
def test_a_joined_histogram_has_the_median_of_the_whole(first, second):
    parts = [
        LogHistogram.of({value: part.count(value) for value in part}) for part in (first, second)
    ]
    histogram = LogHistogram.from_dict(LogHistogram.merge(parts).to_dict())
    whole = sorted(first + second)
    assert (histogram.least, histogram.most, histogram.total) == (whole[0], whole[-1], sum(whole))
    assert histogram.quantile(0.5) == pytest.approx(whole[(len(whole) - 1) // 2], rel=0.025)


def table_of(folder, files, **options):
    samples.write_files(folder, files)
    return statistics.run(samples.build(folder / next(iter(files)), folder, Table, **options).path)


@pytest.mark.parametrize("stated", ["48000,1,5", "16k,1,5"])
def test_a_users_columns_do_not_decide_how_long_a_sound_is(stated, tmp_path):
    rows = "audio,sample_rate,channels,num_samples\n" + f"a.flac,{stated}\n" * 2
    files = {"t.csv": rows.encode(), "a.flac": samples.sound(seconds=2)}
    data = table_of(tmp_path, files, audio_column="audio").to_dict()
    assert data["spreads"]["audio: milliseconds"]["total"] == 4000
    assert data["sounds"] == {"audio": {"FLAC, 16,000 Hz, 1 channel": 2}}


def test_each_encoding_of_audio_is_counted():
    tag = b"ID3\4\0\0\0\0\1\2" + bytes(130)
    stated = {"sample_rate": 16000, "channels": 1, "num_samples": 8000}
    collector = StatisticsCollector([Field("audio", "audio")])
    flac, mp3 = samples.sound(), samples.sound(kind="MP3")
    for data in (flac, tag + flac, mp3, tag + mp3):
        collector.add({"audio": data, **stated})
    expected = {"FLAC, 16,000 Hz, 1 channel": 2, "MP3, 16,000 Hz, 1 channel": 2}
    assert collector.statistics().sounds == {"audio": expected}


def test_a_builders_own_description_of_a_sound_is_not_trusted():
    stated = {"sample_rate": 48000, "channels": 1, "num_samples": 5}
    collector = StatisticsCollector(
        [Field("audio", "audio"), *(Field(name, "int") for name in stated)]
    )
    for _ in range(3):
        collector.add({"audio": samples.sound(seconds=1), **stated})
    assert collector.statistics().spreads["audio: milliseconds"].total == 3000


def test_classes_have_their_names_wherever_the_label_is(tmp_path):
    label = {"label": ["dog", "cat"]}
    schema = {
        "x[]": label,
        "m": {"map": label},
        "r": {"record": {"l": {"list": {"label?": ["cat"]}}}},
    }
    row = {"x[]": "cat", "m": {"a": "cat"}, "r": {"l": ["cat", None]}}
    files = {"t.jsonl": json.dumps(row).encode(), "s.json": json.dumps(schema).encode()}
    classes = table_of(tmp_path, files, schema=str(tmp_path / "s.json")).to_dict()["classes"]
    cat = {"name": "cat", "examples": {"train": 1}}
    assert {name: each[-1] for name, each in classes.items()} == dict.fromkeys(
        ["x[]", "m", "r/l[]"], cat
    )


def test_external_files_have_the_balance_of_a_number_named_label(tmp_path):
    path = records.write(tmp_path / "a", [records.example({"label": n}) for n in (-1, 1, 1)])
    assert statistics.run(str(path)).to_dict()["classes"]["label"] == [
        {"name": "-1", "examples": {"train": 1}},
        {"name": "1", "examples": {"train": 2}},
    ]


def test_maps_are_equal_in_any_order():
    collector = StatisticsCollector([Field("m", "map", children=(Field("m", "int"),))])
    for entries in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}):
        assert list(collector.add({"m": entries})["m"]) == list(entries)
    assert duplicates.find({"train": bytes(collector.fingerprints)})["within"] == {"train": 1}


def test_an_example_in_three_splits_leaks_once_into_each():
    one, two = b"1" * 8, b"2" * 8
    found = duplicates.find({"test": one + two, "train": one, "val": one + two})
    assert [each["examples"] for each in found["across"]] == [1, 1, 2]
    assert found["leaked"] == 3


def test_the_text_keeps_a_name_on_its_line_and_says_what_it_leaves_out(tmp_path, command):
    files = {f"train/a/{n}.jpg": b"" for n in range(12)}
    files |= {"train/a/x\nLEAK.jpg": jpeg(), "train/a/y.jpg": jpeg(), "test/a/z.jpg": jpeg(1)}
    path = samples.build(
        samples.write_files(tmp_path / "in", files), tmp_path, on_error="skip"
    ).path
    lines = command("inspect", path).out.splitlines()
    assert not [line for line in lines if line.startswith("LEAK")]
    assert "  and 2 more; --json has them all" in lines
    assert [["label", "train", "test"], ["a", "2", "1"]] in map(
        list, itertools.pairwise(map(str.split, lines))
    )
    plain = records.write(tmp_path / "plain", [records.example({"n": 1})])
    assert "Skipped" not in command("inspect", plain).out  # External files do not record that.


def test_media_with_a_broken_header_gets_a_note(tmp_path):
    rows = [records.example({"image": data}) for data in (jpeg(), jpeg(1), jpeg()[:8])]
    data = statistics.run(str(records.write(tmp_path / "a", rows))).to_dict()
    assert data["notes"][-1] == "image: 1 of 3 have a broken header and count only in bytes"
