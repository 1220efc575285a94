"""Checks stored shards and TFDS's metadata files against the manifest."""

import contextlib
import errno
import json
from collections.abc import Iterator

from shardwright import storage
from shardwright.errors import DatasetError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Shard
from shardwright.formats.tfrecord.columns import Columns
from shardwright.readers import stock
from shardwright.readers.shard import ShardReader
from shardwright.storage import checksums, input_file
from shardwright.util import concurrency


def verify(folder: str, dataset: Manifest, workers: int) -> list[str]:
    """Returns every problem of the dataset. It has none if each file matches and parses."""
    checks = concurrency.ordered_map(
        lambda shard: shard_problems(folder, dataset, shard), dataset.shards, workers
    )
    with contextlib.closing(checks):
        return metadata_problems(folder, dataset) + [each for found in checks for each in found]


def shard_problems(folder: str, dataset: Manifest, shard: Shard) -> list[str]:
    """A stock shard has no recorded checksum, so only its records and their count are checked."""
    problems = [] if isinstance(shard, stock.StockShard) else file_problems(folder, shard)
    if problems:
        return problems
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(shard, stock.StockShard):  # It is read twice, first for its index.
                stack.enter_context(input_file.downloading_once(folder, shard.where))
                shard.read_index(folder)
            reader = ShardReader(folder, shard, dataset.shard_format())
            for _ in reader.read_stored(0, shard.examples):
                pass
    except DatasetError as error:
        return [str(error)]
    return []


def damaged_files(folder: str, dataset: Manifest) -> dict[Shard, list[str]]:
    """Returns the `file_problems` of each shard that has any."""
    problems = concurrency.ordered_map(
        lambda shard: file_problems(folder, shard), dataset.shards, 16
    )
    return {shard: found for shard, found in zip(dataset.shards, problems, strict=True) if found}


def file_problems(folder: str, shard: Shard) -> list[str]:
    """Compares the size and checksum of the shard and of its index with the recorded ones."""
    problems = []
    for file in shard.files:
        path = storage.join(folder, file.name)
        try:
            size, crc = storage.get_filesystem(path).size_and_crc32c(path)
        except FileNotFoundError:
            problems.append(f"{file.name} is missing")
            continue
        except OSError as error:
            if error.errno != errno.EIO:  # EIO means a bad sector, which a repair fixes.
                raise
            problems.append(f"{file.name} cannot be read ({error.strerror})")
            continue
        if size != file.size:
            problems.append(f"{file.name} has {size} bytes, not {file.size}")
        elif checksums.as_hex(crc) != file.crc32c:
            problems.append(f"{file.name} fails its checksum")
    return problems


def metadata_problems(folder: str, dataset: Manifest) -> list[str]:
    """TFDS's files have no checksum, since TFDS may rewrite them. Their counts must agree."""
    problems = []
    counts = {name: [shard.examples for shard in its] for name, its in dataset.splits.items()}
    for name in manifest.TFDS_FILES:
        try:
            stored = json.loads(storage.read(storage.join(folder, name)))
            if name == manifest.TFDS_INFO and counts != {
                split["name"]: list(map(int, split["shardLengths"]))
                for split in stored["splits"]
                if "shardLengths" in split or split["name"] in counts  # Else it is empty.
            }:
                problems.append(f"{name} gives other counts than the manifest")
        except FileNotFoundError:
            if name == manifest.TFDS_INFO or not _is_from_old_tfds(folder):
                problems.append(f"{name} is missing")
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            problems.append(f"{name} is damaged ({error})")
    try:
        dataset.all_skipped(folder)
    except DatasetError as error:
        problems.append(str(error))
    problems += _label_problems(folder, dataset)
    if dataset.is_adopted and not problems:
        problems += filter(None, [stock.change_since_adoption(folder, dataset)])
    return problems


def _is_from_old_tfds(folder: str) -> bool:
    """Before its release 4.0, TFDS wrote no features.json, and named no module."""
    try:
        info = manifest.tfds_info(folder)
    except DatasetError:  # That is a problem of its own.
        return False
    return bool(info) and "moduleName" not in info


def _label_problems(folder: str, dataset: Manifest) -> Iterator[str]:
    """Stock TFDS reads the class names from these files, and does not check them."""
    for column in Columns(dataset.fields).all:
        class_names = column.field.class_names
        if class_names:
            name = manifest.labels_name(column.path)
            if len(column.path) == 1 and "/" in column.key:  # It may be inferred from a flat key.
                name = manifest.find_labels(folder, column.key) or name
            try:
                stored = storage.read(storage.join(folder, name))
            except FileNotFoundError:
                if class_names != tuple(map(str, range(len(class_names)))):  # TFDS's default.
                    yield f"{name} is missing"
                continue
            text = stored.decode(errors="replace").replace("\r\n", "\n")
            if text.removesuffix("\n") != "\n".join(class_names):
                yield f"{name} names other classes than the manifest"
