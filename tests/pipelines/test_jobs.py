"""Every job can be called from Python, returns its result, and prints nothing."""

import pathlib

import pytest

import shardwright
from shardwright.builders.image_folder import ImageFolder
from shardwright.engine.options import BuildOptions
from shardwright.errors import UsageError
from shardwright.pipelines import build, convert, index, statistics, throughput, verify
from shardwright.runners.runner import Runner
from tests.support import records, samples


@pytest.fixture(scope="module")
def built(pets, tmp_path_factory):
    return samples.build(pets, tmp_path_factory.mktemp("built"), num_shards=2).path


@pytest.fixture(autouse=True)
def _prints_nothing(capsys):
    yield
    assert capsys.readouterr() == ("", "")


def test_build_and_its_steps(pets, tmp_path):
    builder = ImageFolder(data_dir=tmp_path)
    fields = build.infer_schema(builder, str(pets)).fields
    assert [field.name for field in fields] == ["image", "label", "filename"]
    assert build.preflight(builder, str(pets), str(tmp_path), BuildOptions()).problems == []
    assert builder.build(pets, progress=False).splits["train"]["examples"] == 60


def test_convert_keeps_the_examples_and_the_description(built, tmp_path):
    result = convert.run(built, "avro", str(tmp_path), num_shards=3, compression="deflate")
    assert (result.path, result.shards_written) == (str(tmp_path / "image_folder/avro/1.0.0"), 6)
    assert list(shardwright.open(result.path)) == list(shardwright.open(built))
    info = pathlib.Path(result.path, "dataset_info.json").read_text()
    assert ImageFolder.__doc__ in info
    assert "supervisedKeys" in info
    assert convert.run(built, "mds", str(tmp_path)).splits["test"]["examples"] == 12


@pytest.mark.parametrize(
    ("format_name", "options", "message"),
    [
        ("avro", {"name": "../up"}, "cannot name a dataset"),
        ("avro", {"decoded": True}, "is for parquet and mds"),
        ("mds", {"num_shards": 2}, "num_shards is not for mds"),
    ],
)
def test_convert_refuses_wrong_options(format_name, options, message, built, tmp_path):
    with pytest.raises(UsageError, match=message):
        convert.run(built, format_name, str(tmp_path / "out"), **options)
    assert not list(tmp_path.iterdir())


def test_verify_gives_the_same_result_on_beam(built):
    wanted = verify.VerifyResult(built, ok=True, shards=4, examples=72, problems=[])
    assert verify.run(built) == verify.run(built, runner=Runner()) == wanted


def test_throughput_here_and_on_beam(built):
    here, on_beam = throughput.run(built, seconds=0.01), throughput.run(built, runner=Runner())
    assert (here.examples, list(here.stages)) == (60, ["raw", "parse", "decode"])
    assert (on_beam.stages["parse"].examples, len(on_beam.per_shard)) == (72, 4)


def test_statistics(built):
    assert statistics.run(built).splits["train"]["shard_examples"] == [30, 30]


def test_index_reports_a_bad_file_and_indexes_the_rest(tmp_path):
    good = records.write(tmp_path / "good", [records.example(*records.video(0))])
    (tmp_path / "cut").write_bytes(good.read_bytes()[:-3])
    failed, indexed = index.run([str(tmp_path / "cut"), str(good)], str(tmp_path / "out")).files
    assert (type(failed), failed.file) == (index.FailedFile, str(tmp_path / "cut"))
    assert (indexed.index_path, indexed.records) == (str(tmp_path / "out/good.idx"), 1)
