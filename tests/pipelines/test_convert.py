"""The exports of the convert job. tests/integration/peers reads them with the real libraries."""

import json
import pathlib

import numpy as np
import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import storage
from shardwright.engine.options import BuildOptions
from shardwright.errors import BuildError, UsageError
from shardwright.formats import export as exports
from shardwright.pipelines import cli
from shardwright.pipelines.convert import export
from tests.support import records, samples
from tests.support.cloud import workers

each_format = pytest.mark.parametrize("name", exports.NAMES)


@pytest.fixture(scope="module")
def built(pets, tmp_path_factory):
    return samples.build(pets, tmp_path_factory.mktemp("source"), num_shards=3).path


def exported(path, format_name, data_dir, **options):
    how = {name: options.pop(name) for name in BuildOptions.names() & options.keys()}
    return export(path, format_name, str(data_dir), BuildOptions(**how), **options).to_dict()


@pytest.mark.parametrize("decoded", [False, True])
def test_parquet_holds_every_split_in_order_with_its_classes(decoded, built, tmp_path):
    report = exported(built, "parquet", tmp_path, decoded=decoded, file_size="100KB")
    assert report["path"] == str(tmp_path / "image_folder/parquet/1.0.0")
    for split in ("train", "test"):
        table = pq.read_table(f"{report['path']}/{split}")
        assert report["splits"][split]["examples"] == len(table)
        source = shardwright.open(built, split, decode=decoded)
        for row, example in zip(table.to_pylist(), source, strict=True):
            image, stored = example.pop("image"), row.pop("image")
            assert row == example
            if decoded:
                pixels = np.frombuffer(stored["data"], np.uint8).reshape(stored["shape"])
                assert np.array_equal(pixels, image)
            else:
                assert stored["bytes"] == image
    features = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
    assert features["label"]["names"] == samples.CLASSES


def test_each_parquet_export_has_a_card_of_its_own(built, tmp_path):
    """Hugging Face caches by the card. tests/integration/peers shows what a shared one would do."""
    cards = set()
    for split, decoded in [("train[:2]", False), ("train[2:4]", False), ("train[:2]", True)]:
        options = {"splits": {"train": split}, "decoded": decoded, "overwrite": True}
        path = exported(built, "parquet", tmp_path, **options)["path"]
        cards.add(storage.read(f"{path}/README.md"))
    assert len(cards) == 3


def test_a_feature_that_only_a_late_record_has_is_exported(tmp_path, monkeypatch, command):
    monkeypatch.setattr(
        "shardwright.readers.opening._INFERENCE_BUDGET", 1
    )  # What `open` would sample.
    rows = [{"blob": bytes(1 << 20)}] * 9 + [{"blob": b"", "late": 7}]
    source = records.write(tmp_path / "old.tfrecord", map(records.example, rows))
    done = command("convert", source, "--format=parquet", "--data-dir", tmp_path, "--json")
    path = json.loads(done.out)["path"]
    assert pq.read_table(f"{path}/train")["late"].to_pylist() == [None] * 9 + [7]
    assert "late" in done.err


@each_format
@pytest.mark.parametrize("limit", [9_000, 13_001, 30_000])
def test_no_file_passes_the_limit_and_files_are_well_filled(name, limit, built, tmp_path):
    report = exported(built, name, tmp_path, file_size=limit)
    sizes = [path.stat().st_size for path in tmp_path.rglob(f"train/*.{name}")]
    assert limit / 2 < np.mean(sizes) <= max(sizes) <= limit
    assert report["splits"]["train"] == {"examples": 60, "shards": len(sizes), "bytes": sum(sizes)}


@each_format
def test_an_example_over_the_limit_is_named_and_nothing_is_left(name, built, tmp_path):
    with pytest.raises(BuildError, match=r"record 0 \(t\w+/.*jpg\): it alone needs a file of"):
        exported(built, name, tmp_path, decoded=True, file_size="10KB")
    assert not samples.contents(tmp_path)


@each_format
def test_a_rerun_keeps_replaces_or_refuses(name, built, tmp_path):
    first = exported(built, name, tmp_path)
    before = samples.contents(tmp_path)
    assert exported(built, name, tmp_path) == {**first, "shards_written": 0, "shards_reused": 6}
    with pytest.raises(BuildError, match=r"differs in: decoded\. Pass --overwrite"):
        exported(built, name, tmp_path, decoded=True)
    with pytest.raises(BuildError, match="it alone needs"):
        exported(built, name, tmp_path, file_size=1000, overwrite=True)
    assert samples.contents(tmp_path) == before
    exported(built, name, tmp_path, file_size="20KB", overwrite=True)
    next(tmp_path.rglob(f"train/*.{name}")).unlink()
    with pytest.raises(BuildError, match="is damaged"):
        exported(built, name, tmp_path, file_size="20KB")
    exported(built, name, tmp_path, workers=1, overwrite=True)
    assert samples.contents(tmp_path) == before


def test_other_files_are_never_replaced_and_a_name_stays_inside(built, tmp_path):
    samples.write_files(tmp_path, {"mine/mds/1.0.0/notes.txt": b"keep"})
    with pytest.raises(BuildError, match="holds files, but no readable export"):
        exported(built, "mds", tmp_path, name="mine", overwrite=True)
    with pytest.raises(UsageError, match="cannot name a folder"):
        exported(built, "mds", tmp_path, name="../mine")
    assert samples.contents(tmp_path) == {"mine/mds/1.0.0/notes.txt": b"keep"}


@each_format
def test_a_damaged_source_is_named(name, pets, tmp_path):
    path = samples.build(pets, tmp_path / "in", num_shards=2).path
    shard = samples.shard_paths(path)[1]
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(BuildError, match=r"00001-of-00002, record \d+"):
        exported(path, name, tmp_path / "out")
    assert not samples.contents(tmp_path / "out")


def test_the_advice_for_a_bad_external_file_works(pets, tmp_path, capsys):
    good, bad = samples.shard_paths(samples.build(pets, tmp_path / "built", num_shards=2).path)[:2]
    files = {"a.tfrecord": good.read_bytes(), "b.tfrecord": bad.read_bytes()[:-1]}
    source = samples.write_files(tmp_path / "in", files)
    command = ["convert", str(source), "--format=avro", f"--data-dir={tmp_path / 'out'}"]
    assert cli.main(command) == 1
    assert "--on-error skip" in capsys.readouterr().err
    assert cli.main([*command, "--on-error=skip"]) == 0
    assert "b.tfrecord" in capsys.readouterr().out


def test_on_gcs_an_interrupted_commit_is_completed_by_a_rerun(gcs, built, tmp_path, monkeypatch):
    write = storage.write

    def cut(path, data):
        if path.endswith("index.json"):
            raise OSError("cut off")
        write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write", cut)
        with pytest.raises(OSError, match="cut off"):
            exported(built, "mds", "gs://bucket/out")
    files = storage.get_filesystem("gs://bucket")
    assert exports.FILE_NAME not in files.names("gs://bucket/out/image_folder/mds/1.0.0")
    exported(built, "mds", "gs://bucket/out")
    exported(built, "mds", tmp_path)
    stored = [entry.path for entry in files.walk("gs://bucket/out", lambda name: False)]
    found = {path: storage.read(f"gs://bucket/out/{path}") for path in stored}
    assert found == samples.contents(tmp_path)


@pytest.mark.slow
def test_workers_that_have_only_the_wheel_write_the_same_bytes(built, wheel_python, tmp_path):
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner
    from apache_beam.transforms.environments import ExternalEnvironment

    with workers.pool(wheel_python) as pool:
        runner = FnApiRunner(ExternalEnvironment(pool))
        exported(built, "parquet", tmp_path / "remote", beam_runner=runner, workers=1)
    exported(built, "parquet", tmp_path / "local")
    assert samples.contents(tmp_path / "remote") == samples.contents(tmp_path / "local")
    assert list(pathlib.Path(wheel_python).parents[1].rglob("loader_benchmark/loaders/serve.py"))
