"""Reads the shards and the fields of a stock TFDS dataset from its metadata files, without TFDS."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.errors import DatasetError
from shardwright.formats import manifest
from shardwright.formats.tfds import features_json, mapping
from shardwright.formats.tfds.declaration import FeaturePath
from shardwright.schema.field import Field

_FORMATS = ("tfrecord", "array_record")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class StockShard(NamedTuple):
    split: str
    records: int


class StockDataset(NamedTuple):
    name: str
    format: str
    shards: dict[str, StockShard]  # By the name of the file, in TFDS's order.
    fields: tuple[Field, ...]  # They describe the features whose content features.json gives.
    # The other features, whose fields must be inferred. An empty path stands for all of them.
    unknown: list[FeaturePath]


def describe(folder: str, stored: Sequence[Field] = ()) -> StockDataset:
    """`stored` has the fields of its manifest, if it has one, as in `mapping.fields_of`."""
    info = manifest.tfds_info(folder)
    file_format = info.get("fileFormat") or "tfrecord"
    if file_format not in _FORMATS:
        raise DatasetError(
            f"{folder} is a TFDS dataset in {file_format}, not in TFRecord or ArrayRecord"
        )
    try:
        if any("numShards" in its and "shardLengths" not in its for its in info["splits"]):
            raise DatasetError(
                f"{folder} is from a TFDS that did not record the lengths of shards, and today's "
                "cannot read it either. Give `shardwright.open` a list of the files of one split"
            )
        name, shards = info["name"], _shards(info, file_format)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        path = storage.join(folder, manifest.TFDS_INFO)
        raise DatasetError(f"{path} is damaged ({type(error).__name__}: {error})") from error
    features = features_json.read(folder)
    if features is None:  # TFDS has written it only since its release 4.0.
        return StockDataset(name, file_format, shards, (), [()])
    unknown = [path for path, part in features.walk() if part.kind == "unknown"]
    return StockDataset(name, file_format, shards, mapping.fields_of(features, stored), unknown)


def described_features(folder: str) -> dict[str, Any] | None:
    """Returns features.json, or None unless it is there and is a dict of known features."""
    described = features_json.read_json(folder)
    if described is None or "featuresDict" not in described:
        return None
    with features_json.reporting_damage(folder):
        return described if mapping.is_known(features_json.declaration_of(described)) else None


def _shards(info: Mapping[str, Any], file_format: str) -> dict[str, StockShard]:
    shards = {}
    for split in info["splits"]:
        # TFDS omits the lengths of an empty split.
        counts = split.get("shardLengths", ())
        template = (split.get("filepathTemplate") or _TEMPLATE).replace("{", "${")
        digits = max(5, len(str(len(counts))))
        for number, count in enumerate(counts):
            index, total = f"{number:0{digits}}", f"{len(counts):0{digits}}"
            name = string.Template(template).substitute(
                DATASET=info["name"].rpartition(":")[2],
                SPLIT=split["name"],
                FILEFORMAT=file_format,
                SHARD_INDEX=index,
                NUM_SHARDS=total,
                SHARD_X_OF_Y=f"{index}-of-{total}",
            )
            if re.search(r"^/|(^|/)\.\./|:", name) or int(count) < 0:
                raise ValueError(f"{name!r} is not a shard in its folder")
            shards[name] = StockShard(split["name"], int(count))
    return shards
