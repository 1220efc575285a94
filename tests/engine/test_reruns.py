import errno
import os
import pathlib

import pytest

import shardwright
from shardwright import BuildError
from shardwright.pipelines import verify
from shardwright.storage import checksums, local
from shardwright.writer.workspace import Workspace
from tests.support import samples
from tests.support.samples import build, contents


@pytest.fixture
def source(tmp_path):
    return samples.image_folder(tmp_path / "in", train=8)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def edit_in_place(path):
    """Changes the content, but neither the size nor the time stamp."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"JFIF\0\1\1\0\0\1", b"JFIF\0\1\1\0\0\2"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def unfinished(source, out, monkeypatch):
    """A build that wrote its four shards and died before the commit."""
    with monkeypatch.context() as patch:
        patch.setattr("shardwright.writer.commit.commit", lambda *_: 1 / 0)
        with pytest.raises(shardwright.BuildError, match="ZeroDivisionError"):
            build(source, out, num_shards=4)
    return out / "image_folder/tfrecord/1.0.0.unfinished"


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_rerun_with_nothing_changed_writes_nothing(source, out, overwrite):
    build(source, out, num_shards=4)
    before = stamps(out)
    (source / "train/cat/0.jpg").touch()
    result = build(source, out, num_shards=4, overwrite=overwrite)
    assert (result.shards_written, result.shards_reused) == (0, 4)
    assert stamps(out) == before


CHANGES = {
    "other files": lambda source, _: (source / "train/cat/0.jpg").unlink(),
    "content has since changed": lambda source, _: edit_in_place(source / "train/cat/0.jpg"),
    "is damaged": lambda _, path: samples.shard_paths(path)[0].write_bytes(b"lost"),
    "cannot be read": lambda _, path: pathlib.Path(path, "manifest.json").write_text("{"),
    "not a Shardwright dataset": lambda _, path: pathlib.Path(path, "manifest.json").unlink(),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_needs_overwrite(reason, source, out, tmp_path):
    CHANGES[reason](source, build(source, out).path)
    before = contents(out)
    with pytest.raises(BuildError, match=f"{reason}.*--overwrite"):
        build(source, out)
    assert contents(out) == before
    build(source, out, overwrite=True)
    build(source, tmp_path / "clean")
    assert contents(out) == contents(tmp_path / "clean")


def test_a_changed_setting_is_named(source, out):
    build(source, out, check="header")
    with pytest.raises(BuildError, match="check was header and is now full"):
        build(source, out)


def test_a_failing_overwrite_keeps_the_old_dataset(source, out):
    path = build(source, out).path
    before = contents(path)
    (source / "train/cat/0.jpg").write_bytes(b"")
    with pytest.raises(BuildError, match="empty file"):
        build(source, out, overwrite=True)
    assert contents(path) == before


def test_an_overwrite_works_where_folders_cannot_be_swapped(source, out, monkeypatch):
    build(source, out)
    monkeypatch.setattr(local, "_exchange", lambda *_: False)
    path = build(source, out, num_shards=2, overwrite=True).path
    assert len(samples.shard_paths(path)) == 2
    assert os.listdir(pathlib.Path(path).parent) == ["1.0.0"]


HARM = {
    "edited source": lambda source, _: edit_in_place(source / "train/cat/0.jpg"),
    "torn receipt": lambda _, work: next((work / "receipts").iterdir()).write_text('{"sha'),
    "cut shard": lambda _, work: samples.shard_paths(work / "dataset")[0].write_bytes(b""),
    "lost index": lambda _, work: next((work / "dataset/index").iterdir()).unlink(),
}


@pytest.mark.parametrize("harm", HARM)
def test_a_resumed_build_rewrites_only_what_no_longer_holds(
    harm, unfinished, source, out, tmp_path
):
    HARM[harm](source, unfinished)
    result = build(source, out, num_shards=4)
    assert (result.shards_written, result.shards_reused) == (1, 3)
    build(source, tmp_path / "clean", num_shards=4)
    assert contents(out) == contents(tmp_path / "clean")


def test_other_settings_reuse_nothing_and_leave_nothing(unfinished, source, out, tmp_path):
    assert build(source, out, num_shards=3, quality=50).shards_reused == 0
    build(source, tmp_path / "clean", num_shards=3, quality=50)
    assert contents(out) == contents(tmp_path / "clean")


def test_a_rerun_removes_the_empty_workspace_of_a_build_killed_in_its_last_step(source, out):
    workspace = pathlib.Path(build(source, out).path + ".unfinished")
    workspace.mkdir()
    build(source, out)
    assert not workspace.exists()


def test_a_file_that_a_browser_left_in_the_workspace_goes_with_it(unfinished, source, out):
    (unfinished / ".DS_Store").touch()
    build(source, out, num_shards=4)
    assert not unfinished.exists()


@pytest.mark.parametrize("text", [None, "bird\ndog\ncat\n"])
def test_damaged_class_names_are_found_and_repaired(text, source, out):
    labels = pathlib.Path(build(source, out).path, "label.labels.txt")
    whole = contents(out)
    labels.write_text(text) if text else labels.unlink()
    labels.with_name(".draft-of-a-killed-repair").touch()
    assert "label.labels.txt" in "\n".join(verify.run(str(labels.parent)).problems)
    assert build(source, out, repair=True).shards_written == 0
    assert contents(out) == whole


def test_a_bad_sector_is_damage(source, out, monkeypatch):
    def unreadable(*_):
        raise OSError(errno.EIO, "Input/output error")

    path = build(source, out).path
    monkeypatch.setattr(checksums, "extend_crc32c", unreadable)
    assert "00000-of-00001 cannot be read (Input/output error)" in verify.run(path).problems[0]


def test_a_version_folder_that_is_a_link_is_refused(source, out, tmp_path):
    (out / "image_folder/tfrecord").mkdir(parents=True)
    (out / "image_folder/tfrecord/1.0.0").symlink_to(build(source, tmp_path / "real").path)
    with pytest.raises(shardwright.UsageError, match="is a link"):
        build(source, out, num_shards=2, overwrite=True)


def test_a_second_build_is_turned_away_at_once(source, out):
    workspace = Workspace(str(out / "image_folder/tfrecord/1.0.0"))
    with workspace.locked(), pytest.raises(BuildError, match="Another build"):
        build(source, out)
    assert build(source, out).shards_written == 1
