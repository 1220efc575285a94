"""`--restart-markers` must change no pixel, for any reader."""

import importlib.util
import io
import pickle
import re
import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import shardwright
from shardwright.media import MediaOptions
from shardwright.media.image import jpeg
from shardwright.media.image.jpeg import fast_path
from shardwright.media.image.prepare import prepare_image
from tests.support import samples
from tests.support.jpegs import JPEGS, decoded_box

MARKED = MediaOptions(restart_markers=True)


def markers(data):
    return len(re.findall(rb"\xff[\xd0-\xd7]", data[jpeg.check_header(data).scan_offset :]))


def with_opencv(files):
    return [cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) for data in files]


def with_pillow(files):
    return list(map(samples.pixels, files))


def with_tensorflow(files):
    import tensorflow as tf

    return [
        np.append(tf.io.decode_jpeg(data, 3), tf.io.decode_and_crop_jpeg(data, [19, 21, 30, 33], 3))
        for data in files
    ]


# In a process of its own, since DALI and TensorFlow each bring their own protobuf.
DALI = """
import pickle, sys
import numpy as np
from nvidia.dali import fn, pipeline_def

files = pickle.load(sys.stdin.buffer)

@pipeline_def(batch_size=len(files), num_threads=1, device_id=None, prefetch_queue_depth=1)
def decode():
    data = fn.external_source(lambda: [np.frombuffer(each, np.uint8) for each in files])
    return fn.decoders.image(data), fn.decoders.image_crop(data, crop=(30, 33))

outputs = [[np.array(image) for image in output] for output in decode().run()]
pickle.dump([np.append(*both) for both in zip(*outputs)], sys.stdout.buffer)
"""


def with_dali(files):
    if not importlib.util.find_spec("nvidia"):
        pytest.skip("DALI runs on Linux only")
    output = subprocess.check_output([sys.executable, "-c", DALI], input=pickle.dumps(files))
    return pickle.loads(output)


def assert_same_pixels(decode, files):
    marked = [prepare_image(data, MARKED)[0] for data in files]
    assert all(map(markers, marked))
    pixels = decode(marked + files)
    for found, wanted in zip(pixels[: len(files)], pixels[len(files) :], strict=True):
        assert np.array_equal(found, wanted)


READERS = pytest.mark.parametrize("decode", [with_pillow, with_opencv, with_tensorflow, with_dali])


@READERS
def test_every_reader_finds_the_same_pixels(decode):
    picture = samples.picture(0, (203, 117), noise=60)
    files = [
        samples.encoded(picture.convert(mode), subsampling=subsampling, optimize=optimize)
        for mode in ("RGB", "L")
        for subsampling in (0, 1, 2)
        for optimize in (False, True)
    ]
    assert_same_pixels(decode, files)


@READERS
def test_every_reader_finds_the_same_pixels_in_real_photos(decode, shared_data):
    paths = sorted((shared_data / "imagenet").iterdir())[::10]
    assert_same_pixels(decode, [path.read_bytes() for path in paths])


@given(JPEGS, st.sampled_from([0, 16, 128, 65535]))
def test_any_file_keeps_its_pixels_at_any_spacing(data, spacing):
    marked = fast_path.add_restarts(data, spacing)
    wanted = samples.pixels(data)
    assert np.array_equal(jpeg.decode(marked, jpeg.check_header(marked)), wanted)
    assert np.array_equal(decoded_box(marked, 0, 0, *wanted.shape[1::-1]), wanted)
    assert fast_path.add_restarts(marked, 0) == fast_path.add_restarts(data, 0)


def test_a_crop_reads_nothing_far_from_its_own_blocks():
    marked = bytearray(jpeg.with_restart_markers(samples.jpeg(size=(400, 400))))
    wanted = decoded_box(bytes(marked), 200, 200, 400, 400)
    start = jpeg.check_header(bytes(marked)).scan_offset
    marked[start : start + 40] = bytes(range(200, 240))
    assert not fast_path.check(bytes(marked))
    assert wanted is not None
    assert np.array_equal(decoded_box(bytes(marked), 200, 200, 400, 400), wanted)


def test_metadata_stays():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = samples.jpeg(exif=exif.tobytes(), comment=b"a note", icc_profile=b"a profile")
    marked, change = prepare_image(data, MediaOptions(restart_markers=True, keep_orientation=True))
    assert change == "given restart markers"
    assert Image.open(io.BytesIO(marked)).info == Image.open(io.BytesIO(data)).info


@pytest.mark.parametrize("options", [{"progressive": True}, {"keep_rgb": True}, {"kind": "PNG"}])
def test_other_files_keep_their_bytes(options):
    data = samples.encoded(samples.picture(), **options)
    assert prepare_image(data, MARKED) == (data, None)


def test_a_damaged_file_is_still_refused():
    with pytest.raises(shardwright.BadInputError, match="corrupt"):
        prepare_image(samples.jpeg()[:-900] + b"\xff\xd9", MARKED)


def test_without_the_extension_it_is_refused(monkeypatch, pets, tmp_path):
    monkeypatch.setattr(jpeg, "fast_path", None)
    with pytest.raises(shardwright.ShardwrightError, match="needs Shardwright's C extension"):
        samples.build(pets, tmp_path, restart_markers=True, on_error="skip")


@pytest.mark.parametrize(
    ("options", "change"),
    [({}, "given restart markers"), ({"short_side": 60}, "shrunk and given restart markers")],
)
def test_a_build_gives_the_same_batches(pets, tmp_path, options, change):
    plain = samples.build(pets, tmp_path / "plain", **options)
    marked = samples.build(pets, tmp_path / "marked", restart_markers=True, **options)
    assert marked.converted == {change: 72}
    assert all(markers(example["image"]) for example in shardwright.open(marked.path))
    loaders = [shardwright.ImageLoader(shardwright.open(r.path), size=24) for r in (plain, marked)]
    for first, second in zip(*loaders, strict=True):
        assert np.array_equal(first["image"], second["image"])
