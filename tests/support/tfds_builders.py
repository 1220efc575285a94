"""Makes stock TFDS builders for the tests, and reads what they build with stock TFDS."""

import itertools
import types

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardwright.formats.tfds.patches import without_bucket_lookup

F = tfds.features
NUMBERED = {"number": np.int64}
_NAMES = (f"made_{number}" for number in itertools.count())


def builder_class(features, splits, base=tfds.core.GeneratorBasedBuilder, info=None, **members):
    """`features` and `info` are functions, so that no two builders share what they return."""

    def describe(self):
        declared = F.FeaturesDict(features() if callable(features) else features)
        return tfds.core.DatasetInfo(builder=self, features=declared, **(info() if info else {}))

    members = {
        "VERSION": tfds.core.Version("1.0.0"),
        "__module__": __name__,
        "name": next(_NAMES),
        "_info": describe,
        "_split_generators": splits,
        "_generate_examples": lambda self: None,
        **members,
    }
    return types.new_class(
        "Made", (base,), {"skip_registration": True}, lambda n: n.update(members)
    )


def make(kind, data_dir, **arguments):
    with without_bucket_lookup():
        return kind(data_dir=data_dir, **arguments)


def numbered(keys):
    return [(key, {"number": number}) for number, key in enumerate(keys)]


def by_stock_tfds(kind, data_dir, **config):
    builder = make(kind, data_dir)
    config = tfds.download.DownloadConfig(
        try_download_gcs=False, beam_runner=FnApiRunner(), **config
    )
    with without_bucket_lookup():
        builder.download_and_prepare(download_config=config)
    return builder


def rows(builder, split="train", **read_config):
    """Returns the decoded examples as values that == compares."""
    config = tfds.ReadConfig(try_autocache=False, **read_config)
    return list(map(_plain, builder.as_dataset(split=split, read_config=config)))


def _plain(value):
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, tf.data.Dataset):
        return list(map(_plain, value))
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    return value.dtype.name, np.asarray(value).tolist()
