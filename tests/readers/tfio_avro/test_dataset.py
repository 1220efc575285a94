import itertools
import json
import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

import shardwright
from shardwright import DatasetError, UsageError, storage
from shardwright.readers.tfio_avro.dataset import make_avro_record_dataset
from shardwright.readers.tfio_avro.features import VarLenFeatureWithRank
from tests.readers.tfio_avro.files import array, mapping, record, write
from tests.support import samples

NUMBER = record(x="long")
X = {"x": tf.io.FixedLenFeature([], tf.int64)}


def numbers(path, values, **options):
    return write(path, NUMBER, [{"x": value} for value in values], **options)


def once(pattern, features=None, batch_size=100, **options):
    options = {"num_epochs": 1, "shuffle": False, **options}
    return make_avro_record_dataset(pattern, features, batch_size, **options)


def column(dataset, key="x"):
    return [value for batch in dataset for value in batch[key].numpy().tolist()]


def only_batch(dataset):
    (batch,) = dataset
    ragged = {key: value for key, value in batch.items() if isinstance(value, tf.SparseTensor)}
    dense = batch | {key: tf.sparse.to_dense(value) for key, value in ragged.items()}
    return {key: value.numpy().tolist() for key, value in dense.items()}


@pytest.fixture(scope="module")
def built(pets, tmp_path_factory):
    return samples.build(pets, tmp_path_factory.mktemp("avro"), config="avro", num_shards=3).path


@pytest.fixture
def copy(built, tmp_path):
    return pathlib.Path(shutil.copytree(built, tmp_path / "copy"))


def test_the_tutorial_of_tensorflow_io(shared_data):
    features = {
        "features[*]": VarLenFeatureWithRank(dtype=tf.int32),
        "label": tf.io.FixedLenFeature(shape=[], dtype=tf.int32, default_value=-100),
        "dataType": tf.io.FixedLenFeature(shape=[], dtype=tf.string),
    }
    call = {
        "file_pattern": [str(shared_data / "avro/train.avro")],
        "reader_schema": (shared_data / "avro/train.avsc").read_text(),
        "features": features,
        "shuffle": False,
        "batch_size": 3,
        "num_epochs": 1,
    }
    dataset = make_avro_record_dataset(**call)
    assert column(dataset, "label") == [-100, 2, 3, 4]
    assert column(dataset, "dataType") == [b"TRAINING"] * 2 + [b"VALIDATION"] * 2
    lists = [tf.RaggedTensor.from_sparse(batch["features[*]"]).to_list() for batch in dataset]
    assert lists == [[[0, 0, 0, 1, 4], [0, 0], [0]], [[1]]]
    dataset = make_avro_record_dataset(**call, num_parallel_reads=16, drop_final_batch=True)
    assert column(dataset, "label") == [-100, 2, 3]


def test_avros_own_files(shared_data):
    rows = list(map(json.loads, (shared_data / "avro/weather.json").read_text().splitlines()))
    expected = {key: [row[key] for row in rows] * 4 for key in rows[0]}
    expected["station"] = [name.encode() for name in expected["station"]]
    assert only_batch(once(shared_data / "avro/weather*.avro")) == expected
    unions = only_batch(once(shared_data / "avro/withUnion.avro"))
    assert unions["data1:int"] == [0, 123, 3]
    assert unions["data1:int:null"] == [True, False, False]
    assert unions["data2.d1:string"] == [b"", b"", b"text value"]
    batches = list(once(shared_data / "avro/syncInMeta.avro", batch_size=10**6))
    assert len(next(iter(batches[0].values()))) == 6001


def test_features_are_derived_from_the_schema(tmp_path):
    schema = record(
        id="int",
        score=["null", "long"],
        either=["float", "double"],
        grid=array(array("boolean")),
        tags=mapping("long"),
        inner=[record("In", text="string"), "null"],
    )
    rows = [
        {"id": 1, "score": None, "either": 0.5, "grid": [[True]], "tags": {"a": 7}, "inner": None},
        {"id": 2, "score": 0, "either": 2.0, "grid": [], "tags": {}, "inner": {"text": "t"}},
    ]
    assert only_batch(once(write(tmp_path / "a", schema, rows))) == {
        "id": [1, 2],
        "score": [0, 0],
        "score:null": [True, False],
        "either": [0.5, 2.0],
        "grid[*][*]": [[[True]], [[False]]],
        "tags[*].key": [[b"a"], [b""]],
        "tags[*].value": [[7], [0]],
        "inner.text": [b"", b"t"],
        "inner.text:null": [True, False],
    }


def test_schemas_that_are_recursive_or_no_record(tmp_path):
    rows = [{"x": 1, "next": {"x": 2, "next": None}}, {"x": 3, "next": None}]
    path = write(tmp_path / "a", record(x="long", next=["null", "Row"]), rows)
    assert column(once(path, {"next.x": tf.io.FixedLenFeature([], tf.int64, 0)}), "next.x") == [
        2,
        0,
    ]
    with pytest.raises(UsageError, match="next is recursive"):
        once(path)
    assert only_batch(once(write(tmp_path / "b", "long", [4, 5]))) == {"value": [4, 5]}
    assert only_batch(once(write(tmp_path / "c", [NUMBER], [{"x": 4}]))) == {"x": [4]}


def test_our_shards_fields_go_by_their_own_names(tmp_path):
    fields = {"mass_g": ("long", {"doc": "mass [g]"}), "a_b": (array("long"), {"doc": "a b"})}
    schema = {**record("Example", **fields), "namespace": "shardwright"}
    path = write(tmp_path / "a", schema, [{"mass_g": 5, "a_b": [1]}])
    assert only_batch(once(path)) == {"mass [g]": [5], "a b[*]": [[1]]}
    other = write(tmp_path / "b", record(**fields), [{"mass_g": 5, "a_b": [1]}])
    assert set(only_batch(once(other))) == {"mass_g", "a_b[*]"}


def test_files_of_different_schemas_are_read_as_one(tmp_path):
    write(tmp_path / "0.avro", record(x="int"), [{"x": 1}])
    write(tmp_path / "1.avro", record(y="string", x=["long", "null"]), [{"x": 2, "y": "b"}])
    schema = record(x="long", y=("string", {"default": "a"}))
    found = only_batch(once(tmp_path / "*.avro", reader_schema=schema))
    assert found == {"x": [1, 2], "y": [b"a", b"b"]}


def test_a_file_of_several_kinds_of_record(tmp_path):
    schema = [record("Click", url="string"), record("Sale", cents="int")]
    path = write(tmp_path / "a", schema, [("Click", {"url": "u"}), ("Sale", {"cents": 5})])
    assert only_batch(once(path)) == {
        ":Click.url": [b"u", b""],
        ":Click.url:null": [False, True],
        ":Sale.cents": [0, 5],
        ":Sale.cents:null": [True, False],
    }


def test_files_that_count_in_different_units_are_not_mixed(tmp_path):
    for unit in ("micros", "millis"):
        schema = record(x=["null", {"type": "long", "logicalType": f"timestamp-{unit}"}])
        write(tmp_path / unit, schema, [{"x": 7}])
    with pytest.raises(tf.errors.OpError, match=r"as timestamp-millis, and .* as timestamp-micros"):
        list(once(tmp_path / "m*"))
    assert column(once(tmp_path / "m*", reader_schema=NUMBER)) == [7, 7]
    cents, mills = (
        record(x={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": scale})
        for scale in (2, 3)
    )
    with pytest.raises(DatasetError, match="scale 2, and cannot be read as a decimal of scale 3"):
        once(write(tmp_path / "cents", cents, []), reader_schema=mills)


@pytest.mark.parametrize("default", [2**40 + 5, np.array(1.5)])
def test_a_default_is_never_changed_to_fit(tmp_path, default):
    path = write(tmp_path / "a", record(x=["null", "int"]), [{"x": None}])
    with pytest.raises(UsageError, match="default_value"):
        once(path, {"x": tf.io.FixedLenFeature([], tf.int32, default)})


def test_shuffled_features_stay_together(tmp_path):
    rows = [
        {"x": n, "text": str(n), "list": [str(n)] * (n % 4), "two": [n, -n]} for n in range(900)
    ]
    schema = record(x="long", text="string", list=array("string"), two=array("int"))
    for number in range(3):
        write(tmp_path / f"{number}.avro", schema, rows[number::3], "deflate", block_size=200)
    features = X | {
        "text": tf.io.FixedLenFeature([], tf.string),
        "list[*]": VarLenFeatureWithRank(tf.string),
        "two[*]": tf.io.FixedLenFeature([2], tf.int32),
    }
    options = {"shuffle_buffer_size": 100, "reader_buffer_size": 900, "num_parallel_reads": 2}
    found = []
    for batch in once(tmp_path / "*.avro", features, 32, shuffle=True, **options):
        batch["list[*]"] = tf.RaggedTensor.from_sparse(batch["list[*]"])
        found += zip(*(batch[key].numpy() for key in features), strict=True)
    assert sorted(x for x, *_ in found) == list(range(900)) != [x for x, *_ in found]
    for x, text, texts, two in found:
        assert (text, list(texts), list(two)) == (b"%d" % x, [text] * (x % 4), [x, -x])


def test_a_seed_fixes_the_orders_and_each_epoch_has_its_own(tmp_path):
    path = numbers(tmp_path / "a", range(50))

    def shuffled(seed):
        return once(path, X, shuffle=True, shuffle_seed=seed, num_epochs=2)

    dataset = shuffled(1)
    first, second = column(dataset), column(dataset)
    assert sorted(first[:50]) == sorted(first[50:]) == list(range(50))
    assert first[:50] != first[50:]
    assert second != first == column(shuffled(1)) != column(shuffled(2))
    orders = []
    for seed in (5, 5, None):
        tf.random.set_seed(seed)
        orders.append(column(shuffled(None)))
    assert orders[0] == orders[1] != orders[2]


def test_shapes_are_static_where_they_can_be(tmp_path):
    path = write(tmp_path / "a", record(x="long", a=array("int"), b=array("int")), [])
    features = X | {
        "a[*]": VarLenFeatureWithRank(tf.int32),
        "b[*]": tf.io.FixedLenFeature([None], tf.int32, 0),
    }
    for epochs, size in ((1, None), (None, 8)):
        dataset = once(path, features, 8, num_epochs=epochs)
        assert dataset.element_spec == {
            "x": tf.TensorSpec([size], tf.int64),
            "a[*]": tf.SparseTensorSpec([size, None], tf.int32),
            "b[*]": tf.TensorSpec([size, None], tf.int32),
        }
        assert list(dataset) == []  # With no records, even an endless dataset ends.


def test_keras_learns_from_it(tmp_path):
    points = np.random.default_rng(0).normal(size=(256, 2)).tolist()
    rows = [{"point": [a, b], "y": 2 * a - b} for a, b in points]
    path = write(tmp_path / "a", record(point=array("float"), y="float"), rows)
    features = {
        "point[*]": tf.io.FixedLenFeature([2], tf.float32),
        "y": tf.io.FixedLenFeature([1], tf.float32),
    }
    dataset = make_avro_record_dataset(path, features, 32, shuffle_seed=0)
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.SGD(0.2), "mse")
    pairs = dataset.map(lambda batch: (batch["point[*]"], batch["y"]))
    model.fit(pairs, epochs=2, steps_per_epoch=20, verbose=0)
    assert model.get_weights()[0].ravel() == pytest.approx([2, -1], abs=0.01)


def test_a_file_is_read_as_it_is_needed(tmp_path, monkeypatch):
    path = write(
        tmp_path / "a", record(x="long", pad="bytes"), [{"x": 1, "pad": bytes(10**5)}] * 400
    )
    ends, read = [], storage.local.LocalFile.read

    def noting(file, offset, size):
        ends.append(offset + size)
        return read(file, offset, size)

    monkeypatch.setattr(storage.local.LocalFile, "read", noting)
    assert column(once(path, X, 4, prefetch_buffer_size=0).take(3)) == [1] * 12
    assert max(ends) < 9 << 20


def test_patterns(tmp_path):
    for number, name in enumerate(["a/1.avro", "a/[1].avro", "b/2.avro", "[b]/3.avro", "c"]):
        numbers(tmp_path / name, [number])
    assert column(once(tmp_path / "a/[1].avro")) == [1]
    assert column(once(tmp_path / "[b]/*.avro")) == [3]
    assert column(once(tmp_path / "?/[^[].avro")) == [0, 2]
    assert column(once(tf.constant([f"{tmp_path}/c", f"{tmp_path}/b/*"]))) == [2, 4]
    with pytest.raises(UsageError, match=r"No file matches .*/d\*"):
        once([tmp_path / "c", tmp_path / "d*"])
    with pytest.raises(UsageError, match="is a folder"):
        once(tmp_path / "a")
    (tmp_path / "manifest.json").write_text('{"entries": []}')
    assert column(once(tmp_path / "c")) == [4]


def test_a_built_dataset_locally_and_on_gcs(built, gcs):
    for name, data in samples.contents(built).items():
        storage.write(f"gs://bucket/pets/{name}", data)
    for folder in (built, "gs://bucket/pets"):
        for pattern, split in ((folder, "train"), (f"{folder}/*-test.avro-*", "test")):
            expected = [example["image"] for example in shardwright.open(built, split)]
            assert column(once(pattern), "image") == expected
    assert len(column(once("gs://bucket/p*/*-train.avro-00000-*"), "label")) > 0


def test_a_flipped_byte_in_a_shard_is_noticed(copy):
    shard = samples.shard_paths(copy)[1]
    valid = shard.read_bytes()
    for at, message in (
        (len(valid) - 99, r"records \d+ to \d+: a block fails"),
        (valid.index(b"Example"), "header"),
    ):
        shard.write_bytes(valid[:at] + bytes([valid[at] ^ 1]) + valid[at + 1 :])
        with pytest.raises(tf.errors.OpError, match=f"{shard.name}.*{message}"):
            list(once(copy))


def test_a_shard_that_is_truncated_or_missing_or_has_anothers_index(copy):
    first, second, third = samples.shard_paths(copy)
    indexes = [copy / f"index/{shard.name}.blocks" for shard in (first, second)]
    last_block = int(indexes[0].read_text().splitlines()[-1].split()[0])
    first.write_bytes(first.read_bytes()[:last_block])
    with pytest.raises(DatasetError, match=f"{first.name} has {last_block} bytes"):
        once(first)
    shutil.copy(*indexes)
    with pytest.raises(tf.errors.OpError, match=f"{indexes[1].name} fails its checksum"):
        list(once(second))
    third.unlink()
    with pytest.raises(DatasetError, match=f"{third.name} is missing"):
        once(copy / "*-train.avro-00002-*")
    (copy / "manifest.json").write_text("{")
    with pytest.raises(DatasetError, match=r"manifest\.json is damaged"):
        once(second)


def test_errors_name_the_file_and_the_record(tmp_path):
    rows = [{"x": None if number in (777, 790) else number} for number in range(1000)]
    path = write(tmp_path / "nulls.avro", record(x=["null", "long"]), rows, block_size=100)
    with pytest.raises(
        tf.errors.OpError, match=r"nulls\.avro, record 777: Feature 'x': it is null"
    ):
        list(once(path, X, reader_buffer_size=500, shuffle=True, num_parallel_reads=2))
    cut = pathlib.Path(numbers(tmp_path / "cut.avro", itertools.repeat(1, 250), block_size=100))
    cut.write_bytes(cut.read_bytes()[:-20])
    with pytest.raises(tf.errors.OpError, match=r"cut\.avro, record 200: the block .* truncated"):
        list(once(cut))
    cut.write_text("x\n1\n")
    with pytest.raises(DatasetError, match=r"cut\.avro: it is not an Avro"):
        once(cut)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": None}, "batch_size must be a whole number"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"num_parallel_reads": 0}, "num_parallel_reads"),
        ({"reader_schema": "train.avsc"}, "reader_schema must be an Avro schema"),
        ({"reader_schema": record(x="lnog")}, "'lnog' is not defined"),
        ({"features": {}}, "at least one key"),
        ({"features": {"x": tf.int64}}, "is not a FixedLenFeature"),
        ({"features": {"x[": X["x"]}}, "cannot be parsed"),
        ({"features": {"x[0]": X["x"]}}, r"\[0\] does not apply to the type long"),
        ({"features": {"x": tf.io.FixedLenFeature([], tf.uint8)}}, "dtype must be one of"),
        ({"features": {"x": tf.io.FixedLenFeature([], tf.int64, "a")}}, "default_value"),
    ],
)
def test_wrong_arguments_are_refused_at_once(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        once(numbers(tmp_path / "a", [1]), **options)


def test_the_docs_example_runs(tmp_path, monkeypatch, capsys):
    page = pathlib.Path(__file__).parents[3] / "docs/avro-to-tf-data.md"
    code = page.read_text().split("```python\n")[1].split("```")[0]
    schema = record(features=array("int"), label=["int", "null"])
    write(tmp_path / "train-0.avro", schema, [{"features": [1], "label": None}])
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert "[-100]" in capsys.readouterr().out


def test_large_batches_beside_a_sparse_feature(tmp_path):
    rows = [{"vector": [n] * 1000, "tags": [n] * (n % 3)} for n in range(700)]
    path = write(tmp_path / "a.avro", record(vector=array("float"), tags=array("long")), rows)
    features = {
        "vector[*]": tf.io.FixedLenFeature([1000], tf.float32),
        "tags[*]": tf.io.VarLenFeature(tf.int64),
    }
    options = {"num_epochs": 1, "shuffle": False, "reader_buffer_size": 8 << 20}
    batches = list(make_avro_record_dataset(path, features, 300, **options))
    assert [len(batch["vector[*]"]) for batch in batches] == [300, 300, 100]
    assert tf.concat([b["vector[*]"] for b in batches], 0).numpy().tolist() == [
        row["vector"] for row in rows
    ]
    tags = [tf.RaggedTensor.from_sparse(batch["tags[*]"]) for batch in batches]
    assert tf.concat(tags, 0).to_list() == [row["tags"] for row in rows]
