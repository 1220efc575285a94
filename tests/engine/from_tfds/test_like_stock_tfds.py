"""An unchanged TFDS builder gives what stock TFDS gives."""

import json
import pathlib

import apache_beam as beam
import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError, UsageError
from shardwright.pipelines import cli
from shardwright.util import forking
from tests.support import samples
from tests.support.tfds_builders import (
    NUMBERED,
    F,
    builder_class,
    by_stock_tfds,
    make,
    numbered,
    rows,
)


class Shouted(F.Text):
    def encode_example(self, text):
        return super().encode_example(text.upper())


def every_feature():
    step = {"frame": F.Image(shape=(8, 8, 3)), "action": F.Tensor(shape=(2,), dtype=np.float64)}
    return {
        "text": F.Text(doc="What was said."),
        "label": F.ClassLabel(names=["no", "yes"]),
        "double": np.float64,
        "small": np.int8,
        "flag": F.Scalar(dtype=np.bool_),
        "file": F.Image(),
        "jpeg": F.Image(encoding_format="jpeg"),
        "depth": F.Image(shape=(None, None, 1), dtype=np.uint16),
        "floats": F.Image(shape=(2, 2, 1), dtype=np.float32),
        "free": F.Tensor(shape=(None, None), dtype=np.int32, encoding="zlib"),
        "samples": F.Audio(sample_rate=8000),
        "video": F.Video(shape=(None, 8, 8, 3)),
        "steps": F.Dataset(step),
        "ragged": F.Sequence(F.Sequence(np.int64)),
        "objects": F.Sequence({"box": F.BBoxFeature(), "name": F.Text()}),
        "languages": F.TranslationVariableLanguages(["de", "en"]),
        "own": Shouted(),
    }


def example_of_every_feature(number, path):
    pixels = np.asarray(samples.picture(number, (8, 8)))
    return {
        "text": f"é{number}",
        "label": ["no", 1][number % 2],
        "double": number / 3,
        "small": -number,
        "flag": number % 3 == 0,
        "file": path,
        "jpeg": pixels,
        "depth": pixels[..., :1] * np.uint16(200),
        "floats": np.full((2, 2, 1), number / 7, np.float32),
        "free": np.ones((number % 3 + 1, 2), np.int32),
        "samples": np.arange(-60, 60 + number) * 300,
        "video": [pixels] * (number % 2 + 1),
        "steps": ({"frame": pixels, "action": [n, 0.1]} for n in range(number % 3)),
        "ragged": [[1] * n for n in range(number % 4)],
        "objects": [{"box": F.BBox(0.0, 0.1, 0.5, 1.0), "name": "cat"}] * (number % 3),
        "languages": {"de": ["ja", "doch"], "en": "yes"},
        "own": "quiet",
    }


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """One builder of every feature, built by stock TFDS and by us."""
    folder = tmp_path_factory.mktemp("both")
    (photo := folder / "photo.jpg").write_bytes(samples.jpeg())

    def splits(self, dl_manager):
        pathlib.Path(self.data_dir, "vocabulary.txt").write_text("yes\n")
        return {"train": generate(self, 40), tfds.Split.TEST: generate(self, 3)}

    def generate(self, count):
        self.info.metadata[f"has_{count}"] = True
        for number in range(count):
            yield f"key-{number}", example_of_every_feature(number, photo)

    def described():
        texts = {
            name: f"The {name}." for name in ("description", "citation", "homepage", "license")
        }
        return {**texts, "supervised_keys": ("text", "label"), "metadata": tfds.core.MetadataDict()}

    kind = builder_class(every_feature, splits, info=described, RELEASE_NOTES={"1.0.0": "First."})
    ours = make(kind, folder / "ours")
    result = shardwright.build(ours, workers=2, progress=False, num_shards=3)
    return by_stock_tfds(kind, folder / "stock", num_shards=3), ours, result


def test_every_feature_decodes_to_the_same_values_in_the_same_order(both):
    stock, ours, _ = both
    for split in ("train", "test", "train[10%:30%]"):
        assert rows(ours, split) == rows(stock, split)


def test_the_folder_and_the_description_are_the_same(both):
    stock, ours, result = both
    assert result.path == ours.data_dir == stock.data_dir.replace("/stock/", "/ours/")
    expected, found = samples.contents(stock.data_dir), samples.contents(result.path)
    assert {name for name in found if name not in expected and "index/" not in name} == {
        "manifest.json",
        ".ledger",
    }
    infos = [json.loads(files.pop("dataset_info.json")) for files in (expected, found)]
    for split in (split for info in infos for split in info["splits"]):
        del split["numBytes"]  # Our PNGs are coded differently.
    assert infos[0] == infos[1]
    for name in (name for name in expected if "-of-" not in name):
        assert found[name] == expected[name]


def test_our_commands_work_on_it(both, tmp_path, capsys):
    stock, _, result = both
    examples = samples.examples(result, "train", decode=True)
    expected = rows(stock, interleave_cycle_length=1)
    assert [each["text"].encode() for each in examples] == [row["text"][1] for row in expected]
    assert examples[5]["depth"].tolist() == expected[5]["depth"][1]
    assert len(list(shardwright.open(result.path).to_tf())) == 40
    for command in (
        ["verify"],
        ["throughput", "--seconds=0.05"],
        ["inspect", f"--html={tmp_path}/a.html"],
    ):
        assert cli.main([command[0], result.path, *command[1:]]) == 0
    path = result.path
    for name in ("avro", "array_record", "tfrecord"):
        assert cli.main(["convert", path, f"--format={name}", f"--data-dir={tmp_path}"]) == 0
        path = f"{tmp_path}/{stock.name}/{name}/1.0.0"
    copy = tfds.builder_from_directory(path)
    assert rows(copy, interleave_cycle_length=1) == expected
    assert (copy.info.citation, copy.info.metadata["has_3"]) == ("The citation.", True)
    assert copy.info.features["text"].doc.desc == "What was said."


def generator(self, dl_manager):
    return {"train": iter(numbered(["a\\b", b"c", 7, *map(str, range(100, 160))]))}


def transform(self, dl_manager):
    return {"train": beam.Create(numbered(range(60))), "test": iter(numbered("xyz"))}


def pcollection(self, dl_manager, pipeline):
    return {"train": pipeline | beam.Create(numbered(range(90, 0, -3)))}


def legacy(self, dl_manager):
    return [tfds.core.SplitGenerator("train", {"count": 30})]


FORMS = {
    "generator": {"splits": generator},
    "transform": {"splits": transform},
    "pipeline": {"splits": pcollection},
    "legacy": {"splits": legacy, "_generate_examples": lambda self, count: numbered(range(count))},
    "legacy on Beam": {
        "splits": legacy,
        "base": tfds.core.BeamBasedBuilder,
        "_generate_examples": tfds.core.BeamBasedBuilder._generate_examples,
        "_build_pcollection": lambda self, root, count: root | beam.Create(numbered(range(count))),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_split_gives_the_same_shards(form, tmp_path):
    kind = builder_class(NUMBERED, **FORMS[form])
    stock, ours = by_stock_tfds(kind, tmp_path / "stock", num_shards=3), make(kind, tmp_path)
    shardwright.build(ours, progress=False, num_shards=3)
    assert ours.info.splits["train"].shard_lengths == stock.info.splits["train"].shard_lengths
    assert rows(ours) == rows(stock)


@pytest.mark.parametrize(
    "splits",
    [
        pcollection,
        lambda self, dl_manager: {"train": numbered([5, 3, 900, 4])},
        lambda self, dl_manager: {"train": numbered("cab")},
    ],
)
def test_disable_shuffling_orders_by_key(splits, tmp_path):
    kind = builder_class(NUMBERED, splits, info=lambda: {"disable_shuffling": True})
    ours = make(kind, tmp_path)
    shardwright.build(ours, progress=False)
    assert rows(ours) == rows(by_stock_tfds(kind, tmp_path / "stock"))


def test_a_builder_of_shards_keeps_their_order(tmp_path):
    shards = [lambda: numbered("ab"), lambda: numbered("cde")]
    members = {"_shard_iterators_per_split": lambda self, dl_manager: {"train": shards}}
    kind = builder_class(NUMBERED, None, tfds.core.dataset_builder.ShardBasedBuilder, **members)
    result = shardwright.build(make(kind, tmp_path), progress=False)
    assert [each["number"] for each in samples.examples(result)] == [0, 1, 0, 1, 2]


@pytest.mark.parametrize("wrap", [iter, beam.Create])
def test_duplicate_keys_are_named_or_ignored(wrap, tmp_path):
    kind = builder_class(NUMBERED, lambda self, dl_manager: {"train": wrap(numbered("abcb"))})
    with pytest.raises(BuildError, match="split train have the key 'b'"):
        shardwright.build(make(kind, tmp_path), progress=False)
    result = shardwright.build(make(kind, tmp_path), progress=False, ignore_duplicates=True)
    kept = sorted(each["number"] for each in samples.examples(result))
    assert kept == [0, 1, 2] or (wrap is beam.Create and kept == [0, 2, 3])


@pytest.mark.parametrize("wrap", [iter, beam.Create])
@pytest.mark.parametrize("bad", [{"number": "seven"}, {"other": 1}, {"number": [1, 2]}])
def test_an_error_names_the_key(wrap, bad, tmp_path):
    examples = [*numbered(range(50)), ("the-bad-one", bad)]
    builder = make(
        builder_class(NUMBERED, lambda self, dl_manager: {"train": wrap(examples)}), tmp_path
    )
    with pytest.raises(BuildError, match="Split train, the example with the key 'the-bad-one'"):
        shardwright.build(builder, progress=False)
    assert not pathlib.Path(builder.data_dir).exists()


def test_values_are_taken_when_they_are_yielded(tmp_path):
    def generate():
        pixels, path = np.zeros((4, 4, 3), np.uint8), tmp_path / "reused.png"
        for number in range(40):
            pixels[:] = number
            path.write_bytes(samples.encoded(samples.Image.fromarray(pixels), "PNG"))
            yield number, {"array": pixels, "file": path, "number": number}

    features = {"array": F.Image(), "file": F.Image(), **NUMBERED}
    kind = builder_class(features, lambda self, dl_manager: {"train": generate()})
    result = shardwright.build(make(kind, tmp_path), workers=2, progress=False)
    for each in samples.examples(result, decode=True):
        assert each["array"].max() == each["file"].max() == each["number"]


def test_forked_processes_write_the_same_bytes(tmp_path, monkeypatch):
    pools = []
    fork = forking.ForkPool
    monkeypatch.setattr(forking, "ForkPool", lambda *given: pools.append(fork(*given)) or pools[-1])
    kind = builder_class(NUMBERED, lambda self, dl_manager: {"train": numbered(range(9000))})
    built = [
        shardwright.build(make(kind, tmp_path / str(n)), workers=n, progress=False) for n in (1, 3)
    ]
    assert len(pools) == 1
    assert samples.contents(built[0].path) == samples.contents(built[1].path)


def test_beam_metadata_and_the_pipelines_result_reach_the_builder(tmp_path):
    def splits(self, dl_manager, pipeline):
        examples = pipeline | beam.Create(numbered("abc"))
        self.info.metadata["count"] = examples | beam.combiners.Count.Globally()
        return {"train": examples}

    def process(self, pipeline_result):
        self.info.metadata["state"] = pipeline_result.state

    described = {"metadata": tfds.core.BeamMetadataDict()}
    kind = builder_class(NUMBERED, splits, info=lambda: described, _process_pipeline_result=process)
    path = shardwright.build(make(kind, tmp_path), progress=False).path
    assert json.loads(pathlib.Path(path, "metadata.json").read_text()) == {
        "count": 3,
        "state": "DONE",
    }


@pytest.mark.parametrize("name", ["avro", "array_record"])
def test_another_format_gets_a_folder_of_its_own(name, tmp_path):
    kind = builder_class(
        {"text": F.Text()}, lambda s, d: {"train": [(n, {"text": str(n)}) for n in range(9)]}
    )
    first, second = (
        shardwright.build(make(kind, tmp_path), progress=False, format=each)
        for each in ("tfrecord", name)
    )
    assert second.path == f"{tmp_path}/{name}/{kind.name}/1.0.0"
    assert samples.examples(second) == samples.examples(first)
    if name == "array_record":
        source = tfds.builder_from_directory(second.path).as_data_source("train")
        assert [row["text"].decode() for row in source] == [
            e["text"] for e in samples.examples(first)
        ]


def test_optional_values_and_bytes_that_are_not_text_are_kept(tmp_path):
    features = {"maybe": F.Tensor(shape=(), dtype=np.int64, optional=True), "text": F.Text()}
    examples = [{"maybe": None, "text": b"\xff"}, {"maybe": 3, "text": b"ok"}]
    kind = builder_class(features, lambda self, dl_manager: {"train": enumerate(examples)})
    builder = make(kind, tmp_path, file_format="array_record")
    result = shardwright.build(builder, progress=False)
    assert samples.examples(result) == list(builder.as_data_source("train"))
    assert sorted(samples.examples(result), key=repr) == examples[::-1]


@pytest.mark.parametrize(
    "method", ["_download_and_prepare", "_example_writer", "download_and_prepare"]
)
def test_a_builder_that_overrides_the_write_is_refused(method, tmp_path):
    kind = builder_class(NUMBERED, generator, **{method: lambda self, **_: None})
    with pytest.raises(UsageError, match=f"overrides {method}"):
        shardwright.build(make(kind, tmp_path))


def test_an_option_for_our_own_builders_is_refused(tmp_path):
    with pytest.raises(UsageError, match="is a TFDS builder, which has no option short_side"):
        shardwright.build(make(builder_class(NUMBERED, generator), tmp_path), short_side=9)
