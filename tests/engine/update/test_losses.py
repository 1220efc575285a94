"""An update or an overwrite destroys nothing that the user has not asked it to."""

import os
import pathlib
import shutil

import pytest

import shardwright
from shardwright import BuildError, UsageError, storage
from shardwright.pipelines import verify
from tests.support import keyed_updates, samples
from tests.support.source_updates import build, counts, photo


@pytest.fixture
def photos(tmp_path):
    names = [f"train/{name}/{n}.jpg" for name in ("cat", "dog") for n in range(4)]
    files = {name: photo(seed) for seed, name in enumerate([*names, "test/cat/0.jpg"])}
    return samples.write_files(tmp_path / "in", files)


@pytest.fixture
def run(photos, tmp_path):
    return lambda **options: build("image_folder", photos, tmp_path / "out", **options)


def sizes(result):
    return {name: split["examples"] for name, split in result.splits.items()}


@pytest.mark.parametrize("how", ["update", "overwrite"])
def test_the_users_files_stay(how, run, photos, tmp_path):
    path = pathlib.Path(run().path)
    own = {"LICENSE": b"Mine", "notes/a.txt": b"a", ".hidden": b"b"}
    samples.write_files(path, own)
    (path / "link").symlink_to(samples.write_files(tmp_path / "elsewhere", {"file": b"c"}))
    for number in (50, 51):
        samples.write_files(photos, {f"train/cat/{number}.jpg": photo(number)})
        result = run(**{how: True})
    assert own.items() <= samples.contents(path).items()
    assert (path / "link").is_symlink()
    assert (path / "link/file").read_bytes() == b"c"
    assert len(samples.shard_paths(path)) == result.splits["train"]["shards"]


def test_the_users_files_stay_in_a_bucket(gcs):
    path = keyed_updates.write("gs://bucket/out", keyed_updates.rows(range(3)))
    storage.write(f"{path}/notes/a.txt", b"Mine")
    keyed_updates.write("gs://bucket/out", keyed_updates.rows([7]), update=True)
    assert storage.read(f"{path}/notes/a.txt") == b"Mine"
    assert not [name for name in gcs.objects if name.endswith("-of-00001")]


@pytest.mark.parametrize(
    ("gone", "message", "left"),
    [
        (["test"], "no longer has the split test", {"train": 8}),
        (["train/dog", "train/cat/0.jpg"], "no longer gives 5 of its 9", {"train": 3, "test": 1}),
    ],
)
def test_a_split_or_most_examples_go_only_if_the_user_says_so(gone, message, left, run, photos):
    path = run().path
    stored = samples.contents(path)
    for name in gone:
        (shutil.rmtree if (photos / name).is_dir() else os.remove)(photos / name)
    with pytest.raises(BuildError, match=f"{message}.*--missing remove.*--missing keep"):
        run(update=True)
    assert samples.contents(path) == stored
    samples.write_files(photos, {"train/cat/9.jpg": photo(99)})
    kept = run(update=True, missing="keep")
    assert (sizes(kept), kept.changes) == ({"train": 9, "test": 1}, counts(added=1))
    assert verify.run(path).ok
    assert sizes(run(update=True, missing="remove")) == {**left, "train": left["train"] + 1}


def test_a_table_that_has_lost_most_rows_does_not_replace_its_dataset(tmp_path):
    source = samples.write_files(tmp_path / "in", {"t.csv": b"n\n" + b"1\n" * 100})
    path = build("table", source, tmp_path / "out").path
    (source / "t.csv").write_bytes(b"n\n1\n1\n")
    with pytest.raises(BuildError, match=r"2 examples would replace 100.*--missing remove"):
        build("table", source, tmp_path / "out", update=True)
    assert len(shardwright.open(path)) == 100
    build("table", source, tmp_path / "out", update=True, missing="remove")
    assert len(shardwright.open(path)) == 2


def test_missing_needs_an_update_that_can_keep_shards(run, photos):
    os.remove(f"{run().path}/.ledger")
    with pytest.raises(UsageError, match="needs update"):
        run(missing="keep")
    with pytest.raises(BuildError, match="--missing keep needs the stored shards"):
        run(update=True, missing="keep")


def flip_a_byte(path):
    shard = samples.shard_paths(path)[0]
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)


def test_a_new_version_does_not_inherit_damage(run, tmp_path):
    flip_a_byte(run().path)
    assert verify.run(run(update=True, version="1.1.0").path).ok
    flip_a_byte(keyed_updates.build(tmp_path, {"train": range(5)}).path)
    with pytest.raises(BuildError, match="cannot be updated: it is damaged"):
        keyed_updates.build(tmp_path, {"train": range(6)}, update=True, version="1.1.0")


@pytest.mark.parametrize("updates_first", [True, False])
def test_an_overwrite_keeps_the_numbers_of_the_classes(updates_first, run, photos):
    run()
    samples.write_files(photos, {"train/ant/0.jpg": photo(60)})
    if updates_first:
        run(update=True)
    result = run(overwrite=True)
    dataset = shardwright.open(result.path)
    assert dataset.class_names == ["cat", "dog", "ant"]
    assert all(f"/{dataset.class_names[e['label']]}/" in e["filename"] for e in dataset)
    assert run().shards_written == 0
    flip_a_byte(result.path)
    assert run(repair=True).shards_written == 1
    assert shardwright.open(run(version="2.0.0").path).class_names == ["ant", "cat", "dog"]


def test_an_overwrite_follows_a_new_order_that_the_user_gives(run, tmp_path):
    for names in (["cat", "dog"], ["dog", "cat"]):
        (tmp_path / "names").write_text("\n".join(names))
        result = run(overwrite=True, labels_file=str(tmp_path / "names"))
        assert shardwright.open(result.path).class_names == names


def test_a_failed_tfds_build_with_overwrite_keeps_the_old_dataset(photos, tmp_path):
    path = build("image_folder", photos, tmp_path / "out").path
    stored = samples.contents(path)
    (photos / "train/cat/0.jpg").write_bytes(b"not a photo")
    command = "build", "image_folder", "--imports=shardwright.builders.image_folder", "--overwrite"
    places = f"--manual_dir={photos}", f"--data_dir={tmp_path / 'out'}"
    assert "train/cat/0.jpg" in samples.run("tfds", *command, *places, status=1).stderr
    assert samples.contents(path) == stored
