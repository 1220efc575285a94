"""The real libraries read what we export, on images that are not square."""

import base64

import numpy as np
import pytest

import shardwright
from shardwright.builders.table import Table
from shardwright.pipelines.convert import export
from shardwright.pipelines.loader_benchmark import catalog
from tests.support import awkward, samples

# Each gives (filename, label, pixels) for the examples of both splits.
PIXELS = """
import io
from PIL import Image

def pixels(image):
    if isinstance(image, dict) and "shape" in image:
        return np.frombuffer(image["data"], np.uint8).reshape(image["shape"])
    if isinstance(image, dict | bytes):
        image = Image.open(io.BytesIO(image["bytes"] if isinstance(image, dict) else image))
    return np.array(image)

def summary(splits):
    return {
        name: [(row["filename"], int(row["label"]), pixels(row["image"])) for row in rows]
        for name, rows in splits.items()
    }
"""
HUGGING_FACE = f"""
import datasets
splits = datasets.load_dataset(path)
assert splits["test"].features["label"].names == {samples.CLASSES}
assert isinstance(splits["test"][0]["image"], Image.Image) != DECODED
found = summary(splits)
"""
RAY = f"""
sys.path.append({str(catalog.SCRIPTS.parent)!r})
from loaders.ray_data import ray, start_on_loopback
start_on_loopback(2)
found = summary({{n: ray.data.read_parquet(path + "/" + n).take_all() for n in ("train", "test")}})
"""
MOSAIC = """
from streaming import StreamingDataset
found = summary({n: StreamingDataset(local=path, split=n, batch_size=1) for n in ("train", "test")})
"""


@pytest.mark.parametrize("decoded", [False, True])
@pytest.mark.parametrize(
    ("name", "program"),
    [("parquet", HUGGING_FACE), ("parquet", RAY), ("mds", MOSAIC)],
    ids=["hugging-face", "ray", "mosaic"],
)
def test_images_and_labels_come_back(name, program, decoded, pets, tmp_path, in_peer):
    source = samples.build(pets, tmp_path, num_shards=2).path
    result = export(source, name, str(tmp_path), decoded=decoded, file_size="60KB")
    found = in_peer(f"DECODED = {decoded}{PIXELS}{program}", result.path)
    for split in ("train", "test"):
        wanted = sorted(shardwright.open(source, split), key=lambda each: each["filename"])
        for (filename, label, pixels), example in zip(sorted(found[split]), wanted, strict=True):
            assert (filename, label) == (example["filename"], example["label"])
            assert np.array_equal(pixels, samples.pixels(example["image"]))


def test_hugging_face_does_not_take_one_export_for_another(tmp_path, in_peer):
    for name in ("first", "other"):
        (tmp_path / f"{name}.csv").write_text(f"word\n{name}\n")
        source = samples.build(tmp_path / f"{name}.csv", tmp_path / name, Table).path
        export(source, "parquet", str(tmp_path / name))
    program = """
import datasets
folders = [f"{path}/{name}/table/parquet/1.0.0" for name in ("first", "other")]
found = [datasets.load_dataset(folder)["train"][0]["word"] for folder in folders]
"""
    assert in_peer(program, tmp_path) == ["first", "other"]


@pytest.mark.parametrize("decoded", [False, True])
def test_mosaic_reads_every_kind_of_value(decoded, tmp_path, in_peer):
    program = """
from streaming import LocalDataset
rows = LocalDataset(path, "train")[:]
found = [{**row, "frames": list(map(np.array, row["frames"]))} for row in rows]
"""
    full, empty = in_peer(program, awkward.export("mds", tmp_path / "out", decoded))
    assert [empty[name] for name in ("frames", "a b/é", "extra", "points")] == [[], None, None, []]
    extra = full.pop("extra")
    assert (base64.b64decode(extra["blob"]), extra["tags"]) == (b"\0\xff", ["", "x"])
    frames = list(map(samples.pixels, awkward.FRAMES))
    thumb = base64.b64decode(extra["thumb"]["data"] if decoded else extra["thumb"])
    assert thumb == (frames[0].tobytes() if decoded else awkward.FRAMES[0])
    wanted = {name: value for name, value in awkward.FULL.items() if name != "extra"}
    np.testing.assert_equal(full, {**wanted, "frames": frames})


def test_hugging_face_knows_every_kind_of_feature(tmp_path, in_peer):
    program = """
import datasets
rows = datasets.load_dataset(path, split="train")
assert isinstance(rows.features["sound"], datasets.Audio)
full, empty = rows.remove_columns("sound")
images = [*full["frames"], full["extra"]["thumb"]]
found = list(map(np.array, images)), rows.features["label"].names, empty, full["when"].isoformat()
empty.pop("when")  # Its time zone is of a class that only the peers have.
"""
    images, names, empty, when = in_peer(program, awkward.export("parquet", tmp_path / "o", False))
    np.testing.assert_equal(images, list(map(samples.pixels, [*awkward.FRAMES, awkward.FRAMES[0]])))
    assert (names, when) == (["=no", "yes"], "1970-01-02T00:00:00.000001+00:00")
    assert [empty[name] for name in ("frames", "extra", "big")] == [[], None, 2**64 - 1]
