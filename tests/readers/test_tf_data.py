"""`Dataset.to_tf` on damaged shards, and every reader on features that are seldom used."""

import dataclasses
import pathlib
import pickle

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

import shardwright
from shardwright.builders.video_sequences import VideoSequences
from shardwright.loaders import processes
from tests.support import rows, samples


@dataclasses.dataclass
class TwoRows:
    root: str

    def list(self):
        return shardwright.Listing(
            [shardwright.Item("train", "a", (shardwright.FileRange("a", 1),))]
        )

    def load(self, item, files):
        for count in (0, 2):
            yield {
                "image": samples.jpeg(),
                "frames": [samples.jpeg(size=(8, 6))] * count,
                "mask": np.array([True, False]),
                "hash": 2**63 + count,
            }


class Unusual(shardwright.Builder):
    def source(self, root):
        return TwoRows(root)

    def features(self, listing):
        features = tfds.features
        return features.FeaturesDict(
            {
                "image": features.Image(),
                "frames": features.Sequence(features.Image()),
                "mask": features.Tensor(shape=(2,), dtype=np.bool_, encoding="bytes"),
                "hash": np.uint64,
            }
        )


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unusual")
    return samples.build(samples.write_files(folder / "in", {"a": b"a"}), folder, Unusual).path


def test_an_empty_list_of_images_and_packed_booleans(unusual):
    pipeline = shardwright.open(unusual, decode=True).to_tf()
    assert pipeline.element_spec["frames"].shape.as_list() == [None, None, None, 3]
    found = [(each["frames"].shape, each["mask"].tolist()) for each in pipeline.as_numpy_iterator()]
    assert found == [((0, 0, 0, 3), [True, False]), ((2, 6, 8, 3), [True, False])]


def test_an_image_loader_gives_other_features_as_the_dataset_does(unusual):
    dataset = shardwright.open(unusual)
    (batch,) = shardwright.ImageLoader(dataset, size=8, shuffle=False)
    assert batch["hash"].tolist() == [2**63, 2**63 + 2]
    assert batch["mask"] == [each["mask"] for each in dataset]


def test_an_image_loader_never_cuts_a_depth_map_to_8_bits(tmp_path):
    depth = samples.encoded(Image.fromarray(np.full((4, 4), 40_000, np.uint16)), "PNG")
    source = samples.write_files(tmp_path / "in", {"walk/1.png": depth})
    path = samples.build(source, tmp_path, VideoSequences, video_layout="frame").path
    with pytest.raises(shardwright.UsageError, match="of 8 bits"):
        shardwright.ImageLoader(shardwright.open(path))


def test_an_image_loader_tells_pytorch_of_itself_in_a_spawned_rank(unusual, monkeypatch):
    pickled, marked = pickle.dumps(shardwright.ImageLoader(shardwright.open(unusual))), []
    monkeypatch.setattr(processes, "mark_as_iterable_dataset", marked.append)
    assert len(pickle.loads(pickled)) == 1
    assert marked == [shardwright.ImageLoader]


class Episodes(shardwright.Builder):
    FEATURES = {
        "steps": tfds.features.Dataset(
            {
                "seen": {"image": tfds.features.Image()},
                "action": tfds.features.Tensor(shape=(2,), dtype=np.float32),
                "words": tfds.features.Sequence(tfds.features.Text()),
            }
        ),
        "extra": {"rewards": tfds.features.Dataset(np.int32)},
        "plain": tfds.features.Sequence(np.int64),
    }

    def items(self, root):
        return [shardwright.Item("train", "all")]

    @staticmethod
    def examples(item, files):
        for count in (2, 0, 1):
            images = [np.full((2 + n, 3, 3), n, np.uint8) for n in range(count)]
            steps = [
                {"seen": {"image": image}, "action": [n, 0.5], "words": ["go"] * n}
                for n, image in enumerate(images)
            ]
            yield {"steps": steps, "extra": {"rewards": range(count)}, "plain": [count]}


@pytest.mark.parametrize("layout", ["tfrecord", "avro", "stock"])
def test_a_dataset_feature_is_a_nested_dataset_as_in_tfds(tmp_path, layout):
    result = samples.build(tmp_path, tmp_path, Episodes)
    expected, path = samples.through_tfds(result), pathlib.Path(result.path)
    if layout == "avro":
        path = samples.build(tmp_path, tmp_path, Episodes, config="avro").path
    elif layout == "stock":
        (path / "manifest.json").unlink()
        info = path / "dataset_info.json"
        info.write_text(info.read_text().replace('"shardwright"', '"episodes"'))
    pipeline = shardwright.open(path, decode=True).to_tf()
    assert isinstance(pipeline.element_spec["steps"], tf.data.DatasetSpec)
    assert isinstance(pipeline.element_spec["extra"]["rewards"], tf.data.DatasetSpec)
    assert isinstance(pipeline.element_spec["plain"], tf.TensorSpec)
    assert list(map(samples.as_python, pipeline)) == expected
    assert [len(episode["steps"]) for episode in expected] == [2, 0, 1]
    assert set(shardwright.open(path, features=["plain"]).to_tf().element_spec) == {"plain"}


class StockEpisodes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = "1.0.0"

    def _info(self):
        strip = tfds.features.Tensor(shape=(2, None), dtype=np.int32, encoding="zlib")
        steps = {"image": tfds.features.Image(), "strip": strip, "reward": np.float32}
        features = {
            "steps": tfds.features.Dataset(steps),
            "box": tfds.features.BBoxFeature(),
            "words": tfds.features.Sequence(tfds.features.Sequence(tfds.features.Text())),
        }
        return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for key in range(1, 4):
            image = np.full((2, 3, 3), key, np.uint8)
            steps = [
                {"image": image, "strip": np.full((2, n + 1), n, np.int32), "reward": n}
                for n in range(key)
            ]
            box = tfds.features.BBox(0.0, 0.0, 0.5, 0.25 * key)
            yield key, {"steps": steps, "box": box, "words": [["a"] * key, []]}


def test_the_records_of_a_stock_builder(tmp_path):
    result = shardwright.build(StockEpisodes(data_dir=tmp_path), progress=False)
    expected, dataset = samples.through_tfds(result), shardwright.open(result.path, decode=True)
    assert list(map(samples.as_python, dataset.to_tf())) == expected
    strips = [[step["strip"] for step in episode["steps"]] for episode in expected]
    (ours,), (tensors,) = dataset.batches(3), dataset.to_tf(batch_size=3)
    assert [[each.tolist() for each in row] for row in ours["steps"]["strip"]] == strips
    assert tensors["steps"]["strip"].to_list() == strips
    assert ours["box"].tolist() == tensors["box"].numpy().tolist() == [e["box"] for e in expected]


def test_an_error_names_the_shard_and_the_record(tmp_path):
    dataset = shardwright.open(rows.build(tmp_path, 40))
    whole, part = dataset.to_tf(), dataset[22:].to_tf()
    tf.train.Checkpoint(iterator=iter(whole)).write(str(tmp_path / "checkpoint"))
    shard = samples.shard_paths(dataset.path)[1]
    index = pathlib.Path(dataset.path, "index", f"{shard.name}.idx")
    data = bytearray(shard.read_bytes())
    data[int(index.read_text().splitlines()[7].split()[0]) + 20] ^= 1
    shard.write_bytes(data)
    for pipeline, valid in ((whole, 27), (part, 5)):
        found = []
        with pytest.raises(tf.errors.OpError, match=f"{shard.name}, record 7: it is damaged"):
            found.extend(pipeline)
        assert len(found) == valid
    shard.unlink()
    with pytest.raises(tf.errors.OpError, match=f"{shard.name}, record 0"):
        list(whole)


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_pass_never_mixes_a_dataset_with_its_replacement(is_joined, tmp_path):
    """The shards of both have the same names and sizes."""
    fields = [shardwright.Field("text", "text")]

    def store(name, letter):
        (tmp_path / name).mkdir()
        rows.store(tmp_path / name, fields, [{"text": letter * 100_000}] * 200)
        return tmp_path / name

    path, new = store("rows", "a"), store("new", "b")
    dataset = shardwright.open([store("first", "a"), path] if is_joined else path).to_tf()
    examples = iter(dataset)
    letters = {next(examples)["text"].numpy()[:1]}
    path.rename(tmp_path / "old")
    new.rename(path)
    for each_pass in (examples, dataset):
        with pytest.raises(tf.errors.InvalidArgumentError, match="rows was replaced"):
            letters.update(example["text"].numpy()[:1] for example in each_pass)
    assert letters == {b"a"}
