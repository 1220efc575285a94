"""The faults that any build can meet: for each builder and format, locally and on GCS."""

import itertools

import pytest

import shardwright
from shardwright import BuildError, DatasetError, storage
from shardwright.pipelines import verify
from shardwright.pipelines.find_builder import find_builder
from tests.support import inputs, samples
from tests.support.folders import contents, put

QUICK_ON_GCS = {("image_folder", "tfrecord"), ("image_folder", "avro"), ("table", "tfrecord")}


def cases():
    for builder, name in itertools.product(inputs.FILES, ["tfrecord", "avro"]):
        is_quick = name == "tfrecord" or builder == "table"
        yield pytest.param(builder, name, "local", marks=() if is_quick else pytest.mark.slow)
        marks = () if (builder, name) in QUICK_ON_GCS else pytest.mark.slow
        yield pytest.param(builder, name, "gcs", marks=marks)


@pytest.mark.parametrize(("builder", "name", "place"), list(cases()))
def test_resume_change_damage_and_repair(builder, name, place, request, tmp_path, monkeypatch):
    home = str(tmp_path)
    if place == "gcs":
        request.getfixturevalue("gcs")
        home = "gs://bucket"
    files, source, out = inputs.FILES[builder](), f"{home}/in [1]*", f"{home}/out é*"
    target = f"{out}/{builder}/{name}/1.0.0"
    put(source, files)

    def build(source=source, data_dir=out, **how):
        made = find_builder(builder)(data_dir=data_dir, config=name, num_shards=3)
        return made.build(source, progress=False, **how)

    build(samples.write_files(tmp_path / "plain", files), tmp_path / "clean", workers=1)
    clean = samples.contents(tmp_path / "clean")

    with monkeypatch.context() as patch:
        patch.setattr("shardwright.writer.commit.commit", lambda *_: 1 / 0)
        with pytest.raises(shardwright.BuildError, match="ZeroDivisionError"):
            build()
    with pytest.raises(DatasetError, match="no finished dataset"):
        shardwright.open(target)
    receipts = f"{target}.unfinished/receipts"
    storage.write(
        f"{receipts}/{min(storage.get_filesystem(out).names(receipts))}", b'{"shard": {"na'
    )
    assert build().shards_reused == 2
    assert contents(out) == clean
    assert build().shards_written == 0

    put(source, inputs.changed(files))
    with pytest.raises(BuildError, match="--overwrite"):
        build()
    put(source, files)

    stored = contents(target)
    first, second, third = sorted(path for path in stored if path.startswith(builder))
    indexes = sorted(path for path in stored if path.startswith("index/"))
    flipped = bytearray(stored[first])
    flipped[-30] ^= 1
    last_block = int(stored[indexes[1]].splitlines()[-1].split()[0])
    for damage in [
        {first: bytes(flipped)},
        {second: stored[second][:last_block]},
        {third: None},
        {indexes[0]: stored[indexes[1]] + b"0 0\n", indexes[1]: stored[indexes[0]] + b"0 0\n"},
    ]:
        for path, data in damage.items():
            storage.get_filesystem(out).remove(f"{target}/{path}")
            put(target, {path: data} if data is not None else {})
        named = min(damage).removeprefix("index/").rpartition("-of-")[0]
        assert named in "\n".join(verify.run(target).problems)
        with pytest.raises(DatasetError, match=named):
            list(shardwright.open(target))
        result = build(repair=True)
        assert (result.shards_written, result.shards_reused) == (len(damage), 3 - len(damage))
        assert contents(out) == clean
