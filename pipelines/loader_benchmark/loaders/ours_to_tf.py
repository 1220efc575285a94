"""tf.data from `Dataset.to_tf`: on audio, video and tables, and on images in a bucket."""

from typing import Any

import tensorflow as tf

import shardwright

from .job import AUDIO_SAMPLES, VIDEO_FRAMES, Epoch, Job
from .tf_data import decode_and_transform

AUTO = tf.data.AUTOTUNE


def load(job: Job) -> Epoch:
    is_image = job.workload in ("crop", "resize")  # Then only the crop is decoded.
    examples = shardwright.open(job.path, job.split, decode=not is_image).to_tf()
    if job.workload == "table":
        rows = examples.enumerate().ragged_batch(job.batch_size).prefetch(AUTO)
        return lambda: ((numbers.numpy().tolist(), None) for numbers, _ in rows)
    clip = {"audio": _audio_clip, "video": _video_clip}.get(job.workload, decode_and_transform)

    def one(example: dict[str, Any]) -> tuple[tf.Tensor, tf.Tensor | None]:
        return clip(example[job.feature], job), example[job.label] if job.label else None

    batches = examples.map(one, AUTO, deterministic=False).batch(job.batch_size).prefetch(AUTO)
    return lambda: batches


def _random_start(length: tf.Tensor, wanted: int) -> tf.Tensor:
    return tf.random.uniform([], 0, tf.maximum(length - wanted, 0) + 1, tf.int32)


def _audio_clip(samples: tf.Tensor, job: Job) -> tf.Tensor:
    length = tf.shape(samples)[0]
    start = _random_start(length, AUDIO_SAMPLES)
    window = samples[start : start + AUDIO_SAMPLES]
    first_channel = tf.reshape(window, [tf.shape(window)[0], -1])[:, 0]
    return tf.pad(first_channel, [[0, tf.maximum(AUDIO_SAMPLES - length, 0)]])


def _video_clip(frames: Any, job: Job) -> tf.Tensor:
    if isinstance(frames, dict):  # A clip of fixed length has a key for each frame.
        frames = tf.stack([frames[str(number)] for number in range(len(frames))])
    length = tf.shape(frames)[0]
    chosen = tf.minimum(_random_start(length, VIDEO_FRAMES) + tf.range(VIDEO_FRAMES), length - 1)
    clip = tf.ensure_shape(tf.gather(frames, chosen), [VIDEO_FRAMES, None, None, 3])
    return tf.image.resize(clip, (job.size, job.size))
