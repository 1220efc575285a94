"""Changes that an input's own size, time stamp or bytes do not show."""

import dataclasses
import json
import os
import pathlib
import shutil

import numpy as np
import pyarrow as pa
import pytest

import shardwright
from shardwright import DatasetError, UsageError
from shardwright.formats import manifest
from shardwright.storage import local
from shardwright.writer import ledger, stamps
from tests.support import movies, samples
from tests.support.source_updates import assert_like_fresh, build, counts, photo
from tests.support.table_files import parquet


def update(builder, before, after, tmp_path, **options):
    """In `after`, None removes a file."""
    source = samples.write_files(tmp_path / "in", before)
    build(builder, source, tmp_path / "out", **options)
    for name in (name for name, data in after.items() if data is None):
        (source / name).unlink()
    samples.write_files(source, {name: data for name, data in after.items() if data})
    result = build(builder, source, tmp_path / "out", update=True, **options)
    assert_like_fresh(result, builder, source, tmp_path, **options)
    assert build(builder, source, tmp_path / "out", **options).shards_written == 0
    return result


PHOTOS = {f"{n}.jpg": photo(n) for n in range(4)}
LABELLED = {"label_column": ["kind"], "image_column": ["path"], "on_error": "skip"}


def table(*rows):
    return {"t.csv": "\n".join(["path,kind", *rows, ""]).encode()}


@pytest.mark.parametrize(
    ("before", "after", "changes"),
    [
        (["0.jpg,a", "1.jpg,c"], ["0.jpg,a", "1.jpg,b", "2.jpg,c"], counts(1, 0, 1)),
        (["0.jpg,b", "1.jpg,c", "2.jpg,c"], ["3.jpg,a", "1.jpg,c", "2.jpg,c"], counts(1, 1)),
        (["0.jpg,a", "bad.jpg,a", "1.jpg,a"], ["bad.jpg,a", "1.jpg,a"], counts(0, 1, 1)),
        (["0.jpg,a", "0.jpg,b", "1.jpg,a"], ["0.jpg,b", "1.jpg,a"], counts(changed=1)),
    ],
    ids=["same-number", "shifted-numbers", "moved-bad-row", "repeated-file"],
)
def test_a_row_with_media_is_known_by_its_file_and_its_class(before, after, changes, tmp_path):
    files = {**PHOTOS, "bad.jpg": b"not a photo", **table(*before)}
    result = update("table", files, table(*after), tmp_path, **LABELLED)
    assert result.changes == changes
    assert not any("comparing the examples" in note for note in result.notes)


@pytest.mark.parametrize(
    "cells", [b"1,1.0\n2,2.0\n", b"1,-1\n2,0\n"], ids=["whole-floats", "no-label"]
)
def test_a_new_file_can_change_the_classes_of_an_unchanged_one(cells, tmp_path):
    before, after = {"a.csv": b"n,kind\n" + cells}, {"b.csv": b"n,kind\n3,other\n"}
    result = update("table", before, after, tmp_path, label_column=["kind"])
    assert result.changes == counts(1, 0, 1)


def test_an_empty_cell_is_text_again_once_every_file_has_its_column(tmp_path):
    before = {"a.csv": b"n,x\n1,\n2,b\n", "b.csv": b"n\n3\n"}
    source = samples.write_files(tmp_path / "in", before)
    build("table", source, tmp_path / "out")
    (source / "b.csv").unlink()
    result = build("table", source, tmp_path / "out", update=True)
    assert samples.examples(result) == [{"n": 1, "x": ""}, {"n": 2, "x": "b"}]


def test_a_schema_can_give_the_numbers_of_a_table_other_classes(tmp_path):
    source = samples.write_files(tmp_path / "in", {"a.csv": b"n,kind\n1,0\n2,1\n"})
    options = {"schema": str(tmp_path / "schema.json"), "label_column": ["kind"]}
    for names, how in [(["x", "y"], {}), (["y", "x"], {"update": True})]:
        (tmp_path / "schema.json").write_text(json.dumps({"n": "int64", "kind": {"label": names}}))
        result = build("table", source, tmp_path / "out", **options, **how)
    assert result.changes == counts(changed=1)
    assert_like_fresh(result, "table", source, tmp_path, **options)


def test_sidecars_and_tables_of_labels_are_part_of_an_input(tmp_path):
    def metadata(*labels):
        rows = (f"{n}.jpg,{label},{n}" for n, label in enumerate(labels))
        return {"metadata.csv": "\n".join(["file_name,label,n", *rows, ""]).encode()}

    captions = {f"{n}.txt": b"one" for n in range(4)}
    after = {"0.txt": b"two", **metadata(*"bacc")}
    result = update("image_folder", PHOTOS | captions | metadata(*"bbcc"), after, tmp_path)
    assert result.changes == counts(changed=2)
    assert shardwright.open(result.path).class_names == ["b", "c", "a"]


@pytest.mark.parametrize("name", ["photos.zip", "photos.tar.gz"])
def test_only_the_changed_members_of_an_archive_count(name, tmp_path):
    members = {f"{'ab'[n % 2]}/{n}.jpg": photo(n) for n in range(6)}
    archive = tmp_path / name
    samples.archive(archive, members)
    before = {name: archive.read_bytes()}
    del members["a/0.jpg"]
    samples.archive(archive, {"a/9.jpg": photo(9), **members, "b/1.jpg": photo(8)})
    result = update("image_folder", before, {name: archive.read_bytes()}, tmp_path)
    assert result.changes == counts(1, 1, 1)


def test_swapped_folders_show_although_their_files_have_one_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "MIN_TOTAL_SIZE", 1)
    monkeypatch.setattr(stamps, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(local, "_version", lambda status: 1)
    bitmaps = [samples.encoded(samples.picture(seed), "BMP") for seed in range(2)]
    source = samples.write_files(tmp_path / "in", {"a/0.bmp": bitmaps[0], "b/0.bmp": bitmaps[1]})
    build("image_folder", source, tmp_path / "out")
    for old, new in ("ac", "ba", "cb"):
        os.rename(source / old, source / new)
    assert build("image_folder", source, tmp_path / "out", update=True).changes == counts(changed=2)


def test_a_second_write_through_a_memory_map_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "MIN_TOTAL_SIZE", 1)
    source = samples.write_files(tmp_path / "in", {"a.txt": b"a" * 8000 + b"\n"})
    mapped = np.memmap(source / "a.txt", np.uint8, "r+")
    mapped[0] = ord("b")
    build("text", source, tmp_path / "out")
    mapped[0] = ord("c")  # The page is still dirty, so the file's times stay as they are.
    result = build("text", source, tmp_path / "out", update=True)
    assert samples.examples(result)[0]["text"][0] == "c"


def test_frames_that_an_earlier_release_converted_are_not_mixed_with_new_ones(tmp_path):
    source = samples.write_files(tmp_path / "in", {"a.mp4": movies.movie(3)})
    path = build("video_sequences", source, tmp_path / "out").path
    recorded = ledger.read_origin(path, manifest.load(path))
    ledger.rewrite_origin(path, dataclasses.replace(recorded, revision=None))
    samples.write_files(source, {"b.mp4": movies.movie(3)})
    result = build("video_sequences", source, tmp_path / "out", update=True)
    assert (result.changes, result.shards_reused) == (counts(added=1), 0)


def test_matrices_that_an_earlier_release_divided_into_splits_are_written_again(tmp_path):
    def run(**how):
        return build("table", source, tmp_path / "out", split_fractions="train=0.5,test=0.5", **how)

    grids = pa.array([[[n], [n]] for n in range(20)], pa.list_(pa.list_(pa.int8(), 1), 2))
    source = samples.write_files(tmp_path / "in", {"a.parquet": parquet(pa.table({"m": grids}))})
    path = run().path
    assert run(update=True).shards_written == 0
    recorded = ledger.read_origin(path, manifest.load(path))
    ledger.rewrite_origin(path, dataclasses.replace(recorded, revision=None))
    assert run(update=True).shards_written == 2


def test_an_update_never_passes_over_a_later_version_in_silence(tmp_path):
    def run(**how):
        return build("text", source, tmp_path / "out", update=True, **how)

    source = samples.write_files(tmp_path / "in", {"a.txt": b"a\n"})
    first = run().path
    run(version="1.1.0")
    stored = samples.contents(first)
    (source / "b.txt").write_text("b")
    with pytest.raises(UsageError, match=r"later version.*--version 1\.0\.0 to update the earlier"):
        run()
    assert samples.contents(first) == stored
    assert run(version="1.0.0").changes == counts(added=1)
    shutil.rmtree(first)
    with pytest.raises(UsageError, match=r"Pass --version 1\.1\.0"):
        run()
    assert not pathlib.Path(first).exists()


def test_an_open_reader_survives_a_new_version_and_notices_an_update_in_place(tmp_path):
    source = samples.write_files(tmp_path / "in", {f"{n}.txt": b"%d\n" % n for n in range(3)})
    path = build("text", source, tmp_path / "out", num_shards=3).path
    early, late = shardwright.open(path), shardwright.open(path)
    (source / "1.txt").write_text("x\n")
    build("text", source, tmp_path / "out", num_shards=3, update=True, version="1.1.0")
    assert [example["text"] for example in early] == ["0", "1", "2"]
    build("text", source, tmp_path / "out", num_shards=3, update=True, version="1.0.0")
    with pytest.raises(DatasetError, match="was replaced or removed; open it again"):
        list(late)
