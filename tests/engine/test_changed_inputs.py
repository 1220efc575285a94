"""Inputs that change between the listing and the writing."""

import os

import numpy as np
import pytest

import shardwright
from shardwright import BuildError, FileRange, Item
from shardwright.builders.image_folder import ImageFolder
from shardwright.builders.table import Table
from tests.support import samples


def changing(builder, change):
    class Changing(builder, skip_registration=True):
        def features(self, listing):
            change()
            return super().features(listing)

    return Changing


def bmp(seed):
    return samples.encoded(samples.picture(seed, (8, 8)), "BMP")


def versions(name, tmp_path):
    """A builder, and two contents of one size for the file `name`."""
    if name == "t.csv":
        return Table, b"n\n1\n2\n3\n4\n", b"n\n123\n456\n"
    if name == "t.jsonl":
        return Table, b'{"n": 1}\n{"n": 2}\n', b'{"n": 3}\n{"n": 4}\n'
    if name == "a.bmp":
        return ImageFolder, bmp(0), bmp(1)
    members = [("a/1.bmp", bmp(0)), ("b/2.bmp", bmp(1))]
    made = (samples.archive(tmp_path / name, dict(m)) for m in (members, members[::-1]))
    return ImageFolder, *(path.read_bytes() for path in made)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "a.tar", "a.bmp"])
@pytest.mark.parametrize("how", ["in place", "renamed", "removed", "on GCS"])
def test_a_changed_file_fails_the_build(name, how, tmp_path, request):
    builder, before, after = versions(name, tmp_path)
    assert len(before) == len(after)
    source = samples.write_files(tmp_path / "in", {name: before})
    path, times = source / name, os.stat(source / name)
    if how == "on GCS":
        gcs = request.getfixturevalue("gcs")
        source = gcs.put_folder(source, "in")

    def change():
        if how == "on GCS":
            return gcs.put(f"in/{name}", after)
        if how == "removed":
            return path.unlink()
        written = path if how == "in place" else tmp_path / "new"
        written.write_bytes(after)
        os.utime(written, ns=(times.st_atime_ns, times.st_mtime_ns))
        return os.replace(written, path)

    with pytest.raises(BuildError, match=f"{name} changed during the build"):
        samples.build(source, tmp_path / "out", changing(builder, change), on_error="skip")


class Digits(shardwright.Builder, skip_registration=True):
    FEATURES = {"digit": np.int64}

    def items(self, root):
        return [Item("train", "digits", [FileRange("digits", 4, 1)], span=(0, 4))]

    @staticmethod
    def examples(item, files):
        return ({"digit": int(digit)} for digit in files[0].read().decode().strip())


def test_a_range_that_a_builder_made_by_hand_is_tied_to_its_file(tmp_path):
    source = samples.write_files(tmp_path / "in", {"digits": b"01234"})
    builder = changing(Digits, lambda: samples.write_files(source, {"digits": b"56789"}))
    with pytest.raises(BuildError, match="digits changed during the build"):
        samples.build(source, tmp_path, builder)


def test_a_block_must_yield_the_planned_rows(tmp_path):
    source = samples.write_files(tmp_path / "in", {"digits": b"0123 "})
    with pytest.raises(BuildError, match="gave 3 examples where 4 were planned"):
        samples.build(source, tmp_path, Digits, on_error="skip")
