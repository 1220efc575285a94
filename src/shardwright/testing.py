"""Helps users to test their own builders."""

import os
import tempfile
from collections.abc import Iterable
from typing import Any

import shardwright
from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.readers import integrity
from shardwright.runners import preflight, user_code

__all__ = ["build_examples"]


def build_examples(
    builder: type[shardwright.Builder], source: str | os.PathLike[str], **options: Any
) -> dict[str, list[dict[str, Any]]]:
    """Builds `source` on the DirectRunner, in a temporary folder. Returns each split's examples.

    It also checks that the builder's code loads in a clean interpreter, as on a remote worker,
    and that two builds, in TFRecord and in Avro, give the same examples.

    Args:
      **options: the builder's constructor arguments.
    """
    built = []
    with tempfile.TemporaryDirectory(prefix="shardwright-test-") as folder:
        for name in ("tfrecord", "avro"):
            made = builder(data_dir=folder, config=name, **options)
            result = made.build(source, progress=False)
            _require_none(integrity.verify(result.path, manifest.load(result.path), workers=1))
            built.append({split: _examples(result.path, split) for split in result.splits})
    shipped = made.source(storage.absolute(source))
    _require_none(preflight.code_problems(shipped, user_code.find_user_code(shipped)))
    if repr(built[0]) != repr(built[1]):  # The values could hold NaN, and NaN != NaN.
        raise BuildError("Two builds gave different examples; the builder is not deterministic")
    return built[0]


def _examples(path: str, split: str) -> list[dict[str, Any]]:
    with shardwright.open(path, split) as dataset:
        return list(dataset)


def _require_none(problems: Iterable[str]) -> None:
    for problem in problems:
        raise BuildError(problem)
