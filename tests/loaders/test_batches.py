"""`Dataset.batches`, and `Dataset.to_tf` with a batch size."""

import itertools
import json
import pathlib

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.data import DataLoader

import shardwright
from shardwright import DatasetError, UsageError
from shardwright.readers import record_batches
from shardwright.readers.view import view_of
from shardwright.schema.field import Field, list_of
from tests.readers.tfio_avro import files
from tests.support import records, rows, samples

COUNT = 1003
FIELDS = (
    Field("id", "int"),
    Field("price", "double", nullable=True),
    Field("name", "text"),
    Field("when", "timestamp", unit="us"),
    list_of("embedding", "float"),
    list_of("tokens", "int"),
)
EXAMPLES = [
    {
        "id": n,
        "price": n / 10 if n % 4 else None,
        "name": f"é{n}",
        "when": n,
        "embedding": [float(n)] * 24,
        "tokens": [n] * (n % 3),
    }
    for n in range(COUNT)
]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return rows.store(tmp_path_factory.mktemp("t"), FIELDS, EXAMPLES, "avro")


def ids(batches):
    return [np.asarray(batch["id"]).tolist() for batch in batches]


def flat(batches):
    return list(itertools.chain(*ids(batches)))


@pytest.mark.parametrize("layout", samples.LAYOUTS, ids="-".join)
def test_a_shuffled_epoch_has_each_row_once_and_whole(tmp_path, layout):
    loader = rows.store(tmp_path, FIELDS, EXAMPLES, *layout).batches(100, shuffle=True)
    batches = list(loader)
    assert len(loader) == len(batches) == 11
    assert sorted(flat(batches)) == list(range(COUNT)) != flat(batches)
    for batch in batches:
        numbers, is_null = batch["id"], batch["price_is_null"]
        assert is_null.tolist() == (numbers % 4 == 0).tolist()
        np.testing.assert_array_equal(batch["price"], np.where(is_null, np.nan, numbers / 10))
        assert batch["name"].tolist() == [f"é{n}" for n in numbers]
        assert batch["embedding"].dtype == np.float32
        assert batch["embedding"].tolist() == [[n] * 24 for n in numbers]
        assert [row.tolist() for row in batch["tokens"]] == [[n] * (n % 3) for n in numbers]
        assert all(array.flags.writeable for array in batch.values())


def test_the_seed_and_the_epoch_decide_the_order_whatever_the_batch_size(table):
    assert flat(table.batches(7)) == list(range(COUNT))
    loader = table.batches(64, shuffle=True, seed=1)
    first, second = flat(loader), flat(loader)
    assert first != second
    assert (
        flat(table.batches(9, shuffle=True, seed=1))
        == first
        != flat(table.batches(9, shuffle=True, seed=0))
    )
    loader.set_epoch(1)
    assert flat(loader) == second
    assert list(table[:0].batches(4)) == []
    assert list(map(len, ids(table.batches(500, drop_remainder=True)))) == [500, 500]


@pytest.mark.parametrize("buffer", [None, 5, 150])
def test_ranks_divide_an_epoch_and_resume_it(table, buffer):
    options = {"shuffle": True, "shuffle_buffer": buffer, "world_size": 3, "even_ranks": "pad"}
    options["seed"] = 0
    shares = [ids(table.batches(32, rank=rank, **options)) for rank in range(3)]
    assert [list(map(len, share)) for share in shares] == [[32] * 10 + [15]] * 3
    assert set(np.concatenate(list(itertools.chain(*shares)))) == set(range(COUNT))
    for taken in (1, 5, 10):
        first, resumed = (table.batches(32, rank=rank, **options) for rank in (0, 2))
        ids(itertools.islice(first, taken))
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert ids(resumed) == shares[2][taken:]


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
def test_a_data_loader_gives_tensors_for_nulls_and_embeddings(table):
    batches = table.batches(100, shuffle=True)
    loader = DataLoader(batches, batch_size=None, num_workers=2)
    found = list(itertools.islice(batches.track(loader), 3))
    batches.load_state_dict(batches.state_dict())
    found += loader
    assert sorted(flat(found)) == list(range(COUNT))
    assert len(found) == len(loader)
    batch = next(iter(DataLoader(table.batches(4), batch_size=None)))
    assert (batch["embedding"].dtype, batch["embedding"].shape) == (torch.float32, (4, 24))
    assert batch["price_is_null"].tolist() == [True, False, False, False]
    assert (batch["price"].dtype, batch["when"].dtype) == (torch.float64, torch.int64)


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_tensorflow_batches_cross_shards(tmp_path, name):
    dataset = rows.store(tmp_path, FIELDS, EXAMPLES, name)
    for part, expected in ((dataset, range(COUNT)), (dataset[490:700], range(490, 700))):
        pipeline = part.to_tf(batch_size=100)
        assert ids(pipeline) == [list(expected[n : n + 100]) for n in range(0, len(expected), 100)]
        assert len(pipeline) == -(-len(expected) // 100)
    batch = next(iter(pipeline))
    assert batch["embedding"].to_tensor().shape == (100, 24)
    assert batch["tokens"][:3].to_list() == [[490], [491, 491], []]
    assert list(dataset[:0].to_tf(batch_size=3)) == []
    examples = shardwright.open(tmp_path, features=["embedding"])[500:504].to_tf()
    assert examples.element_spec == {"embedding": tf.TensorSpec([None], tf.float32)}
    assert [each["embedding"][-1] for each in examples] == [500, 501, 502, 503]


def test_groups_of_batches_and_a_checkpoint_between_them(table, tmp_path, monkeypatch):
    monkeypatch.setattr(record_batches, "_GROUP_BYTES", 30_000)
    expected = [list(range(COUNT))[n : n + 50] for n in range(0, COUNT, 50)]
    assert ids(table.batches(50)) == expected
    iterator = iter(table.to_tf(batch_size=50))
    assert ids(itertools.islice(iterator, 7)) == expected[:7]
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    saved = checkpoint.write(str(tmp_path / "checkpoint"))
    assert ids(iterator) == expected[7:]
    checkpoint.read(saved)
    assert ids(iterator) == expected[7:]


def test_tensorflows_own_parser_gives_batches_without_the_c_extension(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.formats.tfrecord.example.fast_path", None)
    monkeypatch.setattr(record_batches, "_GROUP_BYTES", 30_000)
    batches = ids(rows.store(tmp_path, FIELDS, EXAMPLES)[3:].to_tf(batch_size=50))
    assert batches == [list(range(n, n + 50)) for n in range(3, COUNT, 50)]


@pytest.mark.parametrize("size", [0, -1, 2.5, "8"])
def test_a_wrong_batch_size_is_refused(table, size):
    for read in (table.batches, table.to_tf):
        with pytest.raises(UsageError, match="batch_size"):
            read(size)


@pytest.mark.parametrize("layout", samples.LAYOUTS[:4], ids="-".join)
def test_damage_names_the_shard(tmp_path, layout):
    dataset = rows.store(tmp_path, FIELDS, EXAMPLES, *layout)
    shard = pathlib.Path(samples.shard_paths(tmp_path)[1])
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DatasetError, match=shard.name):
        list(dataset.batches(10, shuffle=True))
    with pytest.raises(tf.errors.OpError, match=shard.name):
        list(dataset.to_tf(batch_size=10))


def test_a_sparse_slice_does_not_hold_whole_blocks(table):
    found = view_of(table[::50]).read_serialized(np.arange(21))
    assert sum(map(len, found.buffers)) == np.diff(found.spans[:, 1:]).sum()
    assert flat(table[::50].batches(8)) == list(range(0, COUNT, 50))


def test_media_is_decoded_and_stacked_if_the_sizes_are_equal(tmp_path):
    fields = Field("image", "image"), Field("audio", "audio", nullable=True), list_of("f", "image")
    small, large = samples.jpeg(size=(8, 6)), samples.jpeg(size=(9, 7))
    sound = samples.sound(seconds=0.01)
    examples = [
        {"image": image, "audio": audio, "f": [image] * 2}
        for image, audio in ((small, sound), (small, sound), (small, sound), (large, None))
    ]
    stored = rows.store(tmp_path, fields, [*examples, {**examples[0], "image": small[:99]}])
    assert next(iter(stored.batches(2)))["image"].tolist() == [small, small]
    dataset = shardwright.open(tmp_path, decode=True)
    equal, mixed = dataset[:4].batches(2)
    assert [equal[name].shape for name in ("image", "audio", "f")] == [
        (2, 6, 8, 3),
        (2, 160),
        (2, 2, 6, 8, 3),
    ]
    np.testing.assert_array_equal(mixed["image"][1], dataset[3]["image"])
    assert [frames.shape for frames in mixed["f"]] == [(2, 6, 8, 3), (2, 7, 9, 3)]
    assert [len(samples) for samples in mixed["audio"]] == [160, 0]
    (batch,) = dataset[2:4].to_tf(batch_size=2)
    assert batch["image"][1].to_tensor().shape == (7, 9, 3)
    with pytest.raises(DatasetError, match="1-of-2, record 1"):
        list(dataset.batches(2))


def test_external_files(tmp_path):
    given = [{"id": 0, "score": 0.5, "tags": [b"a", b"b"]}, {"id": 1}, {"id": 2, "score": 1.5}]
    path = tmp_path / "a.tfrecord"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in given:
            writer.write(records.example(row))
    schema = files.record(id="long", score=["null", "float"], tags=["null", files.array("string")])
    avro_rows = [
        {"score": None, **row, "tags": ["a", "b"] if "tags" in row else None} for row in given
    ]
    for each in (path, files.write(tmp_path / "a.avro", schema, avro_rows)):
        dataset = shardwright.open(each)
        (ours,), (tensors,) = dataset.batches(5), dataset.to_tf(batch_size=5)
        for batch in (ours, tensors):
            np.testing.assert_array_equal(batch["score"], [0.5, np.nan, 1.5])
            np.testing.assert_array_equal(batch["score_is_null"], [False, True, False])
            np.testing.assert_array_equal(batch["tags_is_null"], [False, True, True])
        assert [tags.tolist() for tags in ours["tags"]] == [["a", "b"], [], []]
    view = view_of(shardwright.open(path))
    assert view.selection.column_decoder().decode(view.read_serialized(np.arange(3)))


def test_a_dataset_on_gcs(tmp_path, gcs):
    dataset = shardwright.open(rows.build(tmp_path, 300, "gs://bucket/d"))
    in_order = [example["number"] for example in dataset]
    gcs.log.clear()
    shuffled = np.concatenate([batch["number"] for batch in dataset.batches(64, shuffle=True)])
    assert sorted(shuffled) == list(range(300))
    assert len(gcs.log) < 6
    assert np.concatenate([batch["number"] for batch in dataset.to_tf(64)]).tolist() == in_order


def test_batches_import_no_framework(table):
    program = (
        "import sys, shardwright; list(shardwright.open(sys.argv[1]).batches(8)); "
        "assert not {'tensorflow', 'torch', 'apache_beam'} & set(sys.modules)"
    )
    samples.run("python", "-c", program, table.path)
