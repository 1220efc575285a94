"""The convert job: stores the examples of a dataset in another format.

Conversion to TFRecord or Avro is a build whose source is the dataset. Conversion to Parquet or
MDS, which are other libraries' formats, is called an export. Both run the graph
`ReadPlan | WriteShards | CommitDataset`.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from shardwright import formats, storage
from shardwright.engine import export as exporting
from shardwright.engine import from_source
from shardwright.engine.options import BuildOptions
from shardwright.engine.planning import SourceRequest
from shardwright.errors import DatasetError, UsageError
from shardwright.formats import export as exports
from shardwright.formats import manifest
from shardwright.formats.settings import DEFAULT_SHARD_SIZE, Settings
from shardwright.formats.tfds import stock
from shardwright.formats.tfds.description import (
    DESCRIBING,
    BaseDescription,
    CopiedDescription,
    read_files,
)
from shardwright.formats.tfds.info import Description, details_of, stored_values
from shardwright.readers.external import name_of
from shardwright.readers.view import DatasetView
from shardwright.schema.field import walk
from shardwright.sources.dataset import source_of
from shardwright.storage import checksums
from shardwright.util.options import check_choice, check_dataset_name, check_int, parse_size
from shardwright.writer.export import ExportJob, Part
from shardwright.writer.result import BuildResult

from .datasets import ResolvedDataset, split_by_shard

_FOLDER_NAME = re.compile(r"\w[\w.-]*")
_EXPORT_VERSION = re.compile(r"\d+\.\d+\.\d+")
_TFDS_VERSION = re.compile(r"((0|[1-9]\d*)\.){2}(0|[1-9]\d*)")  # TFDS refuses leading zeros.


_QUIET = BuildOptions(progress=False)


def run(
    path: str,
    format: str,
    data_dir: str,
    *,
    name: str | None = None,
    decoded: bool = False,
    options: BuildOptions = _QUIET,
    **settings: Any,
) -> BuildResult:
    """Writes the dataset at `path` to `data_dir/NAME/FORMAT/VERSION`.

    One that has a config of its own goes where a build of that config would, which is
    `data_dir/[FORMAT/]NAME/CONFIG/VERSION`.

    Args:
      name: the new dataset's name; by default that of the old one.
      decoded: in an export, store images as pixels.
      options: whether to overwrite, and where the job runs; by default on this machine.
      **settings: `compression`, `num_shards` and `shard_size`, as in a build. An export takes only
        `shard_size`.
    """
    if format not in formats.NAMES:
        unsupported = settings.keys() - {"shard_size"}
        if unsupported:
            raise UsageError(
                f"{min(unsupported)} is not for {format}; --shard-size limits these files"
            )
        return export(
            path,
            format,
            data_dir,
            options,
            decoded=decoded,
            file_size=settings.get("shard_size"),
            name=name,
        )
    if decoded:
        raise UsageError("--decoded is for parquet and mds")
    path = storage.absolute(path)
    resolved = ResolvedDataset(path)
    is_plain_files = resolved.is_external and not resolved.is_stock
    name = name or (name_of(path) if is_plain_files else resolved.manifest.name)
    request = SourceRequest(
        description=_description(resolved, name, format, data_dir),
        settings=Settings(format=format, **settings),
        source=source_of(resolved),
        features=lambda listing: {},  # The source knows all of them.
        is_copy=True,
    )
    return from_source.build(request, options)


def export(
    path: str,
    format: str,
    data_dir: str,
    options: BuildOptions = _QUIET,
    *,
    decoded: bool = False,
    file_size: int | str | None = None,
    name: str | None = None,
    splits: Mapping[str, str | None] | None = None,
) -> BuildResult:
    """Writes Parquet or MDS files to `data_dir/NAME/FORMAT/VERSION/SPLIT/`.

    Args:
      decoded: store images as pixels.
      file_size: the maximum size of a file; by default 128MB.
      splits: the name of each split to write, with its expression; by default the dataset's own.
    """
    check_choice("format", format, exports.NAMES)
    dataset = ResolvedDataset(path)
    everything = dataset.view("all")
    layout = _layout(everything, decoded, file_size)
    name = dataset.manifest.name if name is None else name
    splits = splits or {split: split for split in dataset.manifest.splits}
    for each in (name, *splits):
        if not _FOLDER_NAME.fullmatch(each):
            raise UsageError(f"{each!r} cannot name a folder: use letters, digits, _, - and .")
    version = _version(dataset.path, _EXPORT_VERSION)
    target = _folder(data_dir, name, _config(dataset.path), format, version)
    parts = [
        Part(split, number, examples)
        for split, expression in splits.items()
        for number, (_, examples) in enumerate(split_by_shard(dataset.view(expression)))
    ]
    if not parts:
        raise UsageError(f"{dataset.path} has no examples")
    fingerprints = [(part.split, part.examples.fingerprint()) for part in parts]
    identity = {
        "format": format,
        "decoded": decoded,
        "file_size": layout.file_size,
        "source": checksums.digest([fingerprints, everything.selection.content_digest()]),
        "fields": json.loads(json.dumps([field.to_dict() for field in layout.fields])),
    }
    result = exporting.run(
        ExportJob(format, layout, parts, identity), dataset.path, target, options
    )
    return dataclasses.replace(result, notes=tuple(dataset.notes))


def _description(
    resolved: ResolvedDataset, name: str, format: str, data_dir: str
) -> BaseDescription:
    """Describes the new dataset as the old one is described."""
    check_dataset_name(name)
    path = resolved.path
    info, version = manifest.tfds_info(path), _version(path, _TFDS_VERSION)
    config = _config(path)
    folder = _folder(data_dir, name, config, format, version)
    default_config = None if config else Settings.format
    files = read_files(path, DESCRIBING) if manifest.is_encoded_by_tfds(path) else {}
    if "features.json" in files:
        # TFDS's features encoded it. They may be a user's own classes, so they are not loaded.
        return CopiedDescription(
            name=name,
            folder=folder,
            default_config=default_config,
            files=files,
            changes={"name": name, "configName": config or format, "version": version},
        )
    return Description(
        name=name,
        config=config or format,
        format=format,
        default_config=default_config,
        version=version,
        folder=folder,
        text=info.get("description"),
        supervised_keys=None,
        features=stock.described_features(path),
        details=details_of(info),
        values=stored_values(path) if info else None,
    ).with_keys_of(info)


def _config(path: str) -> str | None:
    """Returns the name of a dataset's config, unless it has none or that only names its format."""
    info = manifest.tfds_info(path)
    config = info.get("configName")
    if info and "moduleName" not in info:  # An old TFDS says it only by the folders.
        *_, name, folder, _ = ["", "", *path.split("/")]
        config = config or (folder if name == info.get("name") != folder else None)
    if not config or config in formats.NAMES:
        return None
    if not isinstance(config, str) or {"", ".", ".."} & set(config.split("/")):
        raise DatasetError(f"{path} has the config {config!r}, which cannot name a folder")
    return config


def _folder(data_dir: str, name: str, config: str | None, format: str, version: str) -> str:
    root = storage.absolute(data_dir)
    if not config:
        return storage.join(root, name, format, version)
    home = root if format == Settings.format else storage.join(root, format)
    return storage.join(home, name, config, version)


def _version(path: str, pattern: re.Pattern[str]) -> str:
    folder_name = path.rpartition("/")[2]
    return folder_name if pattern.fullmatch(folder_name) else "1.0.0"


def _layout(view: DatasetView, decoded: bool, file_size: int | str | None) -> exports.Layout:
    if decoded and not any(field.kind == "image" for field in walk(view.fields)):
        raise UsageError(f"{view.path} has no images to decode")
    size = parse_size(file_size) if isinstance(file_size, str) else file_size
    size = DEFAULT_SHARD_SIZE if size is None else size
    check_int("file_size", size)
    return exports.Layout(view.fields, decoded, size)
