"""Changes that leave sizes, names and counts as they were."""

import os

import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError, DatasetError, FileRange
from shardwright.builders.image_folder import ImageFolder
from shardwright.builders.table import Table
from shardwright.storage.input_file import InputFile
from tests.support import samples


def test_an_open_reader_never_goes_on_into_a_replacement(tmp_path):
    def build(third):
        (tmp_path / "t.csv").write_text(f"n\n1\n2\n{third}\n4\n5\n6\n")
        return samples.build(tmp_path / "t.csv", tmp_path, Table, num_shards=3, overwrite=True).path

    dataset = shardwright.open(build(3))
    assert dataset[0] == {"n": 1}
    build(7)
    with pytest.raises(DatasetError, match="was replaced"):
        dataset[2]
    build(3)
    assert dataset[2] == {"n": 3}


def test_a_file_that_is_replaced_while_it_is_streamed_is_named(tmp_path):
    samples.write_files(tmp_path, {"a": b"old", "b": b"new"})
    file = InputFile(str(tmp_path), FileRange("a", 3))
    assert list(file.lines()) == ["old"]
    os.replace(tmp_path / "b", tmp_path / "a")
    with pytest.raises(BuildError, match="a changed during the build"):
        file.fingerprint()


def test_a_changed_description_reaches_a_finished_dataset(pets, tmp_path):
    class Mine(ImageFolder, skip_registration=True):
        """Before."""

    samples.build(pets, tmp_path, Mine)
    assert not samples.build(pets, tmp_path, Mine).notes
    Mine.__doc__, Mine.SUPERVISED_KEYS = "After.", ("image", "filename")
    result = samples.build(pets, tmp_path, Mine)
    assert (result.shards_written, "Updated dataset_info.json" in result.notes[-1]) == (0, True)
    info = tfds.builder_from_directory(result.path).info
    assert (info.description, info.supervised_keys) == ("After.", ("image", "filename"))


def test_a_default_config_that_a_kill_left_empty_is_written_again(pets, tmp_path):
    torn = samples.write_files(tmp_path, {"image_folder/.config/metadata.json": b""})
    samples.build(pets, tmp_path)
    assert b"tfrecord" in (torn / "image_folder/.config/metadata.json").read_bytes()


@pytest.mark.parametrize("shards", [2, 3])
def test_a_dataset_that_is_replaced_while_open_is_not_called_damaged(shards, pets, tmp_path):
    dataset = shardwright.open(samples.build(pets, tmp_path, num_shards=2).path)
    samples.build(pets, tmp_path, num_shards=shards, quality=10, overwrite=True)
    with pytest.raises(DatasetError, match="was replaced or removed; open it again"):
        dataset[0]
