"""Builds a dataset from examples that a test writes out."""

import shardwright
from tests.support import samples


def dataset(folder, features, examples, **options):
    """Returns the open dataset, whose examples keep the given order."""
    members = {
        "FEATURES": features,
        "items": lambda self, root: [shardwright.Item("train", "all")],
        "examples": staticmethod(lambda item, files: examples),
    }
    builder = type("Literal", (shardwright.Builder,), members, skip_registration=True)
    return shardwright.open(samples.build(folder, folder, builder, **options).path)
