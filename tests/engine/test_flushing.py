"""A dataset is on the disk before it is visible, and its name is there when the build ends."""

import os
import pathlib
import threading

import pytest

from shardwright import BuildError
from tests.support import keyed_updates, samples


@pytest.fixture
def flushed(monkeypatch):
    """Has the path of each flushed file or folder, as it was named at the time."""
    paths, fsync = [], os.fsync

    def recording(descriptor):
        paths.append(pathlib.Path(os.readlink(f"/proc/self/fd/{descriptor}")))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording)
    return paths


@pytest.mark.parametrize("kind", ["source", "builder", "pipeline"])
def test_every_file_is_flushed_before_the_rename_and_the_folders_after(
    kind, pets, tmp_path, flushed
):
    out = tmp_path / "out"
    path = pathlib.Path(
        {
            "source": lambda: samples.build(pets, out).path,
            "builder": lambda: keyed_updates.build(out, {"train": range(3)}).path,
            "pipeline": lambda: keyed_updates.write(out, keyed_updates.rows(range(3))),
        }[kind]()
    )
    staged = path.with_name("1.0.0.unfinished") / "dataset"
    assert {staged / name for name in samples.contents(path)} <= set(flushed)
    assert flushed.index(staged / "manifest.json") < flushed.index(staged)
    assert {path.parent, out} <= set(flushed[flushed.index(staged) :])


def test_a_repair_is_flushed_and_no_flush_waits_for_nothing(pets, tmp_path, flushed):
    path = pathlib.Path(samples.build(pets, tmp_path, no_flush=True).path)
    assert not [each for each in flushed if "1.0.0" in str(each)]
    shard = samples.shard_paths(path)[0]
    shard.unlink()
    samples.build(pets, tmp_path, repair=True)
    assert {shard, path} <= set(flushed)


def test_a_shard_that_cannot_be_flushed_is_not_committed(pets, tmp_path, monkeypatch):
    failed, fsync = threading.Lock(), os.fsync

    def failing_once(descriptor):
        is_shard = "-of-" in os.readlink(f"/proc/self/fd/{descriptor}")
        if is_shard and failed.acquire(blocking=False):
            raise OSError(5, "Input/output error")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing_once)
    with pytest.raises(BuildError, match="Input/output error"):
        samples.build(pets, tmp_path, num_shards=8)
    assert not (tmp_path / "image_folder/tfrecord/1.0.0").exists()


@pytest.mark.parametrize(("cached_bytes", "evicted_shards"), [(1 << 30, 0), (0, 4)])
def test_only_a_large_dataset_leaves_the_page_cache_and_only_once_flushed(
    cached_bytes, evicted_shards, pets, tmp_path, monkeypatch, flushed
):
    were_flushed = []

    def recording(descriptor, *_):
        path = pathlib.Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if path.parent.name == "dataset" and "-train." in path.name:
            were_flushed.append(path in flushed)

    monkeypatch.setattr(os, "posix_fadvise", recording)
    monkeypatch.setattr("shardwright.writer.worker._CACHED_BYTES", cached_bytes)
    samples.build(pets, tmp_path, num_shards=4)
    assert were_flushed == [True] * evicted_shards
