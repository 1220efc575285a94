"""Hugging Face's features, the ways in which a cell names a file, and labels that are floats."""

import json
import math

import pyarrow as pa
import pytest

import shardwright
from shardwright import BuildError, UsageError
from shardwright.builders.table import Table
from shardwright.schema import notation
from tests.support import samples
from tests.support.table_files import lines, parquet

A, B = samples.jpeg(1), samples.jpeg(2)
ENCODED = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def described(columns, **features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return parquet(pa.table(columns).replace_schema_metadata(metadata))


def label(*names):
    return {"_type": "ClassLabel", "names": names}


def test_hugging_faces_labels_and_media_are_recognized(build):
    content = described(
        {
            "image": pa.array([{"bytes": A, "path": "a.jpg"}, None], ENCODED),
            "audio": pa.array([{"bytes": samples.sound()}] * 2, ENCODED),
            "label": [1, -1],
            "stars": [0, 1],
            "tags": [[0, 1], []],
            "boxes": [{"kind": [1]}, {"kind": []}],
        },
        image={"_type": "Image"},
        audio={"_type": "Audio", "sampling_rate": 16000},
        label=label("tabby", "beagle", "finch"),
        stars=label("1", "2"),
        tags={"_type": "List", "feature": label("O", "B")},
        boxes={"_type": "Sequence", "feature": {"kind": label("x", "y")}},
    )
    result = build(content, "t.parquet", label_column="label")
    dataset = shardwright.open(result.path)
    assert [(row["image"], row["label"], row["stars"]) for row in dataset] == [
        (A, 1, 0),
        (None, -1, 1),
    ]
    fields = shardwright.formats.manifest.load(result.path).fields
    assert {field.name: notation.written(field) for field in fields} == {
        "image": "image?",
        "audio": "audio",
        "label": {"label": ["tabby", "beagle", "finch"]},
        "stars": {"label": ["1", "2"]},
        "tags": {"list": {"label": ["O", "B"]}},
        "boxes": {"record": {"kind": {"list": {"label": ["x", "y"]}}}},
    }


def test_classes_that_cannot_be_trusted_are_named(build, listing, tmp_path):
    with pytest.raises(BuildError, match="row 2: its y is 2, but there are 2 classes"):
        build(described({"y": [0, 2]}, y=label("a", "b")), "t.parquet")
    found = listing(described({"y": [0]}, y=label("a", "a")), "t.parquet")
    assert (found.fields[0].kind, "Kept the labels of 'y'" in found.notes[0]) == ("int", True)
    files = {f"{names}.parquet": described({"y": [0]}, y=label(*names)) for names in ("ab", "ba")}
    with pytest.raises(BuildError, match=r"ab\.parquet and ba\.parquet give 'y' different classes"):
        listing(samples.write_files(tmp_path / "in", files))


def test_a_cell_can_hold_bytes_a_path_or_a_list_of_them(rows, tmp_path):
    cells = [{"bytes": None, "path": "b.jpg"}, {"bytes": A, "path": None}]
    table = pa.table(
        {
            "one": pa.array(cells, ENCODED),
            "mixed": pa.array([cells, []], pa.list_(ENCODED)),
            "inline": pa.array([cells[1:] * 2, None], pa.list_(ENCODED)),
            "paths": [["b.jpg"], []],
        }
    )
    source = samples.write_files(tmp_path / "in", {"t.parquet": parquet(table), "b.jpg": B})
    found = rows(source / "t.parquet", image_column=table.column_names)
    assert {name: [row[name] for row in found] for name in found[0]} == {
        "one": [B, A],
        "mixed": [[B, A], []],
        "inline": [[A, A], None],
        "paths": [[B], []],
        "one_path": ["b.jpg", None],
        "mixed_path": [["b.jpg", None], []],
        "paths_path": [["b.jpg"], []],
    }


@pytest.mark.parametrize("given", ["folder", "file", "media root"])
def test_paths_can_lie_in_an_archive_beside_the_table(given, rows, tmp_path):
    second = "x/b.jpg" if given == "media root" else "images/x/b.jpg"
    table = lines({"file": name} for name in ("a.jpg", second))
    folder = samples.write_files(tmp_path / "in", {"metadata.jsonl": table.encode()})
    archive = samples.archive(folder / "images.zip", {"a.jpg": A, "x/b.jpg": B})
    source = folder if given == "folder" else folder / "metadata.jsonl"
    options = {"media_root": str(archive)} if given == "media root" else {}
    assert [row["file"] for row in rows(source, image_column="file", **options)] == [A, B]


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_an_id_names_the_one_file_with_that_stem(name, build, tmp_path):
    table = "id\n1\n2\n3\n" if name == "t.csv" else lines({"id": n} for n in (1, 2, 3))
    files = {name: table.encode(), "x/1.jpg": A, "x/1.xml": b"", "x/2.jpg": A, "y/2.JPG": B}
    source = samples.write_files(tmp_path / "in", files) / name
    result = build(source, image_column="id", on_error="skip")
    assert samples.examples(result) == [{"id": A, "id_path": "1"}]
    assert [reason for _, reason in result.skipped] == [
        "its id, '2', could be any of x/2.jpg, y/2.JPG; see --media-root",
        "its id, '3', is not a file, and no image file has that stem; see --media-root",
    ]
    result = build(source, image_column="id", on_error="skip", media_root=str(source.parent / "y"))
    assert samples.examples(result) == [{"id": B, "id_path": "2"}]


def test_labels_can_be_whole_floats(build, listing):
    tables = {
        "t.csv": "x,y\na,0.0\nb,1.0\nc,\n",
        "t.parquet": parquet(pa.table({"y": [0.0, 1.0, math.nan]})),
    }
    for name, content in tables.items():
        dataset = shardwright.open(build(content, name, label_column="y").path)
        assert ([row["y"] for row in dataset], dataset.class_names) == ([0, 1, None], ["0", "1"])
    with pytest.raises(UsageError, match=r"'y' holds 0\.5, which is no class"):
        listing("y\n0.5\n1\n", label_column="y")


@pytest.mark.parametrize(("cell", "root"), [("../b/1.jpg", None), ("./1.jpg", "gs://bucket/b")])
def test_dots_in_a_path_are_followed_in_a_bucket(cell, root, gcs, tmp_path):
    gcs.put("a/t.csv", f"photo\n{cell}\n".encode())
    gcs.put("b/1.jpg", A)
    result = samples.build("gs://bucket/a", tmp_path, Table, image_column="photo", media_root=root)
    assert samples.examples(result) == [{"photo": A, "photo_path": cell}]
