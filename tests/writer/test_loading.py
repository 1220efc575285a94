"""Small files are read, checked and recorded a batch at a time, with the results of one by one."""

import array
import contextlib
import os
import threading
import time

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError
from shardwright.builders.audio_folder import AudioFolder
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.storage import input_file
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.util import forking
from shardwright.writer import crash_log, forked_job, loading
from shardwright.writer.monitor import Activity
from shardwright.writer.workspace import Workspace
from tests.support import samples


def small_images(root):
    files = {}
    for number in range(150):
        picture = samples.picture(number % 140, (8 + number % 140 % 9, 9))
        mode, kind = [("RGB", "PNG"), ("RGB", "JPEG"), ("L", "PNG"), ("RGBA", "PNG")][number % 4]
        data = samples.encoded(picture.convert(mode), kind)
        files[f"{number}.{kind}"] = data[:-20] if number % 50 == 7 else data
        files[f"{number}.txt"] = b"\xff" if number == 90 else "é".encode() * number
    return samples.write_files(root, {n: data for n, data in files.items() if n != "30.txt"})


def small_sounds(root):
    kinds = ["WAV", "WAV", "FLAC"]
    files = {
        f"c{n % 2}/{n}.wav": samples.sound(n, 0.01 + n / 1e4, kind=kinds[n % 3]) for n in range(80)
    }
    return samples.write_files(root, files | {"c0/cut.wav": files["c0/0.wav"][:-10]})


@pytest.mark.parametrize(
    ("make", "options", "skipped"),
    [
        (small_images, {}, 4),
        (small_images, {"config": "avro", "check": "header"}, 4),
        (small_sounds, {"builder": AudioFolder}, 1),
    ],
)
def test_batches_give_every_byte_that_single_examples_do(
    make, options, skipped, tmp_path, monkeypatch
):
    source, options = make(tmp_path / "in"), {"on_error": "skip", **options}
    rows = []
    add = StatisticsCollector._add_batch
    monkeypatch.setattr(
        StatisticsCollector, "_add_batch", lambda self, b: rows.append(len(b)) or add(self, b)
    )
    together = samples.build(source, tmp_path / "together", **options)
    assert sum(rows) > 60
    monkeypatch.setattr(loading, "_PART_BYTES", 1)
    monkeypatch.setattr(input_file, "native", None)
    monkeypatch.setattr("shardwright.media.image.jpeg.fast_path", None)
    monkeypatch.setattr("shardwright.media.audio.wav.describe_plain", lambda data: None)
    monkeypatch.setattr("shardwright.media.audio.flac.describe_plain", lambda data: None)
    alone = samples.build(source, tmp_path / "alone", **options)
    assert samples.contents(together.path) == samples.contents(alone.path)
    assert len(together.skipped) == skipped


class Mixed(shardwright.Builder):
    FEATURES = {
        "frames": tfds.features.Sequence(tfds.features.Image()),
        "numbers": {"half": np.float16, "single": np.float32, "large": np.uint64},
        "words": tfds.features.Sequence(tfds.features.Text()),
        "label": tfds.features.ClassLabel(names=["a", "b"]),
        "flag": np.bool_,
    }

    def items(self, root):
        return shardwright.find_files(root)

    @staticmethod
    def examples(item, files):
        words = []
        for n in range(40):
            words.append("é" * n)  # The examples before it must not get this word.
            value = {"a": n / 7, "b": [np.inf, np.nan, -0.0][n % 3]}[item.key]
            numbers = {"half": value, "single": value, "large": 2**64 - 1 - n}
            frames = [files[0].read()] * (n % 3)
            example = {"frames": frames, "numbers": numbers, "words": words}
            yield {**example, "label": n % 3 - 1, "flag": n > 9}


@pytest.mark.parametrize(("config", "name"), [("tfrecord", "a"), ("tfrecord", "b"), ("avro", "a")])
def test_a_builders_values_are_the_same_in_a_batch(config, name, tmp_path, monkeypatch):
    source = samples.write_files(tmp_path / "in", {name: samples.jpeg(0, (8, 8))})
    together = samples.build(source, tmp_path / "together", Mixed, config=config)
    monkeypatch.setattr(loading, "_PART_BYTES", 1)
    alone = samples.build(source, tmp_path / "alone", Mixed, config=config)
    assert samples.contents(together.path) == samples.contents(alone.path)
    assert [len(each["words"]) for each in samples.examples(together)] == list(range(1, 41))


def test_an_update_gives_a_batch_the_stored_class_numbers(tmp_path):
    def add(name):
        files = {f"{name}/{n}.jpg": samples.jpeg(n, (8, 8)) for n in range(40)}
        return samples.write_files(tmp_path / "in", files)

    add("b")
    samples.build(add("c"), tmp_path / "out")
    updated = samples.build(add("a"), tmp_path / "out", update=True)
    labels = {(each["filename"][0], each["label"]) for each in samples.examples(updated)}
    assert labels == {("b", 0), ("c", 1), ("a", 2)}


@pytest.fixture
def forks(monkeypatch):
    """Makes a small build fork, and lists the tasks that it sends to its processes."""
    sent, write = [], forked_job.ForkedJob.write
    monkeypatch.setattr(forked_job, "_MIN_EXAMPLES", 1)
    monkeypatch.setattr(forked_job.ForkedJob, "write", lambda *a: sent.append(a[1]) or write(*a))
    return sent


def test_processes_write_the_shards_of_one_thread(forks, tmp_path):
    source, options = small_images(tmp_path / "in"), {"on_error": "skip", "num_shards": 3}
    one, two = (samples.build(source, tmp_path / str(n), workers=n, **options) for n in (1, 2))
    assert len(forks) == 3
    assert samples.contents(one.path) == samples.contents(two.path)


@pytest.mark.parametrize(
    ("kills", "message"), [(False, r"in/5\.jpg: it is not an image"), (True, r"died .*in/5\.jpg")]
)
def test_a_failure_in_a_process_names_its_file(kills, message, forks, tmp_path, monkeypatch):
    files = {f"{n}.jpg": b"no image" if n == 5 else samples.jpeg(n) for n in range(12)}
    if kills:
        monkeypatch.setattr("shardwright.media.image.codec.prepare_image", lambda *a: os._exit(9))
    with pytest.raises(BuildError, match=message):
        samples.build(
            samples.write_files(tmp_path / "in", files), tmp_path / "out", workers=2, num_shards=2
        )
    assert forks


def test_processes_take_turns_at_huge_images_and_a_death_ends_a_turn(tmp_path):
    def work(dies):
        with forking.HUGE_WORK.take():
            if dies:
                os._exit(9)
            (tmp_path / "turn").touch(exist_ok=False)
            time.sleep(0.02)
            (tmp_path / "turn").unlink()
        return os.getpid()

    with contextlib.closing(forking.ForkPool(2, work)) as pool:
        assert len({call.result() for call in [pool.submit(False) for _ in range(6)]}) == 2
        with pytest.raises(forking.WorkerDiedError):
            pool.call(True)
        assert work(False) == os.getpid()


def test_a_bad_file_in_a_batch_is_named(tmp_path):
    files = {f"{n}.png": samples.encoded(samples.picture(n, (8, 8)), "PNG") for n in range(50)}
    files["31.png"] = files["31.png"][:60] + b"?" + files["31.png"][61:]
    with pytest.raises(BuildError, match=r"in/31\.png: corrupt PNG"):
        samples.build(samples.write_files(tmp_path / "in", files), tmp_path / "out")


def test_only_the_listed_version_of_a_file_is_read_ahead(tmp_path):
    names = ["same", "empty", "é\udcff", "edited", "longer", "gone"]
    samples.write_files(tmp_path, dict.fromkeys(names, b"abcdef") | {"empty": b""})
    ranges = [FileRange.of(str(tmp_path / name)) for name in names]
    ranges.insert(1, ranges[0].part(2, 3))
    (tmp_path / "edited").write_bytes(b"ABCDEF")
    os.utime(tmp_path / "edited", (1, 1))
    (tmp_path / "longer").write_bytes(b"abcdefg")
    (tmp_path / "gone").unlink()
    files = list(input_file.read_ahead("", ranges))
    for name in names[:3]:
        (tmp_path / name).unlink()
    assert [file.read() for file in files[:4]] == [b"abcdef", b"cde", b"", b"abcdef"]
    for file in files[4:]:
        with pytest.raises(BuildError, match="changed during the build"):
            file.read()


class OpensThePath(shardwright.Builder):
    FEATURES = {"size": np.int64}

    def items(self, root):
        return shardwright.find_files(root)

    @staticmethod
    def examples(item, files):
        with open(files[0].path, "ab") as file:
            file.write(b"another program's")
        yield {"size": os.path.getsize(files[0].path)}


def test_a_change_after_the_read_ahead_is_noticed_if_the_builder_opens_the_path(tmp_path):
    with pytest.raises(BuildError, match=r"a\.txt changed during the build"):
        samples.build(
            samples.write_files(tmp_path / "in", {"a.txt": b"a"}), tmp_path / "out", OpensThePath
        )


def test_the_watchdog_names_the_file_at_which_a_batch_is_stuck(tmp_path):
    samples.write_files(tmp_path, dict.fromkeys("abc", b"content"))
    files = [InputFile("", FileRange.of(str(tmp_path / name))) for name in "abc"]
    (tmp_path / "b").unlink()
    os.mkfifo(tmp_path / "b")
    activity, ended = (
        Activity(Workspace(str(tmp_path / "out/a/b/1.0.0")), "task"),
        threading.Event(),
    )
    activity._heartbeat = lambda: None

    def read():
        with activity.in_batch(0, [file.path for file in files]) as place:
            InputFile.read_together(files, place)
        ended.set()

    with pytest.raises(BuildError, match="/b: a worker has been stuck on it"):
        activity.supervise(read, 0.5, on_cluster=False)
    os.close(os.open(tmp_path / "b", os.O_WRONLY))
    assert ended.wait(60)
    with pytest.raises(ValueError, match="one 64-bit integer"):
        InputFile.read_together(files, array.array("b", [0]))


@pytest.mark.parametrize("can_map", [True, False])
def test_a_crash_log_holds_only_the_latest_input(can_map, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError("no such device")

    if not can_map:
        monkeypatch.setattr("mmap.mmap", refuse)
    workspace = Workspace(str(tmp_path / "out/a/b/1.0.0"))
    with crash_log.enabled(workspace), crash_log.recording(workspace, 2) as record:
        record("a name that is longer than the next")
        record("two\nlines")
        assert crash_log.inputs_in_flight(workspace) == []
        monkeypatch.setattr("fcntl.flock", lambda *arguments: None)  # As if the worker had died.
        assert crash_log.inputs_in_flight(workspace) == ["two\\nlines"]
