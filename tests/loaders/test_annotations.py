"""Boxes and masks move with the image in ImageLoader."""

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import ImageLoader, UsageError, VideoLoader
from tests.support import literal

F = tfds.features
HEIGHT, WIDTH, SIZE = 60, 90, (40, 50)
COLORS = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]])
SIDES = np.array([HEIGHT, WIDTH] * 2)


def scene(number):
    """Returns a mask of three rectangles, whose classes are 1 to 3, and their fractions."""
    random = np.random.default_rng(number)
    mask, boxes = np.zeros((HEIGHT, WIDTH, 1), np.uint8), []
    for label in range(1, 4):
        top, left = random.integers(HEIGHT - 20), 30 * (label - 1) + random.integers(10)
        mask[top : top + 20, left : left + 20] = label
        boxes.append(F.BBox(*([top, left, top + 20, left + 20] / SIDES).tolist()))
    return mask, boxes


def dataset_of(folder, declared, values, count=12):
    """`values` makes the other features from a scene."""
    scenes = map(scene, range(count))
    examples = [{"image": COLORS[mask[..., 0]], **values(mask, boxes)} for mask, boxes in scenes]
    return literal.dataset(folder, {"image": F.Image(), **declared}, examples)


def objects(boxes):
    return [{"label": label, "bbox": box} for label, box in enumerate(boxes, 1)]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    declared = {
        "id": np.int64,
        "objects": F.Sequence({"label": np.int64, "bbox": F.BBoxFeature()}),
        "mask": F.LabeledImage(labels=None),
    }

    def values(mask, boxes):
        # The mask has twice the resolution of the image.
        return {"id": 77, "objects": objects(boxes), "mask": (50 * mask).repeat(2, 0).repeat(2, 1)}

    return dataset_of(tmp_path_factory.mktemp("scenes"), declared, values, count=40)


def assert_is_around(box, image, label):
    """`box` is the fractions ymin, xmin, ymax, xmax, or None if the object must be absent."""
    rows, columns = np.nonzero(image[..., label - 1] > 127)
    if box is None:
        assert not len(rows)
    elif len(rows):
        seen = rows.min(), columns.min(), rows.max() + 1, columns.max() + 1
        np.testing.assert_allclose(np.multiply(box, SIZE * 2), seen, atol=1)
    else:  # It is a sliver.
        assert min((box[2] - box[0]) * SIZE[0], (box[3] - box[1]) * SIZE[1]) < 1.5


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"crop": "none", "flip": True}])
def test_boxes_and_masks_stay_on_their_objects(dataset, options, decode):
    opened = shardwright.open(dataset.path, decode=decode)
    (batch,) = ImageLoader(opened, len(dataset), SIZE, **options)
    assert (batch["mask"].dtype, batch["mask"].shape) == (np.uint8, (40, *SIZE, 1))
    assert set(np.unique(batch["mask"])) == {0, 50, 100, 150}
    for image, mask, its in zip(batch["image"], batch["mask"], batch["objects"], strict=True):
        boxes = {each["label"]: each["bbox"] for each in its}
        assert all(type(box) is type(opened[0]["objects"][0]["bbox"]) for box in boxes.values())
        assert all(
            0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1 for box in boxes.values()
        )
        for label in range(1, 4):
            assert_is_around(boxes.get(label), image, label)
        is_pure = (image % 255 == 0).all(axis=-1)
        assert np.array_equal(COLORS[mask[..., 0] // 50][is_pure], image[is_pure])
    assert options or min(map(len, batch["objects"])) < 3


@pytest.mark.parametrize("box_format", ["REL_YXYX", "REL_XYXY", "YXYX", "XYXY", "XYWH"])
def test_boxes_keep_their_format_and_their_places_in_parallel_lists(tmp_path, box_format):
    order = [0, 1, 2, 3] if "YXYX" in box_format else [1, 0, 3, 2]
    is_relative = "REL" in box_format

    def values(mask, boxes):
        numbers = (np.array(boxes) * (1 if is_relative else SIDES))[:, order]
        if box_format == "XYWH":
            numbers[:, 2:] -= numbers[:, :2]
        return {"rois": numbers.tolist(), "labels": [1, 2, 3]}

    declared = {"rois": F.Sequence(F.Sequence(np.float32)), "labels": F.Sequence(np.int64)}
    dataset = dataset_of(tmp_path, declared, values)
    (batch,) = ImageLoader(dataset, size=SIZE, boxes={"rois": box_format}, unchanged=["labels"])
    boxes = np.array(batch["rois"])
    if box_format == "XYWH":
        boxes[..., 2:] += boxes[..., :2]
    boxes = boxes[..., order] / (1 if is_relative else SIZE * 2)
    assert not boxes.any(axis=-1).all()
    for image, labels, its in zip(batch["image"], batch["labels"], boxes, strict=True):
        for label, box in zip(labels, its, strict=True):
            assert_is_around(box if box.any() else None, image, label)


def test_a_single_box_a_plain_list_of_boxes_and_the_masks_of_objects(tmp_path):
    declared = {
        "first": F.BBoxFeature(),
        "all": F.Sequence(F.BBoxFeature()),
        "objects": F.Sequence({"bbox": F.BBoxFeature(), "mask": F.LabeledImage(labels=None)}),
    }

    def values(mask, boxes):
        parts = [{"bbox": box, "mask": mask * (mask == n)} for n, box in enumerate(boxes, 1)]
        return {"first": boxes[0], "all": boxes, "objects": parts}

    (batch,) = ImageLoader(dataset_of(tmp_path, declared, values), size=SIZE)
    for row, image in enumerate(batch["image"]):
        first = batch["first"][row]
        assert_is_around(first if any(first) else None, image, 1)
        assert batch["all"][row] == [each["bbox"] for each in batch["objects"][row]]
        for each in batch["objects"][row]:
            assert_is_around(each["bbox"], 255 * (each["mask"] > 0), 1)


def test_several_images_share_a_crop_and_the_numbers_of_a_transform(tmp_path):
    def values(mask, boxes):
        return {"right": COLORS[mask[..., 0]], "large": COLORS[mask[..., 0]].repeat(3, axis=1)}

    dataset = dataset_of(tmp_path, {"right": F.Image(), "large": F.Image()}, values)
    (batch,) = ImageLoader(
        dataset,
        size=SIZE,
        feature=["image", "right", "large"],
        transform=lambda image, rng: image * rng.random(),
    )
    assert np.array_equal(batch["image"], batch["right"])
    assert np.abs(batch["image"] - batch["large"]).mean() < 2
    with pytest.raises(UsageError, match="feature must be one of"):
        ImageLoader(dataset)


@pytest.mark.parametrize(
    ("name", "feature", "value"),
    [
        ("roi", F.Tensor(shape=(4,), dtype=np.int64), [10, 20, 30, 40]),
        ("where", F.Sequence(np.float32), [0.1, 0.2, 0.3, 0.4]),
        ("where", F.Text(), "[10, 20, 30, 40]"),
        ("body", F.Tensor(shape=(17, 3), dtype=np.float32), np.full((17, 3), 9, "f4")),
        ("landmarks", F.Sequence(np.float32), [5.0] * 136),
        ("face", {"nose_x": np.int64, "nose_y": np.int64}, {"nose_x": 5, "nose_y": 9}),
        ("things", F.Sequence({"at": F.Tensor(shape=(2,), dtype=np.float32)}), []),
        ("depth", F.Image(shape=(None, None, 1), dtype=np.uint16), np.ones((6, 9, 1), "u2")),
    ],
)
def test_it_stops_at_coordinates_that_it_cannot_move(tmp_path, name, feature, value):
    dataset = dataset_of(tmp_path, {name: feature}, lambda *_: {name: value}, count=2)
    with pytest.raises(UsageError, match=rf"(?s){name}.*boxes=.*masks=.*unchanged=.*features="):
        ImageLoader(dataset)
    (batch,) = ImageLoader(dataset, size=8, unchanged=[name])
    np.testing.assert_equal(batch[name][0], dataset[0][name])
    (batch,) = ImageLoader(shardwright.open(dataset.path, features=["image"]), size=8)
    assert list(batch) == ["image"]


def test_ordinary_features_and_fractions_of_a_whole_image_need_no_argument(tmp_path):
    declared = {
        "caption": F.Text(),
        "embedding": F.Tensor(shape=(16,), dtype=np.float32),
        "tags": F.Sequence(F.ClassLabel(num_classes=9)),
        "attention_mask": F.Sequence(np.int64),
        "width": np.int64,
        "height": np.int64,
        "center": F.Tensor(shape=(2,), dtype=np.float32),
    }
    values = {"caption": "2 cats, 3 dogs", "embedding": [3.0] * 16, "tags": [4, 7], "width": 90}
    values.update(height=60, attention_mask=[1] * 9, center=[0.5, 0.25])
    dataset = dataset_of(tmp_path, declared, lambda *_: values, count=2)
    (batch,) = ImageLoader(dataset, size=8, crop="none")
    assert batch["center"] == [[0.5, 0.25]] * 2
    with pytest.raises(UsageError, match="but not center,"):
        ImageLoader(dataset, crop="none", flip=True)


def test_an_image_can_be_declared_a_mask(tmp_path):
    dataset = dataset_of(
        tmp_path, {"ids": F.Image()}, lambda mask, _: {"ids": COLORS[mask[..., 0]]}
    )
    (batch,) = ImageLoader(dataset, size=SIZE, masks=["ids"])
    assert set(np.unique(batch["ids"])) == {0, 255}
    assert np.abs(batch["ids"].astype(int) - batch["image"]).mean() < 8
    for wrong in ({"masks": ["id"]}, {"boxes": {"ids": "XYXY"}}, {"unchanged": ["id"]}):
        with pytest.raises(UsageError, match="must name some of"):
            ImageLoader(dataset, feature="image", **wrong)


def test_a_mask_or_depth_that_feature_names_keeps_its_values(dataset, tmp_path):
    (both,) = ImageLoader(dataset, 40, SIZE, feature=["mask", "image"])
    (alone,) = ImageLoader(shardwright.open(dataset.path, features=["mask"]), 40, SIZE, crop="none")
    for batch in (both, alone):
        assert batch["mask"].shape == (40, *SIZE, 1)
        assert set(np.unique(batch["mask"])) == {0, 50, 100, 150}
    declared = {"far": F.Image(shape=(None, None, 1), dtype=np.uint16)}
    with_depth = dataset_of(tmp_path, declared, lambda mask, _: {"far": mask * np.uint16(999)})
    (batch,) = ImageLoader(with_depth, size=SIZE, feature=["image", "far"])
    assert set(np.unique(batch["far"])) == {0, 999, 1998, 2997}


def test_the_video_loader_stops_at_boxes(tmp_path):
    declared = {"frames": F.Sequence(F.Image()), "tracks": F.Sequence(F.BBoxFeature())}
    example = {"frames": [COLORS[None]], "tracks": [F.BBox(0.0, 0.0, 0.5, 0.5)]}
    with pytest.raises(UsageError, match=r"cannot move tracks.*features="):
        VideoLoader(literal.dataset(tmp_path, declared, [example]))
