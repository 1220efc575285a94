"""tf.data on an image folder and on TFRecords, and stock `tfds.load`."""

import json
import pathlib

import tensorflow as tf

from .job import AREA, ASPECT_RATIO, Epoch, Job

AUTO = tf.data.AUTOTUNE
Pair = tuple[tf.Tensor, tf.Tensor]


def load(job: Job) -> Epoch:
    pairs = _PIPELINES[job.loader](job)
    batches = pairs.batch(job.batch_size).prefetch(AUTO)
    return lambda: batches


def _folder(job: Job) -> tf.data.Dataset:
    labels = [int(pathlib.Path(file).parent.name) for file in job.files]
    files = tf.data.Dataset.from_tensor_slices((job.files, labels)).shuffle(len(labels))
    return files.map(
        lambda file, label: (decode_and_transform(tf.io.read_file(file), job), label),
        AUTO,
        deterministic=False,
    )


def _reference(job: Job) -> tf.data.Dataset:
    """The usual pipeline: a parallel parse and decode, then a serial crop, flip and resize."""

    def decode(record: tf.Tensor) -> Pair:
        data, label = _parse(record)
        return tf.io.decode_jpeg(data, channels=3), label

    return _records(job).map(decode, AUTO).map(lambda image, label: (_transform(image, job), label))


def _tuned(job: Job) -> tf.data.Dataset:
    """One parallel map that decodes only the crop."""

    def one(record: tf.Tensor) -> Pair:
        data, label = _parse(record)
        return decode_and_transform(data, job), label

    return _records(job).map(one, AUTO, deterministic=False)


def _stock_tfds(job: Job) -> tf.data.Dataset:
    import tensorflow_datasets as tfds  # The other pipelines do not need it.

    # TFDS finds a dataset by its place under a data_dir, and this one may have been moved.
    info = json.loads(pathlib.Path(job.path, "dataset_info.json").read_bytes())
    name = "/".join(filter(None, (info["name"], info.get("configName"))))
    link = pathlib.Path(job.scratch, name, info["version"])
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(job.path)
    examples = tfds.load(
        f"{name}:{info['version']}",
        split=job.split or ("train" if len(info["splits"]) > 1 else info["splits"][0]["name"]),
        data_dir=job.scratch,
        download=False,
        shuffle_files=True,
        # Otherwise TFDS would keep a small dataset in memory after the first epoch.
        read_config=tfds.ReadConfig(try_autocache=False),
    )
    return examples.map(
        lambda each: (_transform(each["image"], job), each["label"]), AUTO, deterministic=False
    )


def _records(job: Job) -> tf.data.Dataset:
    files = tf.data.Dataset.from_tensor_slices(job.files).shuffle(len(job.files))
    return files.interleave(tf.data.TFRecordDataset, num_parallel_calls=AUTO, deterministic=False)


def _parse(record: tf.Tensor) -> Pair:
    features = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    example = tf.io.parse_single_example(record, features)
    return example["image"], example["label"]


def decode_and_transform(data: tf.Tensor, job: Job) -> tf.Tensor:
    def decode_all() -> tf.Tensor:
        return _transform(tf.io.decode_jpeg(data, channels=3), job)  # It decodes PNG too.

    def decode_crop() -> tf.Tensor:
        start, size = _random_box(tf.io.extract_jpeg_shape(data))
        image = tf.io.decode_and_crop_jpeg(data, tf.concat([start[:2], size[:2]], 0), channels=3)
        return _flip_and_resize(image, job)

    if job.workload != "crop":
        return decode_all()
    return decode_crop() if job.all_jpeg else tf.cond(tf.io.is_jpeg(data), decode_crop, decode_all)


def _transform(image: tf.Tensor, job: Job) -> tf.Tensor:
    if job.workload != "crop":
        return tf.image.resize(image, (job.size, job.size))
    return _flip_and_resize(tf.slice(image, *_random_box(tf.shape(image))), job)


def _flip_and_resize(image: tf.Tensor, job: Job) -> tf.Tensor:
    return tf.image.resize(tf.image.random_flip_left_right(image), (job.size, job.size))


def _random_box(shape: tf.Tensor) -> Pair:
    start, size, _ = tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros([0, 0, 4]),
        min_object_covered=0,
        area_range=AREA,
        aspect_ratio_range=ASPECT_RATIO,
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    return start, size


_PIPELINES = {
    "tf-folder": _folder,
    "tf-reference": _reference,
    "tf-tuned": _tuned,
    "tfds": _stock_tfds,
}
