"""External TFRecord and Avro files and stock TFDS datasets: open, index, convert and inspect."""

import gzip
import json
import pickle
import random
import sys

import fastavro
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import shardwright
from shardwright import DatasetError
from shardwright.builders.table import Table
from shardwright.formats.tfrecord import inference
from shardwright.pipelines import cli
from shardwright.readers import external
from shardwright.readers.opening import ResolvedPath
from shardwright.readers.view import view_of
from tests.support import records, samples
from tests.support.records import example, video
from tests.support.table_files import NESTED, avro, lines

ROWS = [{"n": n, "name": b"row %d" % n, "xs": [0.5] * (n % 3), "raw": b"\xff"} for n in range(50)]
READ = [{**row, "name": row["name"].decode()} for row in ROWS]


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        assert cli.main([*map(str, arguments), "--json"]) == status
        out, err = capsys.readouterr()
        return {**json.loads(out), "stderr": err}

    return run


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    class Stock(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = "2.1.0"

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=["a", "b"]),
                "parts": tfds.features.Sequence({"size": np.float64}),
            }
            return self.dataset_info_from_configs(
                features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(8), "extra": self._generate_examples(2)}

        def _generate_examples(self, count):
            for n in range(count):
                yield n, {"image": samples.jpeg(n), "label": n % 2, "parts": {"size": [n / 2]}}

    builder = Stock(data_dir=tmp_path_factory.mktemp("stock"))
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
        builder.download_and_prepare(download_config=config)
    return builder


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_external_records_open_by_position_and_in_order(compression, tmp_path):
    for name, part in {"a-train-0": ROWS[:30], "a-train-1": ROWS[30:], "a-test": ROWS[:1]}.items():
        records.write(tmp_path / name, map(example, part), compression)
    dataset = pickle.loads(pickle.dumps(shardwright.open(tmp_path)))
    assert list(dataset) == READ
    assert [dataset[n] for n in (49, 7, 30)] == [READ[n] for n in (49, 7, 30)]
    assert list(shardwright.open(tmp_path, "test", features=["n"])) == [{"n": 0}]
    assert [int(each["n"]) for each in dataset[28:32].to_tf()] == [28, 29, 30, 31]


def test_a_stock_dataset_opens_with_its_features_and_converts(stock, command, tmp_path):
    dataset = shardwright.open(stock.data_dir)
    assert dataset.class_names == ["a", "b"]
    assert sorted(dataset, key=lambda each: each["parts"][0]["size"]) == [
        {"image": samples.jpeg(n), "label": n % 2, "parts": [{"size": n / 2}]} for n in range(8)
    ]
    path = command("convert", stock.data_dir, "--format=avro", "--data-dir", tmp_path)["path"]
    assert path == str(tmp_path / "stock/avro/2.1.0")
    back = command("convert", path, "--format=tfrecord", "--data-dir", tmp_path)["path"]
    assert list(shardwright.open(back, "all")) == list(shardwright.open(stock.data_dir, "all"))
    info = tfds.builder_from_directory(back).info
    assert (info.supervised_keys, info.features["label"].names) == (("image", "label"), ["a", "b"])
    assert len(command("index", stock.data_dir, "--out", tmp_path / "index")["files"]) == 4
    assert "decode" in command("throughput", stock.data_dir, "--seconds=0.05")["stages"]
    assert command("inspect", stock.data_dir)["duplicates"]["across"][0]["examples"] == 2


def test_a_stock_shard_that_is_truncated_at_a_record_or_missing_is_named(stock, tmp_path):
    first, second = samples.shard_paths(
        samples.write_files(tmp_path, samples.contents(stock.data_dir))
    )
    records.write(first, records.read([first])[:-1])
    second.unlink()
    with pytest.raises(
        DatasetError, match=rf"{first.name}: it has \d records, not.*\n.*{second.name}: missing"
    ):
        shardwright.open(tmp_path)


def test_opening_imports_no_class_that_a_dataset_names(stock, tmp_path):
    files = samples.contents(stock.data_dir)
    files["features.json"] = files["features.json"].replace(
        b"tensorflow_datasets.core.features.image_feature", b"this"
    )
    assert shardwright.open(samples.write_files(tmp_path, files))[0]["image"][:2] == b"\xff\xd8"
    assert "this" not in sys.modules


def test_shards_of_ours_never_pass_for_external_files(pets, tmp_path):
    path = samples.build(pets, tmp_path).path
    with pytest.raises(DatasetError, match=f"Give one of: {path}"):
        shardwright.open(tmp_path)
    (tmp_path / "image_folder/tfrecord/1.0.0/manifest.json").unlink()
    with pytest.raises(DatasetError, match="no finished dataset"):
        shardwright.open(path)


@pytest.mark.parametrize("is_sequence", [False, True])
def test_convert_loses_nothing_of_a_record_on_the_way_through_avro(is_sequence, command, tmp_path):
    turned = samples.encoded(samples.picture().convert("CMYK"))
    made = [
        example(*video(n)) if is_sequence else example({**ROWS[n], "image": turned})
        for n in range(5)
    ]
    source = records.write(tmp_path / "My data.tfrecord", made, "GZIP")
    path = command("convert", source, "--format=avro", "--data-dir", tmp_path, "--num-shards=2")[
        "path"
    ]
    with samples.shard_paths(path)[0].open("rb") as file:
        assert next(fastavro.reader(file))["count" if is_sequence else "n"] == 5 * is_sequence
    back = command("convert", path, "--format=tfrecord", "--data-dir", tmp_path)["path"]
    assert back.endswith("/my_data/tfrecord/1.0.0")
    parse = tf.train.SequenceExample.FromString
    assert list(map(parse, records.read(samples.shard_paths(back)))) == list(map(parse, made))


def test_a_feature_that_a_record_lacks_stays_absent(command, tmp_path):
    made = [
        example({"n": 0, "score": 0.5, "tags": [1, 2]}, {"steps": [1]}),
        example({"n": 1}, {"steps": []}),
        example({"n": 2, "tags": [3]}),
    ]
    path = source = records.write(tmp_path / "gaps.tfrecord", made)
    for name in ("avro", "tfrecord"):
        path = command("convert", path, "--format", name, "--data-dir", tmp_path)["path"]
        dataset = shardwright.open(path)
        assert list(dataset) == list(shardwright.open(source))
        assert [each["steps"] for each in dataset] == [[1], [], None]
        assert [bool(each["score_is_null"]) for each in dataset.to_tf()] == [False, True, True]
    parse = tf.train.SequenceExample.FromString
    found = map(parse, records.read(samples.shard_paths(path)))
    assert [(m.context, dict(m.feature_lists.feature_list)) for m in found] == [
        (m.context, dict(m.feature_lists.feature_list)) for m in map(parse, made)
    ]


def test_stock_tfds_refuses_examples_that_lack_a_feature(command, tmp_path):
    made = [example({"n": 0, "score": 0.5}), example({"n": 1})]
    source = records.write(tmp_path / "gaps.tfrecord", made)
    path = command("convert", source, "--format=tfrecord", "--data-dir", tmp_path)["path"]
    parse = tf.train.Example.FromString
    assert list(map(parse, records.read(samples.shard_paths(path)))) == list(map(parse, made))
    assert [int(each["n"]) for each in shardwright.open(path, features=["n"]).to_tf()] == [0, 1]
    with pytest.raises(Exception, match="lack no feature"):
        tfds.builder_from_directory(path).as_dataset()


def test_convert_keeps_nulls_and_nesting_and_reuses_its_result(command, tmp_path):
    source = samples.write_files(tmp_path, {"t.jsonl": lines(NESTED).encode()}) / "t.jsonl"
    path = samples.build(source, tmp_path, Table).path
    arguments = ["convert", path, "--format=avro", "--compression=snappy", "--data-dir", tmp_path]
    assert list(shardwright.open(command(*arguments)["path"])) == NESTED
    assert command(*arguments)["shards_written"] == 0
    assert (
        "inside"
        in command("convert", path, "--format=tfrecord", "--data-dir", tmp_path, status=2)["error"]
    )


def test_external_avro(command, tmp_path):
    rows = [{"n": n, "s": None if n % 2 else "x"} for n in range(3000)]
    source = tmp_path / "rows.avro"
    source.write_bytes(avro({"n": "long", "s": ["null", "string"]}, rows, sync_interval=999))
    assert shardwright.open(source)[2001] == rows[2001]
    assert command("inspect", source)["nulls"] == {"s": {"train": 1500}}
    assert command("index", source, "--out", tmp_path)["files"][0]["records"] == 3000
    assert "parse" in command("throughput", source, "--seconds=0.05")["stages"]
    path = command("convert", source, "--format=tfrecord", "--data-dir", tmp_path / "out")["path"]
    assert list(shardwright.open(path)) == rows


def test_external_avro_is_decoded_in_batches_to_the_values_of_fastavro(tmp_path, monkeypatch):
    def record(name, /, **members):
        fields = [{"name": key, "type": each} for key, each in members.items()]
        return {"type": "record", "name": name, "fields": fields}

    types = {
        "n": ["int", "null"],
        "day": {"type": "int", "logicalType": "date"},
        "counts": {"type": "map", "values": "double"},
        "parts": {"type": "array", "items": ["null", record("P", name="string", raw="bytes")]},
        "state": {"type": "enum", "name": "E", "symbols": ["on", "off"]},
    }
    rows = [
        {
            **{"n": n if n % 3 else None, "day": n, "counts": {"é": n / 3}, "state": "off"},
            "parts": [{"name": str(n), "raw": b"\xff"}, None][: n % 3],
        }
        for n in range(80)
    ]
    files = {
        "a.avro": avro(types, rows, sync_interval=200),
        "b.avro": avro(types, rows, codec="deflate"),
    }
    source = samples.write_files(tmp_path, files)

    def read(names):
        dataset = shardwright.open(source, features=names)
        in_batches = not isinstance(next(view_of(dataset).read_stored()), dict)
        return in_batches, [list(dataset), dataset[range(159, 0, -2)], dataset[131]]

    choices = [["n", "day", "counts", "parts"], ["parts/raw"], None]
    in_batches, values = zip(*map(read, choices), strict=True)
    assert in_batches == (True, True, False)
    monkeypatch.setattr("shardwright.formats.avro.native.fast_path", None)
    assert [read(names) for names in choices] == [(False, each) for each in values]


@pytest.mark.parametrize("seed", range(12))
def test_inference_from_groups_of_records_equals_that_from_single_ones(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    usual = {"n": 1, "s": "é".encode(), "t": b"a", "x": 0.5, "png": b""}
    png = samples.encoded(samples.picture(0, (2, 2)), "PNG")
    odd = [None, [], [1, 2], b"\1", ["é".encode()[:1], "é".encode()[1:]], png, samples.jpeg()]
    rows = [dict(usual) for _ in range(200)]
    for _ in range(3):
        rows[rng.randrange(40, 200)][rng.choice([*usual, "new"])] = rng.choice(odd)
    del rows[rng.randrange(40, 200)][rng.choice(list(usual))]
    source = records.write(tmp_path / "a.tfrecord", map(example, rows))

    def inferred():
        resolved = ResolvedPath(str(source))
        return resolved.manifest.fields, resolved.notes

    monkeypatch.setattr(inference, "_GROUP_SIZE", 2000)
    from_groups = inferred()
    monkeypatch.setattr(inference, "_GROUP_SIZE", 1)
    assert from_groups == inferred()


def test_a_folder_of_avro_files_opens_as_the_table_builder_reads_it(tmp_path):
    rows = [{"n": n} for n in range(300)]
    files = {
        "train/year=2023/part-0.avro": avro({"n": "int"}, rows, sync_interval=50),
        "train/year=2023/part-1.avro": b"",
        "train/year=2024/a.avro.gz": gzip.compress(
            avro({"n": "long", "s": "string"}, [{"n": 2**40, "s": "x"}], codec="snappy")
        ),
        "test/year=2024/a.avro": avro({"n": "long"}, rows[:2]),
    }
    source = samples.write_files(tmp_path / "in", files)
    dataset = pickle.loads(pickle.dumps(shardwright.open(source)))
    assert list(dataset) == samples.examples(samples.build(source, tmp_path, Table))
    assert dataset[257] == {"n": 257, "year": "2023", "s": None}
    assert dataset[300] == {"n": 2**40, "year": "2024", "s": "x"}
    assert list(shardwright.open(source, "test", features=["n"])) == rows[:2]


def test_a_resolved_path_is_scanned_once_and_only_when_needed(tmp_path, monkeypatch):
    for name, part in {"train.tfrecord": ROWS[:30], "test.tfrecord": ROWS[30:]}.items():
        records.write(tmp_path / name, map(example, part))
    scans, scan = [], external.scan
    monkeypatch.setattr(external, "scan", lambda *given: scans.append(given) or scan(*given))
    resolved = ResolvedPath(tmp_path)
    assert (resolved.is_external, scans) == (True, [])
    assert [*resolved.view("train"), *resolved.view("test")] == READ
    assert len(scans) == 1


def test_a_feature_beyond_the_inference_budget_is_an_error(tmp_path):
    source = records.write(tmp_path / "a.tfrecord", [example({"n": 0}), example({"n": 1, "m": 2})])
    dataset = shardwright.Dataset(ResolvedPath(source, budget=1).view())
    assert dataset[0] == {"n": 0}
    with pytest.raises(DatasetError, match=r"a\.tfrecord, record 1: .*'m'.* not in the inferred"):
        dataset[1]


def test_an_external_file_that_changes_after_opening_is_named(tmp_path):
    source = records.write(tmp_path / "a.tfrecord", map(example, ROWS))
    dataset = shardwright.open(source)
    records.write(source, map(example, ROWS[1:]))
    with pytest.raises(DatasetError, match=r"a\.tfrecord was replaced or removed"):
        dataset[0]


def test_a_missing_list_is_named_and_keeps_its_type(command, tmp_path):
    context, lists = video(1)
    del lists["point_2d"]
    source = records.write(tmp_path / "v.tfrecord", [example(*video(0)), example(context, lists)])
    report = command("inspect", source)
    assert report["record"] == "SequenceExample"
    assert report["features"]["point_2d"] == {"list?": {"list": "float32"}}
    assert any(note.startswith("v.tfrecord, record 1 lacks 'point_2d'") for note in report["notes"])
    assert shardwright.open(source)[1]["point_2d"] is None


def test_index_writes_dalis_lines_and_says_what_one_huge_record_is(command, tmp_path):
    plain = records.write(tmp_path / "a.tfrecord", map(example, ROWS))
    huge = records.write(tmp_path / "video", [example(*video(0, 30))])
    report = command("index", plain, huge, "--out", tmp_path / "out")
    sizes = [len(example(row)) + 16 for row in ROWS]
    expected = "".join(f"{sum(sizes[:n])} {size}\n" for n, size in enumerate(sizes))
    assert (tmp_path / "out/a.tfrecord.idx").read_text() == expected
    assert (tmp_path / "out/video.idx").read_text() == f"0 {huge.stat().st_size}\n"
    assert "holds 1 SequenceExample of 30 frames" in report["stderr"]


def test_what_cannot_be_indexed_or_read_is_named(command, tmp_path):
    zipped = records.write(tmp_path / "z.tfrecord", map(example, ROWS), "GZIP")
    whole = records.write(tmp_path / "a", map(example, ROWS)).read_bytes()
    broken = {
        "text.tfrecord": (
            b"\xff" * 8 + b"just some text",
            "length of its first record fails its checksum",
        ),
        "cut.tfrecord": (whole[:-5], "record 49, at byte"),
        "flip.tfrecord": (whole[:-9] + b"?" + whole[-8:], "record 49: a record fails its checksum"),
    }
    for name, (data, message) in broken.items():
        (tmp_path / name).write_bytes(data)
        for arguments in (
            ["index", "--out", tmp_path / "out"],
            ["inspect"],
            ["convert", "--format=avro", "--data-dir", tmp_path / "out"],
        ):
            error = command(*arguments, tmp_path / name, status=1)["stderr"].rpartition("error: ")[
                2
            ]
            assert name in error
            assert message in error
    assert (
        "shardwright convert"
        in command("index", zipped, "--out", tmp_path / "out", status=1)["stderr"]
    )
    assert command("inspect", zipped)["compression"] == "gzip"
    assert not list((tmp_path / "out").rglob("*.idx"))
