"""`shardwright convert`: the same examples in another format, on Beam."""

import argparse
import re
import time
from typing import Any

import shardwright
from shardwright import formats, storage
from shardwright.errors import UsageError
from shardwright.formats import manifest
from shardwright.readers.dataset import ResolvedPath
from shardwright.readers.external import name_of
from shardwright.runners.runner import Runner
from shardwright.sources.dataset import source_of

from .build import summary
from .report import Report

_OF_SHARDS = ("compression", "num_shards", "shard_size")


def run(options: argparse.Namespace) -> Report:
    given = {
        name: value
        for name in ("name", *_OF_SHARDS)
        if (value := getattr(options, name)) is not None
    }
    if options.format not in formats.NAMES:
        return _export(options, given)
    if options.decoded:
        raise UsageError("--decoded is for parquet and mds")
    started = time.perf_counter()
    result = _builder(options.dataset, options.format, options.data_dir, **given).build(
        options.dataset,
        overwrite=options.overwrite,
        workers=options.workers,
        beam_options=options.beam_flags,
    )
    report = summary(result, time.perf_counter() - started)
    return Report(f"{report.text}\n\n{result.path}", report.data)


def convert(dataset: str, format: str, data_dir: str) -> str:
    """Between TFRecord and Avro, on this machine. Returns the new version folder."""
    return _builder(dataset, format, data_dir).build(dataset, overwrite=True, progress=False).path


def _export(options: argparse.Namespace, given: dict[str, Any]) -> Report:
    from .export import export

    if unfit := given.keys() & {"compression", "num_shards"}:
        raise UsageError(f"{min(unfit)} is for tfrecord and avro; --shard-size limits these files")
    return export(
        options.dataset,
        options.format,
        options.data_dir,
        Runner(options.beam_flags, workers=options.workers),
        decoded=options.decoded,
        file_size=given.get("shard_size"),
        name=given.get("name"),
        overwrite=options.overwrite,
    )


def _builder(dataset: str, format: str, data_dir: str, **options: Any) -> shardwright.Builder:
    path, resolved = storage.absolute(dataset), ResolvedPath(dataset)
    described = manifest.tfds_info(resolved.path)
    last = path.rpartition("/")[2]

    class Converted(shardwright.Builder, skip_registration=True):  # type: ignore[call-arg]
        __doc__ = described.get("description")
        VERSION = last if re.fullmatch(r"\d+\.\d+\.\d+", last) else "1.0.0"

        def source(self, root: str) -> shardwright.Source:
            return source_of(resolved)

        def _description(self) -> Any:
            return super()._description().with_keys_of(described)

    name = options.pop("name", None) or (
        name_of(path) if resolved.is_external else resolved.manifest.name
    )
    return Converted(data_dir=data_dir, config=format, name=name, **options)
