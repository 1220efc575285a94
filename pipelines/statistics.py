"""The statistics job: summarizes what a dataset contains. `shardwright inspect` shows the result.

A build stores its statistics in the manifest, so no shard has to be read. External files are read
in full, in this process, and so are RLDS episodes, once, for the statistics of their steps.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright.dataset import Dataset
from shardwright.errors import DatasetError
from shardwright.formats.manifest import Manifest, Shard
from shardwright.formats.statistics import duplicates
from shardwright.formats.statistics.collector import StatisticsCollector, named
from shardwright.formats.statistics.summary import FeatureStatistics, LogHistogram
from shardwright.readers.shard import as_written
from shardwright.schema import notation
from shardwright.schema.field import NO_LABEL, Field

from . import episodes
from .datasets import ResolvedDataset
from .formatting import format_count

_MAX_TYPE_LENGTH = 70
_MAX_UNNAMED_CLASSES = 100_000
_IDENTIFIERS = ("filename", "image/filename", "id", "sequence_id")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StatisticsResult:
    """Each attribute but `dataset` is a key of `inspect --json`. See docs/inspect.md."""

    dataset: ResolvedDataset
    path: str
    name: str
    format: str
    compression: str | None
    record: str
    splits: dict[str, dict[str, Any]]
    features: dict[str, Any]
    classes: dict[str, list[dict[str, Any]]]
    spreads: dict[str, dict[str, Any]]  # The distributions of sizes, lengths and durations.
    sounds: dict[str, dict[str, int]]
    nulls: dict[str, dict[str, int]]
    episodes: dict[str, dict[str, Any]] | None
    skipped: list[dict[str, str]]
    converted: dict[str, int]
    duplicates: dict[str, Any] | None
    history: list[dict[str, Any]]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "dataset"}


def run(path: str) -> StatisticsResult:
    """Summarizes a dataset of ours, a stock TFDS dataset, or TFRecord or Avro files."""
    dataset = ResolvedDataset(path)
    manifest, notes = dataset.manifest, list(dataset.notes)
    stored = manifest.statistics or _compute(dataset)
    try:
        by_split = {
            name: FeatureStatistics.from_dict(stored["splits"][name]) for name in manifest.splits
        }
        total = FeatureStatistics.merge(by_split.values())
        classes = _class_counts(manifest.fields, total, by_split, notes)
        repeats = _with_identifiers(stored["duplicates"], dataset, notes)
    except (ValueError, OverflowError, LookupError, TypeError, AttributeError) as error:
        raise DatasetError(f"The statistics of {dataset.path} are damaged ({error!r})") from error
    notes += _broken_headers(manifest.fields, total.spreads)
    return StatisticsResult(
        dataset=dataset,
        path=dataset.path,
        name=manifest.name,
        format=manifest.settings["format"],
        compression=manifest.settings["compression"],
        record=_record_type(manifest),
        splits={name: _split_sizes(shards) for name, shards in manifest.splits.items()},
        features={field.name: notation.written(field) for field in manifest.fields},
        classes=classes,
        spreads={name: _distribution(histogram) for name, histogram in total.spreads.items()},
        sounds={name: dict(counts.most_common()) for name, counts in total.sounds.items()},
        nulls={
            name: {split: each.nulls[name] for split, each in by_split.items()}
            for name in total.nulls
        },
        episodes=episodes.describe(dataset),
        skipped=[each._asdict() for each in manifest.all_skipped(dataset.path)],
        converted=manifest.converted,
        duplicates=repeats,
        history=list(manifest.history),
        notes=list(dict.fromkeys(notes)),
    )


def is_label(field: Field) -> bool:
    """External files have no label feature, only an integer that is named like one."""
    return field.kind == "label" or (field.kind == "int" and field.name.endswith("label"))


def identifier_feature(fields: Sequence[Field]) -> str | None:
    """Returns the name of the feature that tells a person which example they are looking at."""
    names = (field.name for field in fields if field.kind in ("text", "int"))
    return next((n for n in names if n in _IDENTIFIERS or n.endswith("_path")), None)


def short_type(written: Any) -> str:
    """Shortens a type in `StatisticsResult.features` to one line."""
    if isinstance(written, dict) and (word := next(iter(written))).startswith("label"):
        return f"{word}, {format_count(len(written[word]), 'class', 'classes')}"
    text = written if isinstance(written, str) else json.dumps(written, ensure_ascii=False)
    return text if len(text) <= _MAX_TYPE_LENGTH else text[: _MAX_TYPE_LENGTH - 3] + "..."


def _compute(dataset: ResolvedDataset) -> dict[str, Any]:
    """Reads every example, and returns statistics in the form that a manifest has."""
    fields = [f.replace(kind="label") if is_label(f) else f for f in dataset.manifest.fields]
    collectors = {name: StatisticsCollector(fields) for name in dataset.manifest.splits}
    for name, collector in collectors.items():
        view = dataset.view(name)
        marked = [field.replace(omits_null=False) for field in view.fields]  # Nothing is written.
        for record in as_written(view.read_stored(), marked):
            collector.add(record)
    return {
        "splits": {name: each.statistics().to_dict() for name, each in collectors.items()},
        "duplicates": duplicates.find({n: bytes(c.fingerprints) for n, c in collectors.items()}),
    }


def _class_counts(
    fields: Sequence[Field],
    total: FeatureStatistics,
    by_split: Mapping[str, FeatureStatistics],
    notes: list[str],
) -> dict[str, list[dict[str, Any]]]:
    """Returns the classes of each label feature, each with its count in every split."""
    declared = {name: field.class_names for field, name in named(fields) if field.kind == "label"}
    result = {}
    for feature, seen in total.classes.items():
        if feature not in declared and len(seen) > _MAX_UNNAMED_CLASSES:
            notes.append(f"{feature} has {len(seen):,} values, too many to be classes")
            continue
        classes = dict(enumerate(declared.get(feature, ())))
        # In external files, -1 may be a real class.
        names = {NO_LABEL: "(no label)", **classes} if feature in declared else {}
        result[feature] = [
            {
                "name": names.get(label, str(label)),
                "examples": {s: each.classes[feature][label] for s, each in by_split.items()},
            }
            for label in sorted({*classes, *seen})
        ]
    return result


def _with_identifiers(
    found: Mapping[str, Any] | None, dataset: ResolvedDataset, notes: list[str]
) -> dict[str, Any] | None:
    """Adds the file name or id of each example to the duplicates that were `found`."""
    if found is None:
        return None
    feature = identifier_feature(dataset.manifest.fields)
    splits = {split for group in found["groups"] for split, _ in group}
    views = {split: dataset.view(split, [feature]) for split in splits} if feature else {}

    def member(split: str, position: int) -> dict[str, Any]:
        try:
            name = Dataset(views[split])[position][feature] if feature else None
        except DatasetError as error:  # The statistics still describe what was built.
            name = None
            notes.append(f"the name of a duplicate cannot be read: {error}")
        return {"split": split, "position": position, "name": name}

    groups = [[member(*each) for each in group] for group in found["groups"]]
    # An older manifest has only the counts for each pair of splits.
    leaked = found.get("leaked", sum(each["examples"] for each in found["across"]))
    return {
        **found,
        "compared": _compared(dataset.manifest.fields),
        "leaked": leaked,
        "groups": groups,
    }


def _compared(fields: Sequence[Field]) -> str:
    """Names what duplicates have in common. Examples that have media are compared by that alone."""
    plurals = {"image": "images", "audio": "sounds", "video": "videos"}
    kinds = {field.kind for field, _ in named(fields)}
    return " and ".join(plural for kind, plural in plurals.items() if kind in kinds) or "examples"


def _broken_headers(
    fields: Sequence[Field], histograms: Mapping[str, LogHistogram]
) -> Iterator[str]:
    for field, name in named(fields):
        if measure := {"image": "width", "audio": "milliseconds"}.get(field.kind):
            seen, read = (
                histograms.get(f"{name}: {m}", LogHistogram()).count for m in ("bytes", measure)
            )
            if broken := seen - read:
                yield f"{name}: {broken:,} of {seen:,} have a broken header and count only in bytes"


def _record_type(manifest: Manifest) -> str:
    if manifest.settings["format"] == "avro":
        return "Avro record"
    return "SequenceExample" if any(f.packing == "steps" for f in manifest.fields) else "Example"


def _split_sizes(shards: Sequence[Shard]) -> dict[str, Any]:
    return {
        "examples": sum(shard.examples for shard in shards),
        "shards": len(shards),
        "bytes": sum(shard.size for shard in shards),
        "shard_examples": [shard.examples for shard in shards],
        "shard_bytes": [shard.size for shard in shards],
    }


def _distribution(histogram: LogHistogram) -> dict[str, Any]:
    """The quantiles are accurate to about 2%."""
    quantiles = {"p5": 0.05, "median": 0.5, "p95": 0.95}
    return {
        "count": histogram.count,
        "total": histogram.total,
        "min": histogram.least,
        **{name: round(histogram.quantile(q)) for name, q in quantiles.items()},
        "max": histogram.most,
        "histogram": [[round(middle, 1), count] for middle, count in histogram.histogram()],
    }
