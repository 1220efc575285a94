import json
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import shardwright
from shardwright import ImageLoader
from shardwright.loaders import media
from tests.support import literal, samples


@pytest.fixture(scope="module")
def dataset(pets, tmp_path_factory):
    return shardwright.open(samples.build(pets, tmp_path_factory.mktemp("d"), num_shards=3).path)


def column(loader, name):
    return np.concatenate([batch[name] for batch in loader])


def test_an_epoch_has_each_example_once(any_dataset):
    dataset = shardwright.open(any_dataset)
    loader = ImageLoader(dataset, batch_size=32, size=24, seed=0, workers=2)
    batches = list(loader)
    assert len(batches) == len(loader)
    assert [batch["image"].shape for batch in batches] == [(32, 24, 24, 3), (28, 24, 24, 3)]
    assert (batches[0]["image"].dtype, batches[0]["label"].dtype) == (np.uint8, np.int64)
    found = zip(column(batches, "filename"), column(batches, "label"), strict=True)
    assert sorted(found) == sorted((each["filename"], each["label"]) for each in dataset)


def test_the_seed_and_the_epoch_decide_the_batches_and_the_workers_do_not(dataset):
    def loader(seed, workers):
        return ImageLoader(dataset, 8, 16, seed, workers)

    first = loader(1, 1)
    epochs = [column(first, "image") for _ in range(2)]
    assert np.array_equal(epochs[0], column(loader(1, 5), "image"))
    assert not np.array_equal(epochs[0], epochs[1])
    assert not np.array_equal(column(loader(1, 1), "filename"), column(loader(2, 1), "filename"))
    resumed = loader(1, 3)
    resumed.set_epoch(1)
    assert np.array_equal(epochs[1], column(resumed, "image"))


@pytest.mark.parametrize(
    ("options", "fraction"),
    [
        ({}, 224 / 256),
        ({"crop": "center", "center_fraction": 1}, 1),
        ({"crop": "none"}, None),
    ],
)
def test_the_fixed_crops_are_not_flipped(dataset, options, fraction):
    loader = ImageLoader(dataset, 25, 64, shuffle=False, drop_remainder=True, **options)
    images = column(loader, "image")
    assert len(images) == 50
    for found, example in zip(images, dataset[:50], strict=True):
        part = samples.pixels(example["image"])
        if fraction:
            side = round(min(part.shape[:2]) * fraction)
            top, left = ((length - side) // 2 for length in part.shape[:2])
            part = part[top : top + side, left : left + side]
        assert samples.distance(found, Image.fromarray(part).resize((64, 64), Image.BILINEAR)) < 1.5


@pytest.mark.parametrize("antialias", [False, True])
def test_a_center_crop_has_the_shape_of_an_output_that_is_not_square(dataset, antialias):
    options = {"shuffle": False, "crop": "center", "center_fraction": 1, "antialias": antialias}
    images = column(ImageLoader(dataset, size=(20, 60), **options), "image")
    for found, example in zip(images, dataset, strict=True):
        whole = samples.pixels(example["image"])
        height = round(whole.shape[1] / 3)
        part = whole[(len(whole) - height) // 2 :][:height]
        assert samples.distance(found, Image.fromarray(part).resize((60, 20), Image.BILINEAR)) < 1.5


def test_half_the_images_are_flipped_unless_flip_says_otherwise(tmp_path):
    ramp = samples.encoded(Image.linear_gradient("L").transpose(Image.Transpose.TRANSPOSE))
    source = samples.write_files(tmp_path / "in", {f"a/{n}.jpg": ramp for n in range(300)})
    ramps = shardwright.open(samples.build(source, tmp_path).path)

    def flipped(**options):
        images = column(ImageLoader(ramps, size=8, **options), "image")
        return np.sum(images[:, 0, 0, 0] > images[:, 0, -1, 0])

    assert 120 < flipped() < 180
    assert 120 < flipped(crop="center", flip=True) < 180
    assert flipped(flip=False) == 0


def crop_shapes(tmp_path, epochs, **options):
    """Returns each crop's fraction of the area, and the logarithm of its aspect ratio."""
    # Red counts the columns and green the rows, so each output tells which crop it is.
    columns, rows = np.meshgrid(np.arange(256, dtype=np.uint8), np.arange(256, dtype=np.uint8))
    chart = Image.fromarray(np.dstack([columns, rows, np.zeros_like(rows)]))
    data = samples.encoded(chart, quality=100, subsampling=0)
    source = samples.write_files(tmp_path / "in", {f"a/{n}.jpg": data for n in range(50)})
    charts = shardwright.open(samples.build(source, tmp_path).path)
    loader = ImageLoader(charts, size=160, **options)
    corners = np.concatenate([column(loader, "image")[:, ::159, ::159] for _ in range(epochs)])
    corners = corners / 255
    width = np.abs(corners[:, :, 1, 0] - corners[:, :, 0, 0]).mean(1)
    height = (corners[:, 1, :, 1] - corners[:, 0, :, 1]).mean(1)
    return width * height, np.log(width / height)


def test_scale_and_ratio_bound_the_crops(tmp_path):
    area, log_ratio = crop_shapes(tmp_path, 6, scale=(0.2, 0.4), ratio=[1.5, 2])
    assert (area.min(), area.max()) == pytest.approx((0.2, 0.4), abs=0.02)
    assert np.exp([log_ratio.min(), log_ratio.max()]) == pytest.approx([1.5, 2], abs=0.06)


def test_its_crops_have_the_stated_areas_and_shapes(tmp_path):
    area, log_ratio = crop_shapes(tmp_path, 20)
    assert (area.min(), area.max()) == pytest.approx((0.05, 0.98), abs=0.02)
    assert np.exp([log_ratio.min(), log_ratio.max()]) == pytest.approx([0.75, 1.33], abs=0.04)
    # Up to 3/4 of the area every shape fits, so both are uniform there.
    quartiles, fits = [0.25, 0.5, 0.75], area < 0.75
    assert np.quantile(area[fits], quartiles) == pytest.approx([0.225, 0.4, 0.575], abs=0.03)
    assert np.quantile(log_ratio[fits], quartiles) == pytest.approx([-0.14, 0, 0.14], abs=0.03)


def test_antialiasing_gives_pillows_resize(dataset):
    loader = ImageLoader(dataset, size=20, shuffle=False, crop="none", antialias=True)
    for found, example in zip(column(loader, "image"), dataset, strict=True):
        whole = Image.fromarray(samples.pixels(example["image"]))
        assert np.array_equal(found, whole.resize((20, 20), Image.BILINEAR))


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"mean": 0}, {"std": 0.5}, {"mean": (0.4, 0.5, 0.6), "std": [0.2, 0.3, 0.1]}]
)
def test_output_can_be_normalised_and_channels_first(dataset, options, channels_first):
    wanted = column(ImageLoader(dataset, size=16), "image")
    if options:
        wanted = (wanted / 255 - options.get("mean", 0)) / options.get("std", 1)
    batches = list(ImageLoader(dataset, size=16, channels_first=channels_first, **options))
    assert all(batch["image"].flags.c_contiguous for batch in batches)
    found = column(batches, "image")
    assert found.dtype == (np.float32 if options else np.uint8)
    found = found.transpose(0, 2, 3, 1) if channels_first else found
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_transform_runs_on_the_threads_between_the_crop_and_the_normalization(dataset):
    threads = set()

    def invert(image, rng):
        threads.add(threading.current_thread())
        return Image.fromarray(255 - image[:, :5])

    plain = column(ImageLoader(dataset, size=(8, 12)), "image")
    found = column(ImageLoader(dataset, size=(8, 12), transform=invert, mean=0), "image")
    np.testing.assert_allclose(found, 1 - plain[:, :, :5] / 255, atol=1e-6)
    assert threading.current_thread() not in threads


def test_each_example_has_a_generator_of_its_own(dataset):
    def draws(epoch=0, **options):
        loader = ImageLoader(dataset, size=8, transform=lambda _, rng: rng.random(1), **options)
        loader.set_epoch(epoch)
        batches = list(loader)
        return dict(zip(column(batches, "filename"), column(batches, "image")[:, 0], strict=True))

    first = draws()
    assert first == draws(batch_size=7, workers=3, shuffle=False)
    assert len({*first.values(), *draws(epoch=1).values(), *draws(seed=1).values()}) == 3 * 60


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda image, rng: None, {}, "an array, not NoneType"),
        (lambda image, rng: image[: rng.integers(1, 8)], {}, "one shape and dtype"),
        (lambda image, rng: image / 255, {"mean": 0.5}, "uint8 pixels"),
        (lambda image, rng: image[..., 0], {"channels_first": True}, "3 channels"),
    ],
)
def test_a_transforms_wrong_result_is_refused(dataset, transform, options, message):
    with pytest.raises(shardwright.UsageError, match=f"transform must return {message}"):
        list(ImageLoader(dataset, size=8, transform=transform, **options))


def test_a_transforms_error_keeps_its_type_and_names_the_example(dataset):
    with pytest.raises(ZeroDivisionError) as caught:
        list(ImageLoader(dataset, size=8, shuffle=False, transform=lambda image, rng: 1 / 0))
    assert f"record 0 ({dataset[0]['filename']})" in caught.value.__notes__[0]


def test_one_of_several_images_is_chosen_by_name(tmp_path):
    pair = {"left": samples.jpeg(1), "right": samples.jpeg(2)}
    pairs = literal.dataset(tmp_path, {name: tfds.features.Image() for name in pair}, [pair])
    (batch,) = ImageLoader(pairs, size=(64, 96), crop="none", feature="right")
    assert np.array_equal(batch["right"][0], samples.pixels(pair["right"]))
    assert batch["left"] == [pair["left"]]
    with pytest.raises(shardwright.UsageError, match=r"feature must be one of \['left', 'right'\]"):
        ImageLoader(pairs)


@pytest.mark.parametrize("options", [{"size": (8, 9)}, {"scale": (0.5, 1)}, {"flip": False}])
def test_a_state_depends_on_the_crop_options(dataset, options):
    state = json.loads(json.dumps(ImageLoader(dataset, **options).state_dict()))
    ImageLoader(dataset, **options).load_state_dict(state)
    with pytest.raises(shardwright.UsageError, match=f"another {next(iter(options))}"):
        ImageLoader(dataset).load_state_dict(state)


def test_a_kept_part_of_a_batch_is_never_overwritten(dataset):
    kept, copies = [], []
    for number, batch in enumerate(ImageLoader(dataset, 2, 8, workers=2)):
        if number % 3 == 0:
            kept.append(batch["image"][1, 2:] if number % 2 else memoryview(batch["image"]))
            copies.append(np.array(kept[-1]))
    assert all(map(np.array_equal, kept, copies))


def test_an_epoch_dropped_halfway_frees_its_threads(dataset):
    before = set(threading.enumerate())
    batches = iter(ImageLoader(dataset, batch_size=2, workers=3))
    next(batches)
    started = set(threading.enumerate()) - before
    del batches
    for thread in started:
        thread.join(30)
    assert started
    assert not any(thread.is_alive() for thread in started)


def test_an_image_that_a_header_check_let_through_is_named(tmp_path):
    source = samples.write_files(tmp_path / "in", {"a/1.jpg": samples.jpeg()[:-900] + b"\xff\xd9"})
    dataset = shardwright.open(samples.build(source, tmp_path, check="header").path)
    with pytest.raises(shardwright.DatasetError, match=r"00001, record 0 \(a/1\.jpg\): corrupt"):
        list(ImageLoader(dataset, crop="none"))


@pytest.mark.parametrize(
    "wrong",
    [
        {"batch_size": 0},
        {"size": 2.5},
        {"size": (8, 0)},
        {"scale": (0.5, 1.5)},
        {"scale": (0.5, 1), "crop": "center"},
        {"ratio": 1},
        {"transform": "flip"},
        {"feature": "label"},
        {"seed": -1},
        {"workers": 0},
        {"crop": "centre"},
        {"center_fraction": 0},
        {"mean": (1, 2)},
        {"mean": "a"},
        {"std": 0},
    ],
)
def test_a_wrong_argument_is_named(dataset, wrong):
    with pytest.raises(shardwright.UsageError, match=next(iter(wrong))):
        ImageLoader(dataset, **wrong)


@pytest.mark.parametrize("batch_size", [5, 23])
def test_small_images_that_are_read_together_are_those_that_are_read_alone(
    any_dataset, batch_size, monkeypatch
):
    def images():
        loader = ImageLoader(shardwright.open(any_dataset), batch_size, 8, shuffle_buffer=7)
        batches = list(loader)
        assert {len(batch["label"]) for batch in batches[:-1]} == {batch_size}
        pixels = (image.tobytes() for image in column(batches, "image"))
        return sorted(
            zip(column(batches, "filename"), column(batches, "label"), pixels, strict=True)
        )

    together = images()
    monkeypatch.setattr(media, "_MAX_SMALL_SIZE", 0)
    assert together == images()
