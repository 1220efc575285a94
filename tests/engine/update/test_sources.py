"""Updates of datasets that are built from a source, each held against a fresh build."""

import os
import pathlib
import random
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError, UsageError, storage
from shardwright.pipelines import statistics, verify
from shardwright.storage.input_file import InputFile
from shardwright.writer import stamps
from tests.support import commands, inputs, samples
from tests.support.folders import contents, put
from tests.support.source_updates import assert_like_fresh, build, counts, photo


def inodes(path):
    return {each.stat().st_ino for each in pathlib.Path(path).glob("*-of-*")}


@pytest.fixture
def photos(tmp_path):
    files = {f"{'cat' if n % 2 else 'dog'}/{n}.jpg": photo(n) for n in range(12)}
    return samples.write_files(tmp_path / "in", files)


def any_photo(chance):
    name = f"{chance.choice('mbzac')}/{chance.randrange(12)}.jpg"
    bitmap = samples.encoded(samples.picture(chance.randrange(10**6), (8, 8)), "TIFF")
    return name, chance.choice([photo(chance.randrange(10**6))] * 6 + [b"not a photo", bitmap])


def any_table(chance):
    rows = [
        f"{chance.randrange(30)},{chance.choice('mbzac') * 2},0.{chance.randrange(1, 9)}\n"
        for _ in range(chance.randint(8, 30))
    ]
    tag = f"5,{chance.choice('abcdefgh')},0.5\n"
    return f"{chance.randrange(20)}.csv", ("n,kind,x\n" + tag + "".join(rows)).encode()


def any_text(chance):
    lines = (f"line {chance.randrange(60)}\n" for _ in range(chance.randint(8, 20)))
    return f"{chance.randrange(20)}.txt", "".join(lines).encode()


SPLITS = {"split_fractions": "train=0.6,test=0.4"}
BY_KEY = {**SPLITS, "split_key": "n"}
TRIALS = {
    "photos": ("image_folder", any_photo, {"on_error": "skip", "shard_size": 2500, **SPLITS}),
    "sample": ("image_folder", any_photo, {"on_error": "skip", "max_examples_per_split": 9}),
    "rows": ("table", any_table, {"label_column": ["kind"], "num_shards": 4, **BY_KEY}),
    "shuffled": ("table", any_table, {"label_column": ["kind"], "shuffle": True}),
    "lines": ("text", any_text, {"num_shards": 3, **SPLITS}),
}


@pytest.mark.parametrize(
    ("trial", "seed"),
    [
        *((trial, seed) for seed, trial in enumerate(TRIALS) if trial not in ("sample", "lines")),
        *(pytest.param(t, seed, marks=pytest.mark.soak) for t in TRIALS for seed in range(10, 22)),
    ],
)
def test_random_changes_give_the_examples_of_a_fresh_build(trial, seed, tmp_path):
    (builder, any_file, options), chance = TRIALS[trial], random.Random(seed)
    name, compression = chance.choice(samples.LAYOUTS)
    options = {**options, "config": name, "compression": compression}
    files = dict(any_file(chance) for _ in range(24 if builder == "image_folder" else 6))
    source = samples.write_files(tmp_path / "in", files)
    result = build(builder, source, tmp_path / "out", **options)
    for step in range(1, 3 if seed < 10 else 4):
        before, classes = dict(files), shardwright.open(result.path).class_names
        for gone in chance.sample(sorted(files), chance.randrange(3)):
            del files[gone]
        files.update(any_file(chance) for _ in range(chance.randint(1, 4)))
        files[chance.choice(sorted(files))] = any_file(chance)[1]
        shutil.rmtree(source)
        samples.write_files(source, files)
        has_ledger = chance.random() < 0.7
        if not has_ledger:
            pathlib.Path(result.path, ".ledger").unlink()
        result = build(
            builder, source, tmp_path / "out", update=True, version=f"1.{step}.0", **options
        )
        assert_like_fresh(result, builder, source, tmp_path, **options)
        assert shardwright.open(result.path).class_names[: len(classes)] == classes
        if has_ledger and trial != "sample":
            changed = sum(files[each] != before[each] for each in files.keys() & before.keys())
            assert result.changes == counts(
                len(files.keys() - before), len(before.keys() - files), changed
            )
        again = build(builder, source, tmp_path / "out", version=f"1.{step}.0", **options)
        assert again.shards_written == 0


@pytest.mark.parametrize("builder", inputs.FILES)
def test_every_builder_rewrites_only_the_shard_of_a_changed_input(builder, tmp_path):
    files, out = inputs.FILES[builder](), tmp_path / "out"
    source = samples.write_files(tmp_path / "in", files)
    before = inodes(build(builder, source, out, num_shards=3).path)
    samples.write_files(source, inputs.changed(files))
    result = build(builder, source, out, num_shards=3, update=True)
    assert (result.changes, result.shards_reused) == (counts(changed=1), 2)
    assert len(before & inodes(result.path)) >= 2
    assert_like_fresh(result, builder, source, tmp_path, num_shards=3)


def test_a_new_version_shares_shards_keeps_class_numbers_and_outlives_its_parent(photos, tmp_path):
    out = tmp_path / "out"
    first = build("image_folder", photos, out, num_shards=4)
    before = samples.contents(first.path)
    samples.write_files(photos, {"ant/0.jpg": photo(50)})
    (photos / "cat/1.jpg").unlink()
    command = "build image_folder . --num-shards 4 --update --version 1.1.0"
    planned = commands.run(f"{command} --dry-run", photos, out)
    assert (planned["changes"], planned["committed"]) == (counts(1, 1), False)
    assert os.listdir(out / "image_folder/tfrecord") == ["1.0.0"]
    report = commands.run(command, photos, out)
    path = report["path"]
    assert (report["changes"], report["shards_written"]) == (counts(1, 1), 2)
    assert any("For a takedown, delete them" in note for note in report["notes"])
    assert samples.contents(first.path) == before
    assert len(inodes(first.path) & inodes(path)) == 3
    assert statistics.run(path).history == [
        {"version": "1.1.0", "parent": "1.0.0", "appended": 1, **counts(1, 1)}
    ]
    shutil.rmtree(first.path)
    assert verify.run(path).ok
    stock = tfds.builder_from_directory(path)
    assert (str(stock.version), stock.info.features["label"].names) == (
        "1.1.0",
        ["cat", "dog", "ant"],
    )
    found = {e["filename"].numpy().decode(): int(e["label"]) for e in stock.as_dataset("train")}
    assert found == {e["filename"]: e["label"] for e in shardwright.open(path)}
    assert (len(found), found["ant/0.jpg"], found["cat/3.jpg"]) == (12, 2, 0)


def test_a_class_that_has_gone_keeps_its_number(photos, tmp_path):
    build("image_folder", photos, tmp_path / "out")
    (photos / "cat").rename(photos / "lion")
    result = build("image_folder", photos, tmp_path / "out", update=True)
    assert result.changes == counts(6, 6)
    assert tfds.builder_from_directory(result.path).info.features["label"].names == [
        "cat",
        "dog",
        "lion",
    ]
    assert_like_fresh(result, "image_folder", photos, tmp_path)


def test_reruns_after_an_update(photos, tmp_path):
    def run(**how):
        return build("image_folder", photos, tmp_path / "out", num_shards=3, **how)

    assert run(update=True).changes == counts(12)
    samples.write_files(photos, {f"cat/new{n}.jpg": photo(50 + n) for n in range(6)})
    with pytest.raises(BuildError, match="--update applies the changes"):
        run()
    result = run(update=True)
    assert "33% of the examples together at the end" in result.notes[-1]
    stored = samples.contents(result.path)
    assert (run().shards_written, run(update=True).changes) == (0, counts())
    assert samples.contents(result.path) == stored

    shard = samples.shard_paths(result.path)[0]
    shard.write_bytes(shard.read_bytes()[:99] + b"xx" + shard.read_bytes()[101:])
    with pytest.raises(BuildError, match=r"is damaged .* --repair"):
        run()
    assert run(repair=True).shards_written == 1
    samples.shard_paths(result.path)[0].unlink()
    assert_like_fresh(run(update=True), "image_folder", photos, tmp_path, num_shards=3)

    (photos / "cat/1.jpg").unlink()
    with pytest.raises(BuildError, match=r"0 added, 1 removed, 0 changed.*--update"):
        run()
    fresh = build("image_folder", photos, tmp_path / "even", num_shards=3)
    assert samples.contents(run(overwrite=True).path) == samples.contents(fresh.path)


def test_what_cannot_be_applied_is_refused_by_name(tmp_path):
    source = samples.write_files(tmp_path / "in", {"a.csv": b"n,x\n1,2\n"})
    path = build("table", source, tmp_path / "out").path
    before = samples.contents(path)
    for table, options, message in [
        (b"n,x\n3,4\n", {"num_shards": 2}, "num_shards was None and is now 2"),
        (b"n,x\n3,4\n", {"shuffle": True}, "shuffle was False and is now True"),
        (b"n,x\n3,four\n", {}, "the feature 'x' was int.* and is now (text|str)"),
    ]:
        (source / "b.csv").write_bytes(table)
        with pytest.raises(BuildError, match=f"{message}.*--overwrite"):
            build("table", source, tmp_path / "out", update=True, **options)
    for how in ({"version": "../1"}, {"overwrite": True}):
        with pytest.raises(UsageError):
            build("table", source, tmp_path / "out", update=True, **how)
    assert samples.contents(path) == before


@pytest.mark.parametrize(("name", "has_ledger"), [("tfrecord", True), ("avro", False)])
def test_a_column_can_get_its_first_null(name, has_ledger, tmp_path):
    options = {"config": name, "label_column": ["kind"]}
    source = samples.write_files(tmp_path / "in", {"a.csv": b"kind,x\nb,2\n"})
    path = build("table", source, tmp_path / "out", **options).path
    if not has_ledger:
        pathlib.Path(path, ".ledger").unlink()
    (source / "b.csv").write_bytes(b"kind,x\na,\n")
    result = build("table", source, tmp_path / "out", update=True, **options)
    assert result.changes == (counts(added=1) if has_ledger else counts(changed=2))
    assert result.shards_reused == 0
    assert samples.examples(result) == [{"kind": 0, "x": 2}, {"kind": 1, "x": None}]
    assert verify.run(result.path).ok


def test_a_column_whose_last_null_has_gone_stays_nullable(tmp_path):
    source = samples.write_files(tmp_path / "in", {"a.csv": b"n,x\n1,\n2,3\n"})
    build("table", source, tmp_path / "out")
    (source / "a.csv").write_bytes(b"n,x\n1,7\n")
    result = build("table", source, tmp_path / "out", update=True)
    assert samples.examples(result) == [{"n": 1, "x": 7}]
    assert samples.through_tfds(result) == [{"n": 1, "x": 7, "x_is_null": False}]


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_a_rewritten_shard_keeps_values_of_every_type(name, tmp_path):
    columns = {
        "small": pa.array([1, None, -3], pa.int8()),
        "large": pa.array([2**64 - 1, 0, None], pa.uint64()),
        "single": pa.array([0.1, float("nan"), None], pa.float32()),
        "double": [0.1, None, float("inf")],
        "text": ["", None, "é"],
        "blob": [b"\xff", b"", None],
        "flag": [True, None, False],
        "time": pa.array([1, None, 3], pa.timestamp("ns", "UTC")),
        "list": [[0.5], [], None],
        "lists": [[["a"], []], [], [["b"]]],
    }
    (source := tmp_path / "in").mkdir()
    options = {"config": name, "label_column": ["kind"]}
    for number, kind in enumerate("bcda"):
        table = pa.table(columns | {"kind": [kind, None, "c"]})
        pq.write_table(table, source / f"{number}.parquet")
        if kind == "d":
            build("table", source, tmp_path / "out", **options)
    (source / "1.parquet").unlink()
    result = build("table", source, tmp_path / "out", update=True, **options)
    assert shardwright.open(result.path).class_names == list("bcda")
    assert_like_fresh(result, "table", source, tmp_path, **options)


class Numbered(shardwright.Builder, skip_registration=True):
    """Each file holds numbers of classes, which a file beside the source names."""

    def items(self, root):
        self.names = pathlib.Path(root).with_name("names").read_text().split()
        return shardwright.find_files(root)

    def features(self, listing):
        return {"label": tfds.features.ClassLabel(names=self.names), "size": np.int64}

    @staticmethod
    def examples(item, files):
        for line in files[0].lines():
            yield {"label": int(line), "size": files[0].size}


def test_an_unchanged_input_whose_numbers_now_name_other_classes_is_changed(tmp_path):
    source = samples.write_files(tmp_path / "in", {"a": b"0\n0\n0\n", "b": b"0\n1\n", "c": b""})
    (tmp_path / "names").write_text("x z")
    build(Numbered, source, tmp_path / "out")
    (tmp_path / "names").write_text("x y z")
    result = build(Numbered, source, tmp_path / "out", update=True)
    assert result.changes == counts(changed=3)
    assert shardwright.open(result.path).class_names == ["x", "z", "y"]
    assert_like_fresh(result, Numbered, source, tmp_path)


@pytest.mark.parametrize("ledger", ["missing", "damaged"])
def test_without_a_ledger_every_shard_is_written_and_the_classes_keep_their_numbers(
    ledger, photos, tmp_path
):
    path = pathlib.Path(build("image_folder", photos, tmp_path / "out", num_shards=6).path)
    data = (path / ".ledger").read_bytes()
    (path / ".ledger").write_bytes(data[:40] + b"????" + data[44:])
    if ledger == "missing":
        (path / ".ledger").unlink()
    (photos / "cat/1.jpg").unlink()
    samples.write_files(photos, {"cat/3.jpg": photo(50), "ant/0.jpg": photo(51)})
    result = build("image_folder", photos, tmp_path / "out", num_shards=6, update=True)
    assert (result.changes, result.shards_reused) == (counts(changed=12), 0)
    assert shardwright.open(result.path).class_names[-1] == "ant"
    assert_like_fresh(result, "image_folder", photos, tmp_path, num_shards=6)


def test_a_failed_update_leaves_the_old_dataset_and_resumes(photos, tmp_path, monkeypatch):
    path = build("image_folder", photos, tmp_path / "out", num_shards=3).path
    before = samples.contents(path)
    samples.write_files(photos, {"cat/1.jpg": photo(50)})
    with monkeypatch.context() as patch:
        patch.setattr("shardwright.writer.commit.commit", lambda *_: 1 / 0)
        with pytest.raises(BuildError, match="ZeroDivisionError"):
            build("image_folder", photos, tmp_path / "out", num_shards=3, update=True)
    assert samples.contents(path) == before
    samples.write_files(photos, {"cat/1.jpg": photo(51)})
    result = build("image_folder", photos, tmp_path / "out", num_shards=3, update=True)
    assert (result.shards_written, result.shards_reused) == (1, 3)
    assert_like_fresh(result, "image_folder", photos, tmp_path, num_shards=3)


def test_stamps_spare_unchanged_files_but_not_one_with_a_restored_time(
    photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(stamps, "MIN_TOTAL_SIZE", 1)
    monkeypatch.setattr(stamps, "SETTLING_SECONDS", 0)
    for seed in range(3):
        bitmap = samples.encoded(samples.picture(seed, (200, 200)), "BMP")
        samples.write_files(photos, {f"cat/{seed}.bmp": bitmap})
    build("image_folder", photos, tmp_path / "out")
    edited, read, real = photos / "cat/0.bmp", set(), InputFile.read
    status = edited.stat()
    edited.write_bytes((photos / "cat/1.bmp").read_bytes())
    os.utime(edited, ns=(status.st_atime_ns, status.st_mtime_ns))
    monkeypatch.setattr(InputFile, "read", lambda self: read.add(self.name) or real(self))
    assert build("image_folder", photos, tmp_path / "out", update=True).changes == counts(changed=1)
    assert read == {"cat/0.bmp"}


@pytest.mark.parametrize("version", [None, "1.1.0"])
def test_on_gcs_no_unchanged_input_or_shard_is_transferred(version, gcs, photos, tmp_path):
    source, out = "gs://bucket/in", "gs://bucket/out"
    put(source, samples.contents(photos))
    first = build("image_folder", source, out, num_shards=4).path
    before = contents(first)
    put(source, {"ant/new.jpg": photo(50)})
    storage.get_filesystem(source).remove(f"{source}/cat/1.jpg")
    gcs.log.clear()
    result = build("image_folder", source, out, num_shards=4, update=True, version=version)
    downloads = [line for line in gcs.log if "alt=media" in line]
    assert {
        name for line in downloads for name in re.findall(r"\w+\.jpg", line.replace("%2F", "/"))
    } == {"new.jpg"}
    assert len({n for line in downloads for n in re.findall(r"tfrecord-(\d+)-of-00004", line)}) == 1
    assert (result.changes, result.shards_written) == (counts(1, 1), 2)
    assert version is None or contents(first) == before
    assert_like_fresh(result, "image_folder", source, tmp_path, num_shards=4)
