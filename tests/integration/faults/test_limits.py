"""Input past a limit is refused quickly, in a process with caps on its memory and its time."""

import gzip
import json
import resource
import struct
import zipfile
import zlib

import pytest

import shardwright
from shardwright import BuildError, DatasetError, UsageError
from shardwright.builders.image_folder import ImageFolder
from shardwright.builders.table import Table
from shardwright.formats.tfrecord import framing
from tests.support import samples

PROGRAM = """
import json, sys
from shardwright import ShardwrightError
from shardwright.pipelines.find_builder import find_builder
for builder, source in json.loads(sys.argv[1]):
    try:
        find_builder(builder)(data_dir="out").build(source, progress=False, workers=1)
    except ShardwrightError as error:
        print(json.dumps(str(error)))
"""


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (40, 40))


def test_input_past_a_limit_is_refused(tmp_path):
    huge = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    png = samples.encoded(samples.picture(), "PNG")
    flac = bytearray(samples.sound())
    flac[21:26] = bytes([flac[21] | 0x0F]) + b"\xff" * 4
    length = struct.pack("<Q", 1 << 40)
    files = {
        "pixels/a/x.png": png[:12] + huge + struct.pack(">I", zlib.crc32(huge)) + png[33:],
        "samples/x.flac": bytes(flac),
        "record.tfrecord": length + framing._masked_crc(length) + b"short",
        "deep.jsonl": b'{"a":' * 100_000 + b"1" + b"}" * 100_000,
        "bomb.csv.gz": gzip.compress(b"0" * (16 << 20)) * 100,
        "large/a/x.jpg": samples.jpeg(),
    }
    samples.write_files(tmp_path, files)
    with (tmp_path / "large/a/x.jpg").open("r+b") as file:
        file.truncate(3 << 30)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as made:
        made.writestr("a/x.jpg", samples.jpeg(), zipfile.ZIP_DEFLATED)
        made.infolist()[0].file_size = 1 << 30
    cases = {
        ("image_folder", "pixels"): "over the limit of 178 megapixels",
        ("image_folder", "large"): "must stay under 2 GB",
        ("image_folder", "bomb.zip"): "expands to over 200 times its size",
        ("audio_folder", "samples"): "over the limit",
        ("video_sequences", "record.tfrecord"): "truncated",
        ("table", "deep.jsonl"): "line 1: its JSON is nested too deeply",
        ("table", "bomb.csv.gz"): "expands to over 200 times its size",
    }
    done = samples.run(
        "python", "-c", PROGRAM, json.dumps(list(cases)), cwd=tmp_path, preexec_fn=cap
    )
    for ((_, source), expected), line in zip(cases.items(), done.stdout.splitlines(), strict=True):
        assert source in line
        assert expected in line


def test_values_nested_past_the_limit_come_back_as_json(tmp_path):
    deep = json.loads('{"a":' * 50 + "1" + "}" * 50)
    source = samples.write_files(tmp_path, {"t.jsonl": json.dumps(deep).encode()}) / "t.jsonl"
    assert samples.examples(samples.build(source, tmp_path, Table, config="avro")) == [deep]


def test_no_name_leads_out_of_the_output_folder(tmp_path):
    home = tmp_path / "a/b/c"
    packed = samples.archive(
        home / "in.tar", {"../../x/1.jpg": samples.jpeg(), "/y/2.jpg": samples.jpeg()}
    )
    assert shardwright.open(samples.build(packed, home / "out").path).class_names == ["x", "y"]
    (home / "t.csv").write_text("../../n,set\nx,../../../up\n")
    with pytest.raises(BuildError, match="cannot name a split"):
        samples.build(home / "t.csv", home / "out", Table, split_column="set")
    samples.build(home / "t.csv", home / "out", Table, label_column="../../n")
    with pytest.raises(UsageError, match="cannot name a dataset"):
        samples.build(packed, home / "out", name="../up")
    written = {path for path in tmp_path.rglob("*") if path.is_file()} - {packed, home / "t.csv"}
    assert all(path.is_relative_to(home / "out") for path in written)


def test_a_dataset_cannot_name_code_or_files_elsewhere(pets, tmp_path, monkeypatch):
    path = tmp_path / samples.build(pets, tmp_path).path
    (tmp_path / "planted.py").write_text("raise SystemExit('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    features = (path / "features.json").read_text()
    (path / "features.json").write_text(
        features.replace("tensorflow_datasets.core.features.text_feature", "planted")
    )
    assert len(shardwright.open(path)) == 60
    for features in (ImageFolder(data_dir=tmp_path).info.features, shardwright.open(path).features):
        assert type(features["filename"]).__module__.startswith("tensorflow_datasets")
    manifest = (path / "manifest.json").read_text()
    (path / "manifest.json").write_text(
        manifest.replace('"image_folder-test', '"../image_folder-test')
    )
    with pytest.raises(DatasetError, match="not the name of a shard"):
        shardwright.open(path)
