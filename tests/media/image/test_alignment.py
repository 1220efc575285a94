"""Masks keep their values, and no image is turned or shrunk away from its labels."""

import dataclasses
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow_datasets as tfds
from PIL import Image, ImageOps

import shardwright
from shardwright import BuildError, UsageError
from shardwright.builders.table import Table
from shardwright.builders.video_sequences import VideoSequences
from shardwright.errors import AmbiguousInputError
from shardwright.formats import manifest
from shardwright.media import MediaOptions
from shardwright.media.image.decode import decode_image
from shardwright.schema.field import Field, list_of, mask_field
from shardwright.schema.preparation import MediaPreparer
from shardwright.writer.updating.schema import with_masks
from shardwright.writer.updating.versions import Parent
from tests.support import samples
from tests.support.samples import encoded

PICTURE = samples.picture(size=(48, 32))
SMALL = np.random.default_rng(0).choice(np.uint8([0, 3, 7, 255]), (8, 12))
CLASSES = SMALL.repeat(4, axis=0).repeat(4, axis=1)
IMAGE = Field("image", "image")


def tagged(picture, orientation, kind="PNG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(picture, kind, exif=exif)


def with_palette(classes):
    image = Image.fromarray(classes)
    image.putpalette(np.random.default_rng(1).bytes(768))
    return image


def prepared(fields, example, **options):
    MediaPreparer(fields, MediaOptions(**options), lambda change: None)(example)
    return example


def folder(tmp_path, mask, table="file_name,mask_file_name\na.jpg,m.png\n"):
    files = {"a.jpg": encoded(PICTURE), "m.png": mask, "metadata.csv": table.encode()}
    return samples.write_files(tmp_path / "in", files)


def only(result):
    (example,) = samples.examples(result, decode=True)
    return example


@pytest.mark.parametrize(
    ("picture", "kind", "values"),
    [
        (with_palette(CLASSES), "PNG", SMALL),
        (with_palette(CLASSES), "TIFF", SMALL),
        (Image.fromarray(CLASSES), "PNG", SMALL),
        (Image.fromarray(CLASSES).convert("RGBA"), "PNG", SMALL),
        (Image.fromarray(CLASSES > 3), "PNG", SMALL > 3),
        (Image.fromarray(CLASSES * np.uint16(9)), "PNG", SMALL * np.uint16(9)),
        (Image.fromarray(CLASSES * np.int32(9)), "TIFF", SMALL * np.int32(9)),
        (with_palette(CLASSES).convert("RGB"), "BMP", with_palette(SMALL).convert("RGB")),
    ],
    ids=range(8),
)
def test_a_mask_of_metadata_keeps_its_values(picture, kind, values, tmp_path):
    source, values = folder(tmp_path, encoded(picture, kind)), np.atleast_3d(values)
    whole = only(samples.build(source, tmp_path / "whole", quality=20))
    assert np.array_equal(whole["mask"], values.repeat(4, axis=0).repeat(4, axis=1))
    small = only(samples.build(source, tmp_path / "small", short_side=8, config="avro"))
    assert np.array_equal(small["mask"], values)
    assert small["image"].shape == (8, 12, 3)


def test_stock_tfds_reads_masks_and_the_manifest_declares_them(tmp_path):
    table = "file_name,mask_file_name\na.jpg,m.png\nb.jpg,\n"
    source = folder(tmp_path, encoded(with_palette(CLASSES), "PNG", transparency=0), table)
    result = samples.build(samples.write_files(source, {"b.jpg": samples.jpeg()}), tmp_path)
    found = {each["filename"]: each for each in samples.through_tfds(result)}
    assert np.array_equal(found[b"a.jpg"]["mask"], CLASSES[..., None])
    assert found[b"b.jpg"]["mask_is_null"]
    assert tfds.builder_from_directory(result.path).info.features["mask"].use_colormap
    assert manifest.load(result.path).fields[-1] == mask_field("mask", nullable=True)


def test_mask_column_declares_a_mask_in_a_folder_or_a_table(tmp_path):
    mask = encoded(with_palette(CLASSES), "PNG")
    source = folder(tmp_path, mask, "file_name,seg_file_name\na.jpg,m.png\n")
    with pytest.raises(BuildError, match=r"seg has a palette.*--mask-column"):
        samples.build(source, tmp_path / "0", quality=50)
    with pytest.raises(UsageError, match="mask_column is other"):
        samples.build(source, tmp_path / "0", mask_column="other")
    result = samples.build(source, tmp_path / "1", mask_column="seg_file_name", short_side=8)
    assert np.array_equal(only(result)["seg"][..., 0], SMALL)
    deep = encoded(Image.fromarray(CLASSES * np.uint16(9)), "PNG")
    cells = {"file_name": [encoded(PICTURE)], "seg_file_name": [{"bytes": deep, "path": "m"}]}
    pq.write_table(pa.table(cells), tmp_path / "t.parquet")
    marks = {"image_column": "file_name", "mask_column": "seg_file_name", "short_side": 8}
    for table, factor in ((source / "metadata.csv", 1), (tmp_path / "t.parquet", 9)):
        result = samples.build(table, tmp_path / table.suffix[1:], Table, **marks)
        assert np.array_equal(only(result)["seg_file_name"][..., 0], SMALL * np.uint16(factor))


def test_a_mask_that_does_not_fit_is_never_narrowed():
    deep = encoded(Image.fromarray(CLASSES * np.uint16(9)), "PNG")
    with pytest.raises(AmbiguousInputError, match=r"from 0 to 2295.*--bit-depth 16"):
        prepared([mask_field("mask")], {"mask": deep})
    with pytest.raises(shardwright.BadInputError, match="its mask: it has 3 channels"):
        prepared([mask_field("mask")], {"mask": encoded(PICTURE, "PNG")})


class Segments(shardwright.Builder, skip_registration=True):
    FEATURES = {
        "image": tfds.features.Image(),
        "parts": tfds.features.Sequence(tfds.features.LabeledImage(labels=None)),
        "whole": tfds.features.Image(shape=(None, None, 1), use_colormap=True),
    }

    def items(self, root):
        return [shardwright.Item("train", "a")]

    @staticmethod
    def examples(item, files):
        yield {"image": tagged(PICTURE, 6), "parts": [with_palette(CLASSES)], "whole": CLASSES}


def test_the_masks_of_a_builder_are_turned_and_shrunk_with_their_image(tmp_path):
    example = only(samples.build(tmp_path, tmp_path, Segments, short_side=8))
    assert example["image"].shape == (12, 8, 3)
    for mask in (example["whole"], example["parts"][0]):
        assert np.array_equal(mask[..., 0], np.rot90(SMALL, -1))


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mask_stays_on_its_image(orientation, kind):
    gray = Image.fromarray(CLASSES)
    image, fields = tagged(gray.convert("RGB"), orientation, kind), [mask_field("mask"), IMAGE]
    gray.getexif()[0x0112] = orientation
    upright, plain = ImageOps.exif_transpose(gray), encoded(Image.fromarray(CLASSES), "PNG")
    own_tag = tagged(Image.fromarray(CLASSES), orientation, kind)
    cases = [
        (plain, {"turn_upright": True}, upright),
        (plain, {"keep_orientation": True}, CLASSES),
        (own_tag, {}, upright),
        (own_tag, {"keep_orientation": True}, CLASSES),
    ]
    if orientation in (2, 3, 4):
        with pytest.raises(AmbiguousInputError, match=r"--keep-orientation.*--turn-upright"):
            prepared(fields, {"image": image, "mask": plain})
    else:
        drawn_upright = encoded(Image.fromarray(np.asarray(upright)), "PNG")
        cases += [(plain, {}, upright), (drawn_upright, {}, upright)]
    for mask, options, wanted in cases:
        example = prepared(fields, {"image": image, "mask": mask}, **options)
        for name in ("image", "mask"):
            assert np.array_equal(decode_image(example[name])[..., 0], wanted)


def text(value):
    return [(Field("a", "text"), value)]


def integers(*values):
    return [(Field(f"a{number}", "int"), value) for number, value in enumerate(values)]


def named(**values):
    return [(Field(name, "int"), value) for name, value in values.items()]


def metadata(**values):
    return [(Field("a", "json"), json.dumps(values))]


RUN_LENGTHS = {"size": [32, 48], "counts": "PQ12a0:F8H"}
IMG2DATASET = metadata(
    key="000000001",
    width=48,
    height=32,
    original_width=40,
    original_height=30,
    exif=json.dumps({"Image BitsPerSample": "[8, 8, 8]"}),
)
PLACES = [
    *map(text, ["POINT (10 20)", "<box><xmin>3</xmin><ymin>4</ymin></box>", '<p x="3" y="4"/>']),
    text(json.dumps(RUN_LENGTHS)),
    metadata(segmentation=RUN_LENGTHS),
    integers(0, 0, 32, 32),
    named(x=32, y=10),
    metadata(position_and_size=[3, 4, 20, 9]),
    named(x=0, y=0, width=48, height=32),
    *map(text, ["[3, 4, 20, 9]", "3 4", "cat 0.5 0.5 0.2 0.2", "x=3 y=4", "20x9+3+4", "3-4-20-9"]),
    text('{"left": 3, "top": 4}'),
    integers(0, 20),
    [(list_of("a", "double"), [0.0, 0.0, 0.5, 1.0])],
    [(list_of("a", list_of("a", "int")), [[0, 1], [1, 1]])],
    [(Field("a", "tensor", dtype="bool", shape=(2, 2)), np.eye(2, dtype=bool))],
    [(Field("a", "json"), json.dumps({"objects": [{"at": [3, 4]}]}))],
    [(Field("a", "image", shape=(None, None, 1)), encoded(Image.fromarray(CLASSES), "PNG"))],
    [(Field("a", "image"), encoded(PICTURE))],
]
NO_PLACES = [
    *map(text, ["2 dogs and 3 cats on July 4, 2020", "a 1 2 3 4.jpg", "2020-01-03 12:00:00", "no"]),
    integers(1, 0, 1),
    integers(34),
    named(width=48, height=32, id=7),
    IMG2DATASET,
    text("A crowd (2,000) in 1999"),
    [(Field("wears_mask", "bool"), True), (Field("bbox", "label"), 5)],
    [(list_of("bbox", "int", nullable=True), None)],
    [(Field("a", "json"), json.dumps({"caption": "A dog", "wears_mask": True}))],
    [(Field("a", "image"), tagged(PICTURE, 6))],
]


@pytest.mark.parametrize("features", PLACES + NO_PLACES)
def test_an_image_is_turned_unless_other_features_could_be_coordinates(features):
    def shape(**options):
        fields = [IMAGE, *(field for field, _ in features)]
        example = {"image": tagged(PICTURE, 6, "JPEG"), **{f.name: value for f, value in features}}
        return decode_image(prepared(fields, example, **options)["image"]).shape

    assert (shape(turn_upright=True), shape(keep_orientation=True)) == ((48, 32, 3), (32, 48, 3))
    if any(features is each for each in PLACES):
        with pytest.raises(AmbiguousInputError, match=r"--keep-orientation.*--turn-upright"):
            shape()
    else:
        assert shape() == (48, 32, 3)


@pytest.mark.parametrize(("flag", "height"), [("turn_upright", 48), ("keep_orientation", 32)])
def test_the_stop_is_never_skipped_and_either_flag_lets_an_update_go_on(flag, height, tmp_path):
    table = b'file_name,roi\na.jpg,"3,4,20,9"\n'
    source = samples.write_files(
        tmp_path / "in", {"a.jpg": encoded(PICTURE), "metadata.csv": table}
    )
    samples.build(source, tmp_path)
    table += b'b.jpg,"3,4,20,9"\n'
    samples.write_files(source, {"b.jpg": tagged(PICTURE, 6, "JPEG"), "metadata.csv": table})
    with pytest.raises(BuildError, match=r"b\.jpg: .* roi .*--turn-upright"):
        samples.build(source, tmp_path, update=True, on_error="skip")
    result = samples.build(source, tmp_path, update=True, **{flag: True})
    heights = {e["filename"]: len(e["image"]) for e in samples.examples(result, decode=True)}
    assert heights == {"a.jpg": 32, "b.jpg": height}


def test_the_features_of_the_built_in_builders_are_no_coordinates(tmp_path):
    files = {f"1 2/{n}.jpg": tagged(PICTURE, 6, "JPEG") for n in range(5)}
    source = samples.write_files(tmp_path / "in", files)
    images = samples.examples(samples.build(source, tmp_path, keys="imagenet"))
    assert {each["image/height"] for each in images} == {48}
    clips = samples.examples(
        samples.build(source, tmp_path, VideoSequences, clip_length=2), decode=True
    )
    assert {each["image/encoded"][0].shape for each in clips} == {(48, 32, 3)}


def test_short_side_stops_at_coordinates_in_pixels():
    def shrink(box, **options):
        example = {"image": encoded(PICTURE), "roi": box}
        prepared([IMAGE, list_of("roi", "double")], example, short_side=8, **options)
        return decode_image(example["image"]).shape

    with pytest.raises(AmbiguousInputError, match=r"its roi.*--allow-loss"):
        shrink([3.0, 4.0, 20.0, 9.0])
    assert shrink([0.1, 0.2, 0.5, 1.0]) == shrink([3.0, 4.0], allow_loss=True) == (8, 12, 3)


@pytest.mark.parametrize(
    ("features", "stops"),
    [
        (text("[0, 10, 48, 32]"), True),
        (named(x=0, y=0, w=48, h=20), True),
        (IMG2DATASET, False),
        (metadata(x=0.5, y=0.25, width=48, height=32), False),
    ],
)
def test_short_side_tells_a_box_at_the_edge_from_a_size(features, stops):
    fields = [IMAGE, *(field for field, _ in features)]
    example = {"image": encoded(PICTURE), **{field.name: value for field, value in features}}
    if stops:
        with pytest.raises(AmbiguousInputError, match="--short-side would shrink"):
            prepared(fields, example, short_side=8)
    else:
        assert decode_image(prepared(fields, example, short_side=8)["image"]).shape == (8, 12, 3)


def test_an_undeclared_mask_of_colors_stops_the_build():
    def beside_photo(picture, **options):
        example = {"image": encoded(PICTURE), "seg": encoded(picture, "PNG")}
        return decode_image(prepared([IMAGE, Field("seg", "image")], example, **options)["seg"])

    mask = with_palette(CLASSES)
    colors = mask.convert("RGB")
    for picture, options in ((mask, {}), (colors, {"short_side": 8})):
        with pytest.raises(AmbiguousInputError, match=r"its seg .*--mask-column.*--allow-loss"):
            beside_photo(picture, **options)
    assert np.array_equal(beside_photo(mask, allow_loss=True), colors)
    assert np.array_equal(beside_photo(colors), colors)
    assert beside_photo(mask.crop((0, 0, 9, 9))).shape == (9, 9, 3)
    assert beside_photo(PICTURE, short_side=8).shape == (8, 12, 3)


def test_an_update_rewrites_only_masks_that_were_stored_in_another_way(tmp_path):
    result = samples.build(folder(tmp_path, encoded(with_palette(CLASSES), "PNG")), tmp_path)
    dataset, mask = manifest.load(result.path), mask_field("mask")
    gray = mask.replace(is_mask=False)
    for stored, short_side, wanted in [
        (Field("mask", "image"), None, ["mask"]),
        (gray, 8, ["mask"]),
        (gray, None, []),
        (mask, 8, []),
    ]:
        old = dataclasses.replace(dataset, fields=(stored,), settings={"short_side": short_side})
        parent, outdated = with_masks(Parent(result.path, old), [mask])
        assert (parent.dataset.fields, outdated) == ((mask,), wanted)
