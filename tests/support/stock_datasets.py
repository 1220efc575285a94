"""A small dataset that stock TFDS builds, with two configs, two splits and two shards of train."""

import pathlib
import shutil

import numpy as np
import tensorflow_datasets as tfds

from tests.support import samples

EXAMPLES = [{"image": samples.jpeg(n), "label": n % 2, "number": n} for n in range(12)]


class Pictures(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="small"), tfds.core.BuilderConfig(name="large"))

    def _info(self):
        label = tfds.features.ClassLabel(names=["a", "b"])
        features = {"image": tfds.features.Image(), "label": label, "number": np.int64}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(12), "test": self._generate_examples(2)}

    def _generate_examples(self, count):
        yield from enumerate(EXAMPLES[:count])


def build(folder, file_format="tfrecord", config="small"):
    """Returns the version folder."""
    builder = Pictures(data_dir=str(folder), config=config, file_format=file_format)
    options = tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False)
    builder.download_and_prepare(download_config=options)
    return builder.data_dir


def copy_of(path, folder):
    return pathlib.Path(shutil.copytree(path, folder / "pictures/small/1.0.0"))


def in_order(examples):
    return sorted(examples, key=lambda example: example["number"])
