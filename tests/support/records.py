"""Makes TFRecord files as other tools do: with TensorFlow."""

import tensorflow as tf

from tests.support import samples


def feature(values):
    if values is None:
        return tf.train.Feature()
    values = values if isinstance(values, list) else [values]
    if values and isinstance(values[0], bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
    if values and isinstance(values[0], int):
        return tf.train.Feature(int64_list=tf.train.Int64List(value=values))
    return tf.train.Feature(float_list=tf.train.FloatList(value=values))


def example(context, lists=None):
    features = tf.train.Features(feature={k: feature(v) for k, v in context.items()})
    if lists is None:
        return tf.train.Example(features=features).SerializeToString()
    steps = {k: tf.train.FeatureList(feature=map(feature, v)) for k, v in lists.items()}
    feature_lists = tf.train.FeatureLists(feature_list=steps)
    return tf.train.SequenceExample(
        context=features, feature_lists=feature_lists
    ).SerializeToString()


def write(path, records, compression=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def read(paths):
    return [each for path in paths for each in tf.compat.v1.io.tf_record_iterator(str(path))]


def video(number, frames=5):
    """The context and the lists of a record like Objectron's."""
    context = {"sequence_id": b"chair/batch-%d" % number, "count": frames}
    lists = {
        "image/encoded": [samples.jpeg(10 * number + n, (32, 24)) for n in range(frames)],
        "image/id": list(range(frames)),
        "point_2d": [[0.5, n + 0.25] * (n % 3) for n in range(frames)],
        "object/name": [[b"chair"] * (1 + n % 2) for n in range(frames)],
    }
    return context, lists
