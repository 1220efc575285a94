"""A builder that gives features, `items` and `examples`."""

import functools
import http.server
import io
import json
import os
import random

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import shardwright
from shardwright import BuildError, Item, UsageError, list_files
from shardwright.builders.image_folder import ImageFolder
from shardwright.pipelines import cli, find_builder
from shardwright.testing import build_examples
from tests.support import samples
from tests.support.cloud.fixtures import in_background

F = tfds.features
MASK = np.arange(12, dtype=np.uint8).reshape(3, 4, 1)
PIXELS = np.asarray(samples.picture(size=(4, 3)))


def with_palette(colours):
    image = Image.frombytes("P", (4, 3), MASK.tobytes())
    image.putpalette(colours)
    return samples.encoded(image, "PNG")


# Each feature, what a builder gives for it, and what stock TFDS then reads.
STANDARD = {
    "int": (np.int32, np.int8(3), 3),
    "double": (np.float64, 0.1, 0.1),
    "scalar": (F.Scalar(dtype=np.bool_), True, True),
    "maybe": (F.Tensor(shape=(), dtype=np.int64, optional=True), None, 0),
    "bytes": (np.str_, b"\xff", b"\xff"),
    "words": (F.Tensor(shape=(None,), dtype=np.str_), ["a", "b"], [b"a", b"b"]),
    "matrix": (F.Tensor(shape=(None, 2), dtype=np.float32), [[1, 2]], [[1, 2]]),
    "free": (F.Tensor(shape=(None, None), dtype=np.uint8, encoding="zlib"), [[1], [2]], [[1], [2]]),
    "label": (F.ClassLabel(names=["no", "yes"]), "yes", 1),
    "image": (F.Image(shape=(3, 4, 3)), PIXELS, PIXELS.tolist()),
    "pil": (F.Image(), Image.fromarray(PIXELS), PIXELS.tolist()),
    "mask": (F.Image(shape=(None, None, 1)), MASK, MASK.tolist()),
    "depth": (
        F.Image(shape=(3, 4, 1), dtype=np.uint16),
        MASK * np.uint16(999),
        (MASK * np.uint16(999)).tolist(),
    ),
    "video": (F.Video(shape=(None, 3, 4, 3)), [PIXELS] * 2, [PIXELS.tolist()] * 2),
    "audio": (F.Audio(), samples.sound(), samples.sound()),
    "pair": (F.Translation(["de", "en"]), {"de": "ja", "en": "yes"}, {"de": b"ja", "en": b"yes"}),
    "objects": (
        F.Sequence({"box": F.BBoxFeature(), "kind": F.ClassLabel(names=["a", "b"])}),
        {"box": [F.BBox(0.0, 0.25, 0.5, 1.0)], "kind": ["b"]},
        {"box": [[0, 0.25, 0.5, 1]], "kind": [1]},
    ),
    "floats": (F.Image(shape=(3, 4, 1), dtype=np.float32), MASK / 4, (MASK / 4).tolist()),
    "any floats": (F.Image(shape=(None, None, 1), dtype=np.float32), MASK / 8, (MASK / 8).tolist()),
    "palette": (F.Image(shape=(None, None, 1)), with_palette([0, 99, 7] * 12), MASK.tolist()),
    "languages": (
        F.TranslationVariableLanguages(["de", "en"]),
        {"en": ["yes", "aye"], "de": "ja"},
        {"language": [b"de", b"en", b"en"], "translation": [b"ja", b"aye", b"yes"]},
    ),
    "ragged": (F.Sequence(F.Sequence(np.int64)), [[1], []], [[1], []]),
}


def builder_of(features, example):
    members = {
        "FEATURES": features,
        "items": lambda self, root: [Item("train", 1)],
        "examples": staticmethod(lambda item, files: [example]),
    }
    return type("Own", (shardwright.Builder,), members, skip_registration=True)


def test_tfdss_standard_features_are_stored_as_stock_tfds_reads_them(tmp_path):
    features, given, read = ({k: v[n] for k, v in STANDARD.items()} for n in range(3))
    builder = builder_of(features, given)
    result = samples.build(tmp_path, tmp_path, builder)
    assert samples.through_tfds(result) == [{**read, "maybe_is_null": True}]
    stock = tfds.builder_from_directory(result.path).info.features
    assert (type(stock["video"]), stock["objects"]["kind"].names) == (F.Video, ["a", "b"])
    ours = samples.as_python(next(iter(shardwright.open(result.path, decode=True).to_tf())))
    assert {**ours, "audio": None} == {**read, "maybe_is_null": True, "audio": None}
    (stored,) = samples.examples(result)
    assert samples.examples(samples.build(tmp_path, tmp_path, builder, config="avro")) == [stored]
    assert (stored["maybe"], stored["objects"]) == (None, [{"box": [0, 0.25, 0.5, 1], "kind": 1}])
    (decoded,) = samples.examples(result, decode=True)
    for name in ("free", "image", "mask", "depth", "floats", "palette"):
        assert decoded[name].tolist() == read[name]
    assert "cannot detect changes" in result.notes[0]


@pytest.mark.parametrize(
    ("feature", "value", "message"),
    [
        (np.int8, 128, "128, does not fit in int8"),
        (np.float64, 2**53 + 1, "does not fit in float64"),
        (np.int64, 1.5, "takes int, not float"),
        (F.Tensor(shape=(2,), dtype=np.uint8), [1, 256], "does not fit in uint8"),
        (F.Tensor(shape=(2,), dtype=np.int64), [1], r"shape \(1,\), not \(2,\)"),
        (F.Sequence(np.int64, length=2), [1], "1 elements, not 2"),
        (F.Image(shape=(8, 8, 3)), PIXELS, "3 high and 4 wide"),
        (F.Image(shape=(None, None, 1)), samples.jpeg(), "the mode RGB"),
        (F.Image(), "/a/b.jpg", "List that file in the item"),
        (shardwright.Audio(sample_rate=8000), samples.sound(), "rate is 16000, not 8000"),
        (np.float64, np.int64(2**53 + 1), "does not fit in float64"),
        (F.Tensor(shape=(2,), dtype=np.float64), [1, 2**53 + 1], "does not fit in float64"),
        (F.Sequence({"a": np.int64, "b": F.Text()}), {"a": [1, 2], "b": "hi"}, "a list under"),
        (F.Image(shape=(None, None, 1)), with_palette([99] * 36), "a palette of grays"),
        (shardwright.Audio(sample_rate=8000), np.zeros((2, 99)), r"not \[samples, channels\]"),
        (shardwright.Audio(sample_rate=8000), np.uint8([128]), "its samples are uint8"),
    ],
    ids=range(16),
)
def test_a_value_that_does_not_fit_is_never_changed(feature, value, message, tmp_path):
    with pytest.raises(BuildError, match=message):
        samples.build(tmp_path, tmp_path, builder_of({"x": feature}, {"x": value}))


@pytest.mark.parametrize("wave", [np.int16([1, -32768, 7]), np.float32([0.1, -1, 3])])
def test_samples_are_stored_without_loss(wave, tmp_path):
    builder = builder_of({"x": shardwright.Audio(sample_rate=8000)}, {"x": wave})
    (found,) = samples.examples(samples.build(tmp_path, tmp_path, builder), decode=True)
    assert np.array_equal(found["x"] * (32768 if wave.dtype == np.int16 else 1), wave)


def test_new_writes_a_short_builder_whose_test_passes_and_that_tfds_builds(tmp_path):
    samples.run("shardwright", "new", "my_poems", cwd=tmp_path)
    assert len((tmp_path / "my_poems.py").read_text().splitlines()) <= 20
    assert (
        "1 passed" in samples.run("python", "-m", "pytest", "test_my_poems.py", cwd=tmp_path).stdout
    )
    assert "exists" in samples.run("shardwright", "new", "my_poems", cwd=tmp_path, status=2).stderr
    samples.archive(tmp_path / "in.tgz", {f"{n}.txt": b"one\r\n%d" % n for n in range(20)})
    config = json.dumps({"name": "avro", "split_fractions": "train=0.5,test=0.5"})
    flags = ["--manual_dir", "in.tgz", "--data_dir", "out", "--config", config]
    samples.run("tfds", "build", "my_poems.py", *flags, cwd=tmp_path)
    dataset = shardwright.open(tmp_path / "out/my_poems/avro/1.0.0", "train+test")
    assert list(dataset[::2]) == [{"text": "one", "line": 1}] * 20
    assert sorted((int(e["text"]), e["line"]) for e in dataset[1::2]) == [(n, 2) for n in range(20)]


def test_the_test_helper_notices_chance(tmp_path):
    class Dice(shardwright.Builder, skip_registration=True):
        FEATURES = {"n": np.float64}

        def items(self, root):
            return [Item("train", "a")]

        @staticmethod
        def examples(item, files):
            yield {"n": random.SystemRandom().random()}

    with pytest.raises(BuildError, match="different examples"):
        build_examples(Dice, tmp_path)


def test_the_download_manager_fetches_and_extracts(tmp_path):
    samples.archive(
        tmp_path / "site/photos.zip", {"cat/1.jpg": samples.jpeg(1), "dog/2.jpg": samples.jpeg(2)}
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")

    class Fetched(shardwright.Builder, skip_registration=True):
        def features(self, listing):
            return {"image": F.Image(), "label": F.ClassLabel(names=listing.class_names)}

        def items(self, root):
            folder = self.dl_manager.download_and_extract(url)
            for path in folder.glob("*/*.jpg"):
                yield Item("train", path.name, [path], group=path.parent.name)

        @staticmethod
        def examples(item, files):
            yield {"image": files[0], "label": item.group}

    with in_background(http.server.HTTPServer(("127.0.0.1", 0), handler)) as server:
        url = f"http://127.0.0.1:{server.server_port}/photos.zip"
        builder = Fetched(data_dir=tmp_path / "out")
        builder.download_and_prepare()
    found = {each["label"]: each["image"] for each in shardwright.open(builder.data_dir)}
    assert found == {0: samples.jpeg(1), 1: samples.jpeg(2)}
    assert Fetched(data_dir=tmp_path / "out").build().shards_written == 0


def test_mistakes_in_a_builder_are_explained(tmp_path):
    class Bound(shardwright.Builder, skip_registration=True):
        def examples(self, item, files):
            yield {}

    with pytest.raises(UsageError, match="@staticmethod"):
        samples.build(tmp_path, tmp_path, Bound)
    builder = builder_of({"x": np.int64}, {})
    builder.items = lambda self, root: [Item("train", "a")] * 2
    with pytest.raises(BuildError, match="have the key 'a'"):
        samples.build(tmp_path, tmp_path, builder)
    builder.items = lambda self, root: [1 / 0]
    with pytest.raises(BuildError, match=r"Listing .*ZeroDivisionError.*test_own_builder\.py"):
        samples.build(tmp_path, tmp_path, builder)


def test_imagenets_keys_describe_the_stored_image(pets, tmp_path):
    result = samples.build(pets, tmp_path, keys="imagenet", short_side=32)
    found = samples.examples(result)[0]
    width, height = Image.open(io.BytesIO(found["image/encoded"])).size
    assert (found["image/width"], found["image/height"], found["image/format"]) == (
        width,
        32,
        "JPEG",
    )
    assert samples.CLASSES[found["image/class/label"]] == found["image/class/text"]
    image, _ = next(
        iter(tfds.load("image_folder", data_dir=tmp_path, split="test", as_supervised=True))
    )
    assert image.shape[0] == height


def test_a_dataset_feature_takes_an_iterator_and_gives_tfds_a_nested_dataset(tmp_path):
    steps = F.Dataset(
        {"reward": np.float64, "seen": F.Image(), "at": F.Tensor(shape=(2,), dtype=np.int64)}
    )
    given = iter([{"reward": n, "seen": PIXELS, "at": [n, 1]} for n in range(2)])
    result = samples.build(tmp_path, tmp_path, builder_of({"steps": steps}, {"steps": given}))
    (episode,) = tfds.builder_from_directory(result.path).as_dataset("train")
    assert list(map(samples.as_python, episode["steps"])) == [
        {"reward": n, "seen": PIXELS.tolist(), "at": [n, 1]} for n in range(2)
    ]
    assert [step["at"] for step in samples.examples(result)[0]["steps"]] == [[0, 1], [1, 1]]


def test_an_item_reaches_the_worker_as_it_was_given_or_is_refused(tmp_path):
    builder = builder_of({"x": np.int64}, {})
    builder.examples = staticmethod(lambda item, files: [item.meta])
    for item, message in [
        (Item("train", "a", meta={"x": {1: 2}}), "item a .* a key that is not a str"),
        (Item("train", "a", meta=[tmp_path]), "cannot hold a PosixPath"),
        (Item("train", "a", group=7), "group of the item a must be a str"),
    ]:
        builder.items = lambda self, root, item=item: [item]
        with pytest.raises(UsageError, match=message):
            samples.build(tmp_path, tmp_path, builder)
    builder.items = lambda self, root: [Item("train", "a", meta={"x": np.int8(3)})]
    assert samples.examples(samples.build(tmp_path, tmp_path, builder)) == [{"x": 3}]


@pytest.mark.parametrize("size", [1, "size"])
def test_a_file_in_an_items_meta_is_the_same_input_after_it_is_touched(size, tmp_path):
    def items(self, root):
        file = list_files(root).files[0]
        return [Item("train", "a", meta=file._asdict() if size == "size" else file)]

    builder = builder_of({"size": np.int64, "n": np.int64}, {})
    builder.items = items
    builder.examples = staticmethod(lambda it, _: [{"size": it.meta[size], "n": len(it.meta)}])
    source = samples.write_files(tmp_path / "in", {"a": b"abc"})
    samples.build(source, tmp_path / "out", builder)
    os.utime(source / "a", (1, 1))
    result = samples.build(source, tmp_path / "out", builder)
    assert samples.examples(result) == [{"size": 3, "n": 6}]


@pytest.mark.parametrize("helper", [staticmethod(lambda root: root), lambda self: None])
def test_a_setup_that_cannot_be_the_hook_is_refused(helper, tmp_path):
    builder = builder_of({"n": np.int64}, {"n": 7})
    builder.setup = helper
    with pytest.raises(shardwright.UsageError, match="give it another name"):
        samples.build(tmp_path, tmp_path / "out", builder)


def test_a_source_is_needed_only_by_a_builder_that_reads_one(tmp_path, monkeypatch, capsys):
    def status(builder, *more):
        monkeypatch.setattr(find_builder, "find_builder", lambda name: builder)
        return cli.main(["build", "own.py", "--data-dir", str(tmp_path), "--no-throughput", *more])

    builder = builder_of({"x": F.Text()}, {"x": "a"})
    assert status(builder) == 0
    builder.items = lambda self, root: shardwright.find_files(root)
    for each in (builder, ImageFolder):
        assert status(each) == 2
        assert "needs a SOURCE" in capsys.readouterr().err
    source = samples.write_files(tmp_path / "in", ["a.jpg"])
    assert status(ImageFolder, str(source)) == 0


def test_bare_files_from_a_test_folder_do_not_join_train(tmp_path):
    builder = builder_of({"x": F.Text()}, {"x": "a"})
    builder.items = lambda self, root: shardwright.find_files(root)
    source = samples.write_files(tmp_path / "in", ["train/a.jpg", "Test/b.jpg"])
    with pytest.raises(shardwright.BuildError, match=r"bare files under Test.*Item\(split"):
        samples.build(source, tmp_path, builder)
    outside = samples.write_files(tmp_path / "test", ["training/a.jpg", "b.jpg"])
    builder.items = lambda self, root: outside.rglob("*.jpg")
    assert list(samples.build(source, tmp_path, builder).splits) == ["train"]
