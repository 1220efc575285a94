import collections
import functools
import itertools
import json
import pathlib
import pickle
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import DatasetError, StepLoader, UsageError
from shardwright.formats.tfds.patches import without_bucket_lookup
from shardwright.loaders import shuffles
from shardwright.readers.shard import ShardReader
from shardwright.storage import local
from tests.support import literal, samples, tfds_builders

F = tfds.features
LENGTHS = (7, 1, 12, 0, 3, 9)
OFFSETS = {
    "observation": [-1, 0],
    "action": range(4),
    "language_instruction": 0,
    "note": [2, -9, 0, 2],
    "count": [0, 1],
    "is_last": 1,
}
LAYOUTS = {
    "tfrecord": {},
    "gzip": {"compression": "gzip"},
    "array_record": {"format": "array_record"},
    "stock tfrecord": {"file_format": "tfrecord"},
    "stock array_record": {"file_format": "array_record"},
}


def features():
    observation = {
        "image": F.Image(shape=(64, 96, 3), encoding_format="png"),
        "wrist": F.Image(shape=(32, 48, 3), encoding_format="jpeg"),
        "depth": F.Image(shape=(32, 48, 1), dtype=np.uint16),
        "distance": F.Image(shape=(8, 12, 1), dtype=np.float32),
        "state": F.Tensor(shape=(2, 3), dtype=np.float64, encoding="zlib"),
    }
    step = {
        "observation": observation,
        "action": F.Tensor(shape=(7,), dtype=np.float32),
        "count": F.Tensor(shape=(2,), dtype=np.int64),
        "is_last": np.bool_,
        "language_instruction": F.Text(),
        "note": F.Text(),
        "words": F.Sequence(F.Text()),
    }
    return {"steps": F.Dataset(step), "number": np.int64}


def make_step(episode, number):
    random = np.random.default_rng([episode, number])
    rows, columns = np.indices((64, 96))
    # Red and green say where a pixel was, and so does the depth.
    image = np.dstack([2 * columns, 2 * rows, random.integers(256, size=rows.shape)])
    return {
        "observation": {
            "image": image.astype(np.uint8),
            "wrist": (image[::2, ::2] * (1, 1, 0) + (0, 0, 9 * number)).astype(np.uint8),
            "depth": (1000 + 2 * columns[::2, ::2, None]).astype(np.uint16),
            "distance": random.random((8, 12, 1), np.float32),
            "state": random.random((2, 3)),
        },
        "action": random.random(7, np.float32),
        "count": [-(episode << 40), number**5],
        "is_last": number == LENGTHS[episode] - 1,
        "language_instruction": f"tâche {episode}",
        "note": "x" * number,
        "words": ["go"] * (number % 3),
    }


def splits(self, manager):
    episodes = (
        (episode, {"steps": [make_step(episode, n) for n in range(length)], "number": episode})
        for episode, length in enumerate(LENGTHS)
    )
    return {"train": episodes}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Returns the folder of the episodes in a layout."""

    @functools.cache
    def build(layout):
        kind, folder = tfds_builders.builder_class(features, splits), tmp_path_factory.mktemp("d")
        if not layout.startswith("stock"):
            builder = tfds_builders.make(kind, folder)
            return shardwright.build(builder, num_shards=2, **LAYOUTS[layout]).path
        builder = tfds_builders.make(kind, folder, **LAYOUTS[layout])
        config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
        with without_bucket_lookup():
            builder.download_and_prepare(download_config=config)
        return builder.data_dir

    return build


@pytest.fixture
def dataset(built):
    return shardwright.open(built("tfrecord"))


@pytest.fixture
def own_copy(built, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return pathlib.Path(shutil.copytree(built("tfrecord"), tmp_path / "1.0.0"))


def places(batches):
    return [
        place
        for batch in batches
        for place in zip(batch["episode_index"].tolist(), batch["step_index"].tolist(), strict=True)
    ]


def all_places(dataset):
    return [(index, n) for index, each in enumerate(dataset) for n in range(len(each["steps"]))]


def flat(step):
    observation = {f"observation/{name}": each for name, each in step["observation"].items()}
    return {**step, **observation}


def check_windows(batches, episodes, offsets):
    for batch in batches:
        for row, (index, step) in enumerate(places([batch])):
            steps = episodes[index]["steps"]
            for name in flat(steps[0]).keys() & batch.keys():
                own = np.array(offsets[name.partition("/")[0]])
                wanted = [
                    flat(steps[n])[name] for n in (step + own.ravel()).clip(0, len(steps) - 1)
                ]
                found = batch[name][row] if own.ndim else [batch[name][row]]
                np.testing.assert_equal(list(found), wanted, name)
                is_pad = (step + own < 0) | (step + own >= len(steps))
                np.testing.assert_array_equal(batch[f"{name}_is_pad"][row], is_pad, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_epoch_has_the_window_at_each_step_once(built, layout):
    dataset = shardwright.open(built(layout))
    loader = StepLoader(dataset, OFFSETS, batch_size=10, workers=2)
    batches = list(loader)
    assert len(batches) == len(loader) == 4
    assert sorted(places(batches)) == all_places(dataset) != places(batches)
    check_windows(batches, list(shardwright.open(built(layout), decode=True)), OFFSETS)
    types = {
        name: (array.dtype.name, array.shape)
        for name, array in batches[0].items()
        if isinstance(array, np.ndarray) and not name.endswith("_is_pad")
    }
    assert types == {
        "observation/image": ("uint8", (10, 2, 64, 96, 3)),
        "observation/wrist": ("uint8", (10, 2, 32, 48, 3)),
        "observation/depth": ("uint16", (10, 2, 32, 48, 1)),
        "observation/distance": ("float32", (10, 2, 8, 12, 1)),
        "observation/state": ("float64", (10, 2, 2, 3)),
        "action": ("float32", (10, 4, 7)),
        "count": ("int64", (10, 2, 2)),
        "is_last": ("bool", (10,)),
        "episode_index": ("int64", (10,)),
        "step_index": ("int64", (10,)),
    }
    for row, (index, step) in enumerate(places(batches[:1])):
        given = flat(make_step(dataset[index]["number"], step))
        for name in ("observation/image", "observation/depth", "observation/distance"):
            assert np.array_equal(batches[0][name][row, 1], given[name])


def test_a_list_inside_a_step_and_a_slice_of_the_episodes(built):
    offsets = {"words": [0, 1], "action": 0}
    part = shardwright.open(built("tfrecord"), decode=True)[5:0:-2]
    batches = list(StepLoader(part, offsets, 4, shuffle=False))
    assert places(batches) == all_places(part)
    check_windows(batches, list(part), offsets)


@pytest.mark.parametrize("layout", ["tfrecord", "array_record", "stock tfrecord"])
def test_it_reads_only_the_bytes_of_its_windows(built, layout, monkeypatch):
    offsets = {"observation/image": 0, "action": range(4), "count": [0, 5]}
    list(StepLoader(shardwright.open(built(layout)), offsets))  # This makes the index.
    dataset = shardwright.open(built(layout))
    frames = sum(len(step["observation"]["image"]) for each in dataset for step in each["steps"])
    sizes, read = [], local.LocalFile.read

    def counted(self, offset, size):
        sizes.append(size)
        return read(self, offset, size)

    monkeypatch.setattr(local.LocalFile, "read", counted)
    monkeypatch.delattr(ShardReader, "read")
    assert len(places(StepLoader(dataset, offsets))) == sum(LENGTHS)
    assert frames < sum(sizes) < 1.05 * frames


def test_the_shuffle_is_of_all_steps_and_new_in_each_epoch(dataset):
    loader = StepLoader(dataset, {"is_last": 0}, sum(LENGTHS), workers=1)
    epochs = [places(loader) for _ in range(160)]
    firsts = collections.Counter(place for epoch in epochs for place in epoch[:4])
    assert len(firsts) == sum(LENGTHS)
    assert 5 < min(firsts.values()) <= max(firsts.values()) < 40  # The mean is 20.
    neighbors = [a[0] == b[0] for epoch in epochs for a, b in itertools.pairwise(epoch)]
    by_chance = sum(n * (n - 1) for n in LENGTHS) / (sum(LENGTHS) * (sum(LENGTHS) - 1))
    assert np.mean(neighbors) == pytest.approx(by_chance, abs=0.04)


@pytest.mark.parametrize("is_indexed", [False, True])
@pytest.mark.parametrize("name", ["action", "observation/image"])
def test_damage_is_named_with_its_record(own_copy, name, is_indexed):
    if is_indexed:
        list(StepLoader(shardwright.open(own_copy), {name: 0}))
    episode = next(each for each in shardwright.open(own_copy) if each["number"] == 2)
    value = flat(episode["steps"][5])[name]
    stored = np.float32(value).tobytes() if name == "action" else value
    (shard,) = [path for path in own_copy.glob("*.tfrecord*") if stored in path.read_bytes()]
    shard.write_bytes(shard.read_bytes().replace(stored, stored[:-1] + bytes([stored[-1] ^ 1])))
    with pytest.raises(DatasetError, match=rf"{shard.name}, record \d: .*checksum"):
        list(StepLoader(shardwright.open(own_copy), {name: 0}))


@pytest.mark.parametrize("mishap", ["damaged", "removed", "unwritable"])
def test_the_windows_do_not_depend_on_the_cache(own_copy, tmp_path, mishap):
    cache = tmp_path / "cache"
    if mishap == "unwritable":
        cache.write_text("This is a file.")
    dataset = shardwright.open(own_copy, decode=True)
    loader = StepLoader(dataset, OFFSETS, 8)
    assert len(loader) == 4
    for path in cache.rglob("*.segment"):
        if mishap == "damaged":
            path.write_bytes(
                bytes(byte ^ (at % 37 == 0) for at, byte in enumerate(path.read_bytes()))
            )
        else:
            path.unlink()
    for each in (loader, StepLoader(dataset, OFFSETS, 8)):
        batches = list(each)
        assert sorted(places(batches)) == all_places(dataset)
        check_windows(batches, list(dataset), OFFSETS)


def test_ranks_share_an_epoch_and_a_state_resumes_on_other_ranks(dataset):
    def loader(batch_size, **ranks):
        return StepLoader(dataset, {"observation/wrist": [0, 1]}, batch_size, size=8, **ranks)

    def crops(batches):
        pixels = (each.tobytes() for batch in batches for each in batch["observation/wrist"])
        return sorted(zip(places(batches), pixels, strict=True))

    ranks = [loader(3, rank=rank, world_size=2) for rank in range(2)]
    begun = [batch for each in ranks for batch in itertools.islice(each, 2)]
    resumed = pickle.loads(pickle.dumps(loader(5)))
    resumed.load_state_dict(json.loads(json.dumps(ranks[0].state_dict())))
    assert crops([*begun, *resumed]) == crops(list(loader(32)))


def test_a_bucket_streams_whole_episodes_and_shares_states_with_a_disk(built, gcs, monkeypatch):
    def loader(path):
        return StepLoader(shardwright.open(path), {"action": [0, 1]}, 4)

    size = sum(path.stat().st_size for path in samples.shard_paths(built("tfrecord")))
    monkeypatch.setattr(shuffles, "ROUND_BYTES", size // 2)
    paths = [built("tfrecord"), gcs.put_folder(built("tfrecord"), "episodes")]
    episodes, streamed = shardwright.open(paths[0]), loader(paths[1])
    gcs.downloaded = 0
    batches = list(streamed)
    assert gcs.downloaded < 1.2 * size
    check_windows(batches, list(episodes), {"action": [0, 1]})
    assert sorted(places(batches)) == all_places(episodes)
    for first, resumed in itertools.permutations(map(loader, paths)):
        first.set_epoch(3)
        rest = iter(first)
        next(rest)
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert places(resumed) == places(rest)


def test_a_mixture_has_exact_shares_of_steps(built):
    layouts = ("array_record", "stock tfrecord")
    parts = [shardwright.open(built(layout), decode=True) for layout in layouts]
    parts[1] = parts[1][1:]
    batches = list(StepLoader(shardwright.mix(parts, [3, 1], size=40), OFFSETS, 1))
    for number, (part, share) in enumerate(zip(parts, (30, 10), strict=True)):
        own = [batch for batch in batches if batch["dataset_index"] == number]
        assert len(set(places(own))) == len(own) == share
        check_windows(own, list(part), OFFSETS)


def test_with_a_size_all_images_of_a_window_share_one_crop(dataset):
    offsets = {f"observation/{name}": [-1, 0] for name in ("image", "wrist", "depth")}
    (batch,) = StepLoader(dataset, offsets, 32, size=(12, 16), scale=(0.2, 0.6))
    image, wrist, depth = (batch[name] for name in offsets)
    assert (depth.dtype, depth.shape) == (np.uint16, (32, 2, 12, 16, 1))
    assert (
        (image.dtype, image.shape) == (wrist.dtype, wrist.shape) == (np.uint8, (32, 2, 12, 16, 3))
    )
    columns = image[..., 0].astype(int)
    assert np.array_equal(image[:, 0, ..., :2], image[:, 1, ..., :2])
    assert np.abs(image[..., :2].astype(int) - wrist[..., :2]).mean() < 3
    assert np.abs(depth[..., 0] - 1000 - columns).max() <= 4
    assert not (depth % 4).any()  # No depth is a blend of two.
    assert (np.diff(columns) > 0).all()  # None is mirrored.
    assert len(set(columns[:, 0, 0, 0].tolist())) > 10
    (central,) = StepLoader(dataset, offsets, 32, size=(12, 16), shuffle=False)
    assert len({each.tobytes() for each in central["observation/depth"]}) == 1


def test_a_mixture_of_cameras_of_different_sizes(dataset, tmp_path):
    declared = {"steps": F.Dataset({"observation": {"image": F.Image(shape=(8, 8, 3))}})}
    step = {"observation": {"image": np.full((8, 8, 3), 77, np.uint8)}}
    small = literal.dataset(tmp_path, declared, [{"steps": [step] * 4}])
    large = shardwright.open(dataset.path, features=["steps/observation/image"])
    (batch,) = StepLoader(shardwright.mix([small, large]), {"observation": 0}, 36, size=6)
    is_flat = (batch["observation/image"] == 77).all(axis=(1, 2, 3))
    assert np.array_equal(is_flat, batch["dataset_index"] == 0)


@pytest.mark.parametrize("file_format", ["tfrecord", "avro"])
def test_images_of_several_sizes_need_a_size(tmp_path, file_format):
    steps = [{"image": np.full((side, 8, 3), side, np.uint8)} for side in (8, 8, 6)]
    declared = {"steps": F.Dataset({"image": F.Image()})}
    dataset = literal.dataset(tmp_path, declared, [{"steps": steps}], config=file_format)
    with pytest.raises(DatasetError, match=r"record 0: the image of step 2: .*\[6, 8, 3\].* size"):
        list(StepLoader(dataset, {"image": 0}, shuffle=False))
    (batch,) = StepLoader(dataset, {"image": 0}, shuffle=False, size=4)
    assert batch["image"].mean(axis=(1, 2, 3)).tolist() == [8, 8, 6]


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        ({"image": 0}, {}, "have no 'image', only .*'observation/image'"),
        ({}, {}, "offsets must be a dict"),
        (["action"], {}, "offsets must be a dict"),
        ({"action": []}, {}, "offsets of 'action' must be"),
        ({"action": [0.5]}, {}, "offsets of 'action' must be"),
        ({"action": 0}, {"crop": "center"}, "need a size"),
    ],
)
def test_wrong_arguments_are_named(dataset, offsets, options, message):
    with pytest.raises(UsageError, match=message):
        StepLoader(dataset, offsets, **options)


def test_it_needs_episodes(any_dataset):
    with pytest.raises(UsageError, match="needs RLDS episodes"):
        StepLoader(shardwright.open(any_dataset), {"action": 0})
