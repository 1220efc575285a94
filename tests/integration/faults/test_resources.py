"""Limits of the machine, and inputs or names that would strain it."""

import errno
import os
import resource
import tarfile

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError, UsageError, storage
from shardwright.builders.table import Table
from shardwright.pipelines import cli
from shardwright.util import concurrency
from tests.support import samples


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_a_tar_header_that_states_a_huge_name_is_refused(kind, tmp_path):
    header = tarfile.TarInfo("././@LongLink")
    header.type, header.size = kind, 1 << 30
    (tmp_path / "a.tar").write_bytes(header.tobuf())
    with pytest.raises(BuildError, match=r"a\.tar: .* 1,073,741,824 bytes"):
        samples.build(tmp_path / "a.tar", tmp_path)


class Large(shardwright.Builder, skip_registration=True):
    """A file says how many blocks of 100 KB its example has."""

    FEATURES = {"blocks": tfds.features.Sequence(np.str_)}

    def items(self, root):
        return shardwright.find_files(root)

    @staticmethod
    def examples(item, files):
        yield {"blocks": [bytes(100_000)] * int(files[0].read())}


@pytest.mark.parametrize("name", ["avro", "tfrecord"])
def test_an_example_of_over_two_gigabytes_is_refused_by_name(name, tmp_path):
    source = samples.write_files(tmp_path / "in", {"huge": b"22000"})
    with pytest.raises(BuildError, match="in/huge: it has 2,200,000,000 bytes"):
        samples.build(source, tmp_path, Large, config=name)


def test_an_oversized_shard_gets_a_warning_whose_advice_works(tmp_path):
    source = samples.write_files(tmp_path / "in", {f"{n:02}": b"1" for n in range(20)})
    assert "--num-shards 8 " in samples.build(source, tmp_path, Large, shard_size="256KB").notes[0]
    result = samples.build(source, tmp_path, Large, num_shards=8, overwrite=True)
    assert max(path.stat().st_size for path in samples.shard_paths(result.path)) < 310_000
    assert not result.notes


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": b"max 100000", "a/cpu.max": b"250000 100000"}, 3),
        ("0::/", {"cpu.max": b"50000 100000"}, 1),
        ("2:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": b"4", "cpu/cpu.cfs_period_us": b"2"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": b"-1", "cpu/cpu.cfs_period_us": b"2"}, 64),
    ],
)
def test_a_cpu_quota_bounds_the_cores(own, files, cores, tmp_path, monkeypatch):
    samples.write_files(tmp_path, {"own": own.encode(), **files})
    monkeypatch.setattr(concurrency, "_CGROUPS", tmp_path)
    monkeypatch.setattr(concurrency, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert concurrency.core_count() == cores


def test_a_write_that_finds_no_room_names_its_folder(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=str(tmp_path)) as caught:
            storage.write(f"{tmp_path}/file", bytes(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG


def test_a_folder_whose_name_is_not_utf8_is_named(pets, tmp_path):
    with pytest.raises(UsageError, match=r"caf\udce9.*UTF-8"):
        samples.build(pets, tmp_path / "caf\udce9")


@pytest.mark.parametrize("name", ["city=caf\udce9", "caf\udce9=1", "city=caf%E9"], ids=ascii)
def test_a_hive_folder_whose_name_is_not_utf8_is_named(name, tmp_path):
    source = samples.write_files(tmp_path / "in", {f"{name}/t.csv": b"n\n1\n"})
    with pytest.raises(BuildError, match=r"in/c.*=.*/t\.csv: its path is not UTF-8"):
        samples.build(source, tmp_path, Table)


@pytest.mark.parametrize("flags", [["--verbose"], ["--on-error=skip"]])
def test_control_characters_in_names_are_shown_escaped(flags, tmp_path, capsys):
    odd = "\x1b[2J\nFORGED"
    files = {f"a/1{odd}.jpg": samples.jpeg(), f"a/2{odd}.jpg": b"", f"{odd}.csv": b""}
    words = ["build", "image_folder", str(samples.write_files(tmp_path / "in", files))]
    cli.main([*words, f"--data-dir={tmp_path}", "--no-throughput", *flags])
    printed = "".join(capsys.readouterr())
    assert "a/2\\x1b[2J\\nFORGED.jpg: empty file" in printed
    assert "\x1b" not in printed
    assert "\nFORGED" not in printed
