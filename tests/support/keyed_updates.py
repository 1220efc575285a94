"""Builds and updates a dataset of keyed examples: by a TFDS builder, and by `WriteDataset`."""

import apache_beam as beam
import numpy as np

import shardwright
from tests.support.tfds_builders import F, builder_class, make


def rows(numbers):
    return [(f"key{n}", {"number": n, "text": "x" * (n % 7), "label": n % 2}) for n in numbers]


def features(names=("a", "b")):
    return {"number": np.int64, "text": F.Text(), "label": F.ClassLabel(names=list(names))}


def build(folder, numbers, on_beam=False, declared=features, **options):
    def splits(self, dl_manager):
        wrap = beam.Create if on_beam else iter
        return {split: wrap(rows(its)) for split, its in numbers.items()}

    kind = builder_class(declared, splits)
    kind.name = "growing"
    return shardwright.build(make(kind, folder), progress=False, **options)


def numbers_in(path, split="train"):
    return [example["number"] for example in shardwright.open(path, split)]


def write(data_dir, elements, **options):
    with beam.Pipeline("FnApiRunner") as pipeline:
        (
            pipeline
            | beam.Create(elements)
            | shardwright.WriteDataset(data_dir, "d", features(), **options)
        )
    return f"{data_dir}/d/tfrecord/{options.get('version', '1.0.0')}"
