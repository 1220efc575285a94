"""A dataset that stock TFDS built has the fields and values of ours from the same builder."""

import contextlib
import functools
import json
import pathlib
import sys

import apache_beam as beam
import numpy as np
import pytest
import soundfile
import tensorflow as tf
import tensorflow_datasets as tfds
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardwright
from shardwright import DatasetError
from shardwright.formats.tfds import connectors, features_json, mapping
from shardwright.formats.tfds.serialized import serialized_fields
from shardwright.pipelines import cli, convert
from shardwright.readers.opening import ResolvedPath
from shardwright.schema.field import Field, list_of
from tests.support import records, samples
from tests.support.tfds_builders import F, builder_class, by_stock_tfds, make

PIXELS = np.asarray(samples.picture(1, (8, 8)))


class Shouted(F.Text):
    def encode_example(self, text):
        return super().encode_example(text.upper())


class Opaque(F.FeatureConnector):
    def get_tensor_info(self):
        return F.TensorInfo(shape=(), dtype=np.str_)

    def encode_example(self, text):
        return text.upper()


def varied_features():
    return {
        "label": F.ClassLabel(names=["no", " yes"]),
        "samples": F.Audio(sample_rate=8000),
        "recording": F.Audio(sample_rate=8000, file_format="wav", lazy_decode=True),
        "depth": F.Image(shape=(2, 2, 1), dtype=np.float32),
        "deep": F.Image(dtype=np.uint16),
        "video": F.Video(shape=(2, 8, 8, 3)),
        "matrix": F.Tensor(shape=(2, 3), dtype=np.int16),
        "free": F.Tensor(shape=(None, None), dtype=np.int32, encoding="zlib"),
        "double": np.float64,
        "pose": F.Tensor(shape=(2,), dtype=np.float64),
        "any": F.Image(shape=(8, 8, None)),
        "mask": F.LabeledImage(labels=["sky", "sea"]),
        "maybe": F.Scalar(dtype=np.int64, optional=True),
        "pair": F.Sequence(np.int64, length=2),
        "words": F.Tensor(shape=(2,), dtype=np.str_),
        "ragged": F.Sequence(F.Sequence(np.int64)),
        "steps": F.Dataset({"tool": F.ClassLabel(names=["saw", "axe"]), "box": F.BBoxFeature()}),
        "languages": F.TranslationVariableLanguages(["de", "en"]),
    }


def varied_example(number, recording):
    return {
        "label": number % 2,
        "samples": np.arange(number + 1),
        "recording": recording,
        "depth": np.full((2, 2, 1), number / 7, np.float32),
        "deep": PIXELS * np.uint16(200),
        "video": [PIXELS, PIXELS],
        "matrix": np.full((2, 3), number, np.int16),
        "free": np.ones((number + 1, 2), np.int32),
        "double": number / 3,
        "pose": np.array([number / 3, 1]),
        "any": np.dstack([PIXELS, PIXELS[..., :1]]),
        "mask": PIXELS[..., :1] % 2,
        "maybe": number or None,
        "pair": [number, 1],
        "words": ["a", "b"],
        "ragged": [[1] * size for size in range(number)],
        "steps": [{"tool": "axe", "box": F.BBox(0.0, 0.1, 0.5, 1.0)}] * number,
        "languages": {"de": ["ja", "doch"], "en": "yes"},
    }


def builder_of(features, examples):
    """`features` is a function that returns the top-level feature."""
    return builder_class(
        {},
        lambda self, dl_manager: {"train": enumerate(examples)},
        _info=lambda self: tfds.core.DatasetInfo(builder=self, features=features()),
    )


def built_by_both(folder, features, examples):
    """Returns stock TFDS's builder, and the path of our dataset."""
    kind = builder_of(features, examples)
    ours = shardwright.build(make(kind, folder / "ours"), progress=False)
    return by_stock_tfds(kind, folder / "stock"), ours.path


def by_name(fields):
    """features.json does not keep the order of features."""
    ordered = sorted(fields, key=lambda field: field.name)
    return tuple(field.replace(children=by_name(field.children)) for field in ordered)


def fields_at(path):
    return by_name(ResolvedPath(path).manifest.fields)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("audio") / "ramp.wav"
    soundfile.write(path, np.arange(100, dtype=np.int16), 8000)
    return path


@pytest.fixture(scope="module")
def varied(tmp_path_factory, recording):
    examples = [varied_example(number, recording) for number in range(3)]
    folder = tmp_path_factory.mktemp("varied")
    return built_by_both(folder, lambda: F.FeaturesDict(varied_features()), examples)


def test_the_fields_and_the_values_are_ours(varied):
    stock, ours = varied
    assert fields_at(stock.data_dir) == fields_at(ours)
    found, expected = (list(shardwright.open(path, decode=True)) for path in (stock.data_dir, ours))
    np.testing.assert_equal(found, expected)
    assert {example["maybe"] for example in found} == {None, 1, 2}
    joined = shardwright.open([stock.data_dir, ours], decode=True)
    np.testing.assert_equal(list(joined), expected * 2)


@pytest.mark.parametrize("name", ["depth", "double", "samples", "pose", "any", "free", "ragged"])
def test_the_decoded_values_are_stock_tfds_s(name, varied):
    stock, _ = varied
    dataset = shardwright.open(stock.data_dir, decode=True, features=[name])
    decoders = tfds.decode.PartialDecoding({name: True})
    theirs = stock.as_dataset(split="train", decoders=decoders)
    for ours, tensors, expected in zip(dataset, dataset.to_tf(), theirs, strict=True):
        wanted = expected[name]
        assert tensors[name].dtype == wanted.dtype
        if isinstance(wanted, tf.RaggedTensor):
            assert tensors[name].to_list() == ours[name] == wanted.to_list()
        else:
            np.testing.assert_array_equal(tensors[name], wanted, strict=True)
            np.testing.assert_array_equal(ours[name], wanted.numpy(), strict=True)


def test_the_audio_loader_takes_samples_and_files_alike(tmp_path):
    tone = (20_000 * np.sin(np.arange(4000) / 9)).astype(np.int16)
    soundfile.write(tmp_path / "tone.wav", tone, 8000)

    def features():
        lazy = F.Audio(sample_rate=8000, file_format="wav", lazy_decode=True)
        return F.FeaturesDict(
            {"file": lazy, "samples": F.Audio(sample_rate=8000), "deep": F.Audio()}
        )

    example = {
        "file": tmp_path / "tone.wav",
        "samples": tone.astype(int),
        "deep": tone.astype(int) << 16,
    }
    dataset = shardwright.open(by_stock_tfds(builder_of(features, [example]), tmp_path).data_dir)

    def load(name, **options):
        (batch,) = shardwright.AudioLoader(dataset, feature=name, shuffle=False, **options)
        return batch[name]

    for options in ({}, {"seconds": 0.1}, {"seconds": 0.1, "sample_rate": 16_000, "mono": True}):
        np.testing.assert_array_equal(
            load("samples", **options), load("file", **options), strict=True
        )
    np.testing.assert_array_equal(load("deep", sample_bits=32), load("file"))
    with pytest.raises(DatasetError, match="do not fit 16 bits; pass sample_bits"):
        load("deep")
    with pytest.raises(shardwright.UsageError, match="does not record the sample rate"):
        load("deep", seconds=1)


def test_the_features_are_tfds_s_own(varied):
    stock, ours = varied
    expected = tfds.builder_from_directory(stock.data_dir).info.features.to_json()
    for path in (stock.data_dir, ours):
        features = shardwright.open(path).features
        assert features.to_json() == expected
        assert features["steps"]["tool"].names == ["saw", "axe"]
        assert features["mask"].names == ["sky", "sea"]


@pytest.mark.parametrize("file_format", [None, "tfrecord", "avro"])
def test_a_part_of_a_nested_feature_is_selected(file_format, varied, tmp_path):
    path = varied[0].data_dir
    if file_format:
        path = convert.run(path, file_format, str(tmp_path)).path
    expected = [
        {"label": each["label"], "steps": [{"tool": step["tool"]} for step in each["steps"]]}
        for each in shardwright.open(path)
    ]
    dataset = shardwright.open(path, features=["steps/tool", "label"])
    assert list(dataset) == [dataset[n] for n in range(3)] == expected
    (batch,) = dataset.batches(3)
    assert list(map(len, batch["steps"].pop("tool"))) == [len(each["steps"]) for each in expected]
    assert batch["steps"] == {}
    assert list(dataset.to_tf().element_spec["steps"].element_spec) == ["tool"]
    steps = dataset.features["steps"]
    assert (type(steps), list(steps.feature), len(dataset.features)) == (F.Dataset, ["tool"], 2)
    with pytest.raises(shardwright.UsageError, match="'steps/box'"):
        shardwright.open(path, features=["steps/boxes"])


def test_an_irregular_part_leaves_the_other_steps_nested(tmp_path):
    def features():
        step = {"words": F.Tensor(shape=(2,), dtype=np.str_), "reward": np.float32, "nothing": {}}
        return F.FeaturesDict({"steps": F.Dataset(step)})

    examples = [{"steps": [{"words": ["a", "b"], "reward": 0.5, "nothing": {}}] * 2}]
    stock, ours = built_by_both(tmp_path, features, examples)
    expected = [{"steps": [{"reward": 0.5}] * 2, "steps/words": [b"a", b"b"] * 2}]
    assert list(shardwright.open(stock.data_dir)) == list(shardwright.open(ours)) == expected


def test_audio_and_a_float_image_leave_the_others_their_names_and_shapes(varied):
    stock, _ = varied
    dataset = shardwright.open(stock.data_dir, decode=True)
    fields = {field.name: field for field in fields_at(stock.data_dir)}
    assert dataset.class_names == ["no", " yes"]
    assert fields["steps"].element.children[1].class_names == ("saw", "axe")
    assert fields["recording"] == Field("recording", "audio", sample_rate=8000)
    np.testing.assert_equal(dataset[0]["deep"], PIXELS * np.uint16(200))
    fixed = shardwright.open(stock.data_dir, decode=True, features=["matrix", "pair", "video"])
    shapes = {name: spec.shape.as_list() for name, spec in fixed.to_tf(3).element_spec.items()}
    assert shapes == {"matrix": [None, 2, 3], "pair": [None, 2], "video": [None, 2, 8, 8, 3]}


def test_reading_audio_and_video_imports_neither_tensorflow_nor_tfds(varied):
    stock, _ = varied
    program = (
        "import sys, shardwright; list(shardwright.open(sys.argv[1], decode=True)); "
        "print({'tensorflow', 'tensorflow_datasets', 'apache_beam'} & set(sys.modules))"
    )
    assert samples.run("python", "-c", program, stock.data_dir).stdout.strip() == "set()"


def test_a_conversion_keeps_the_features(varied, tmp_path):
    stock, _ = varied
    avro = convert.run(stock.data_dir, "avro", str(tmp_path)).path
    back = convert.run(avro, "tfrecord", str(tmp_path)).path
    assert (
        samples.contents(back)["features.json"] == samples.contents(stock.data_dir)["features.json"]
    )
    before, after = (
        [tf.train.Example.FromString(record) for record in records.read(samples.shard_paths(path))]
        for path in (stock.data_dir, back)
    )
    assert after == before


def test_both_can_be_inspected(varied, tmp_path):
    stock, ours = varied
    for path in (stock.data_dir, ours):
        assert cli.main(["inspect", path, f"--html={tmp_path}/page.html"]) == 0


def test_an_old_dataset_with_points_and_nested_labels_is_verified_and_measured(tmp_path):
    def features():
        things = F.Sequence({"kind": F.ClassLabel(names=["p", "q"]), "box": F.BBoxFeature()})
        return F.FeaturesDict({"image": F.Image(), "things": things})

    examples = [{"image": PIXELS, "things": [{"kind": 1, "box": F.BBox(0.0, 0.0, 0.5, 1.0)}] * 2}]
    path = pathlib.Path(by_stock_tfds(builder_of(features, examples), tmp_path).data_dir)
    (path / "features.json").unlink()
    info = json.loads((path / "dataset_info.json").read_text())
    (path / "dataset_info.json").write_text(json.dumps({k: info[k] for k in ("name", "splits")}))
    assert shardwright.open(path).class_names == ["p", "q"]
    assert cli.main(["verify", str(path)]) == 0
    assert cli.main(["throughput", str(path), "--seconds=0.02"]) == 0


def list_of_dicts():
    return F.Sequence({"word": F.Text(), "tag": F.ClassLabel(names=["noun", "verb"])})


def test_a_top_level_sequence_is_a_list_for_each_name(tmp_path):
    examples = [{"word": ["go", "home"], "tag": [1, 0]}]
    stock, ours = built_by_both(tmp_path, list_of_dicts, examples)
    assert fields_at(stock.data_dir) == fields_at(ours)
    dataset = shardwright.open(stock.data_dir)
    assert (list(dataset), dataset.class_names) == (examples, ["noun", "verb"])


def test_only_what_features_json_does_not_say_is_inferred(tmp_path):
    def features():
        step = {"said": Opaque(), "tool": F.ClassLabel(names=["saw", "axe"])}
        return F.FeaturesDict({"own": Shouted(), "steps": F.Sequence(step)})

    examples = [{"own": "a", "steps": [{"said": "b", "tool": 1}] * 2}]
    stock = by_stock_tfds(builder_of(features, examples), tmp_path)
    dataset = shardwright.open(stock.data_dir)
    assert list(dataset) == [{"own": "A", "steps": [{"tool": 1}] * 2, "steps/said": ["B", "B"]}]
    assert dataset.class_names == ["saw", "axe"]
    assert type(dataset.features["own"]) is F.Text
    assert set(dataset.features) == {"own", "steps", "steps/said"}
    (batch,) = dataset.batches(1)
    assert (batch["own"].tolist(), batch["steps"]["tool"].tolist()) == (["A"], [[1, 1]])
    avro = convert.run(stock.data_dir, "avro", str(tmp_path / "out")).path
    assert list(shardwright.open(avro)) == list(dataset)


def older_form(feature, has_protos):
    """Returns features.json as older releases of TFDS wrote it."""
    if has_protos:
        described = feature.to_json()
        return {**described, "content": json.dumps(described["content"])}
    inner = functools.partial(older_form, has_protos=False)
    if isinstance(feature, F.FeaturesDict):
        content = {name: inner(child) for name, child in feature.items()}
    elif isinstance(feature, F.Video):
        content = {"shape": feature.shape, "encoding_format": "png", "ffmpeg_extra_args": []}
    elif isinstance(feature, F.Sequence):
        content = {"feature": inner(feature.feature), "length": feature._length}
    elif isinstance(feature, F.Audio):
        content = {"shape": [None], "dtype": "int64", "file_format": None, "sample_rate": 8000}
    else:
        content = {"shape": feature.shape, "dtype": np.dtype(feature.np_dtype).name}
    return {"type": feature._fully_qualified_class_name, "content": content}


@pytest.mark.parametrize("has_protos", [False, True])
def test_the_older_forms_of_the_file_give_the_same_fields(has_protos, tmp_path):
    chosen = {name: varied_features()[name] for name in ("samples", "video", "pair", "matrix")}
    features = F.FeaturesDict({**chosen, "extra": {"rewards": F.Dataset(np.int32)}})
    (tmp_path / "features.json").write_text(json.dumps(older_form(features, has_protos)))
    fields = mapping.fields_of(features_json.read(str(tmp_path)))
    assert fields == by_name(serialized_fields(features))
    assert by_name(serialized_fields(connectors.features_of(str(tmp_path), fields))) == fields
    assert features_json.dataset_paths(str(tmp_path)) == [("extra", "rewards")]


def test_a_class_that_is_named_inside_a_string_of_json_is_not_loaded(tmp_path):
    inner = json.dumps({"poem": {"type": "this.Feature", "content": {}}})
    name = F.FeaturesDict({})._fully_qualified_class_name
    described = {"pythonClassName": name, "jsonFeature": {"json": inner}}
    (tmp_path / "features.json").write_text(json.dumps(described))
    assert features_json.read(str(tmp_path)).members["poem"].kind == "unknown"
    with pytest.raises(ValueError, match="not a TFDS feature"):
        connectors.from_json(described)
    assert "this" not in sys.modules


@pytest.mark.parametrize("text", [b"{", b"[1]", b'{"featuresDict": 3}', b'{"type": "a.B"}'])
def test_a_damaged_file_is_named(text, varied, tmp_path):
    files = {**samples.contents(varied[0].data_dir), "features.json": text}
    with pytest.raises(DatasetError, match=r"features\.json is damaged"):
        shardwright.open(samples.write_files(tmp_path, files))


def pair_and_deep_image():
    return F.FeaturesDict({name: varied_features()[name] for name in ("pair", "deep")})


@contextlib.contextmanager
def recording_plain_fields():
    """Makes builds record only the type of each key, which is all that older ones knew of these."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapping, "_is_regular", lambda *_: False)
        yield


@pytest.mark.parametrize("file_format", ["tfrecord", "avro"])
@pytest.mark.parametrize(
    ("features", "example", "fields"),
    [
        (
            pair_and_deep_image,
            {"pair": [1, 2], "deep": PIXELS * np.uint16(200)},
            (list_of("pair", "int"), Field("deep", "bytes")),
        ),
        (
            list_of_dicts,
            {"word": ["go"], "tag": [1]},
            (list_of("word", "bytes"), list_of("tag", "int")),
        ),
    ],
)
def test_an_update_keeps_fields_that_have_less_detail(
    features, example, fields, file_format, tmp_path
):
    examples = [example]
    kind = builder_of(features, examples)
    build = functools.partial(shardwright.build, progress=False, format=file_format)
    with recording_plain_fields():
        path = build(make(kind, tmp_path)).path
    before = list(shardwright.open(path))
    examples.append(example)
    build(make(kind, tmp_path), update=True)
    assert ResolvedPath(path).manifest.fields == fields
    assert list(shardwright.open(path)) == before * 2


def test_a_sink_finds_its_dataset_current_although_its_fields_have_less_detail(tmp_path):
    def write():
        with beam.Pipeline(FnApiRunner()) as pipeline:
            pairs = pipeline | beam.Create([(0, {"pair": [1, 2]})])
            features = {"pair": F.Sequence(np.int64, length=2)}
            _ = pairs | shardwright.WriteDataset(tmp_path, "pairs", features)
        return samples.contents(tmp_path / "pairs/tfrecord/1.0.0")

    with recording_plain_fields():
        before = write()
    assert write() == before
