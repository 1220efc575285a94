"""What is in a dataset, as the data that `inspect` prints and draws."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardwright.errors import DatasetError
from shardwright.formats import manifest as manifests
from shardwright.formats.statistics import duplicates
from shardwright.formats.statistics.collector import StatisticsCollector, named
from shardwright.formats.statistics.summary import FeatureStatistics, LogHistogram
from shardwright.readers.dataset import view_of
from shardwright.schema import notation
from shardwright.schema.field import NO_LABEL, Field

from . import last_throughput
from .survey import Survey

_LONGEST_TYPE = 70
_MAX_PLAIN_CLASSES = 100_000
_STAGES = {"raw": "raw read"}
_NAMING_FEATURES = ("filename", "image/filename", "id", "sequence_id")


class Measured(NamedTuple):
    """A stage or a loader. The rates are 0 unless the status is "ok"."""

    name: str
    status: str
    examples_per_second: float = 0
    mb_per_second: float = 0


class Inspection(Survey):
    """Our datasets have their figures in the manifest. Any other is read to the end."""

    def data(self) -> dict[str, Any]:
        manifest = self.manifest
        statistics = manifest.statistics or self._gather()
        try:
            figures = {
                name: FeatureStatistics.from_dict(statistics["splits"][name])
                for name in manifest.splits
            }
            classes, repeats = self._classes(figures), self._duplicates(statistics["duplicates"])
        except (ValueError, OverflowError, LookupError, TypeError, AttributeError) as error:
            raise DatasetError(f"The statistics of {self.path} are damaged ({error!r})") from error
        whole = FeatureStatistics.merge(figures.values())
        self.notes += _broken_headers(self.manifest.fields, whole.spreads)
        is_sequence = any(field.packing == "steps" for field in manifest.fields)
        is_tfrecord = manifest.settings["format"] == "tfrecord"
        return {
            "path": self.path,
            "name": manifest.name,
            "format": manifest.settings["format"],
            "compression": manifest.settings["compression"],
            "record": "Avro record"
            if not is_tfrecord
            else "SequenceExample"
            if is_sequence
            else "Example",
            "splits": {name: _split(shards) for name, shards in manifest.splits.items()},
            "features": {field.name: notation.written(field) for field in manifest.fields},
            "classes": classes,
            "spreads": {name: _spread(spread) for name, spread in whole.spreads.items()},
            "sounds": {name: dict(counts.most_common()) for name, counts in whole.sounds.items()},
            "nulls": {n: {s: f.nulls[n] for s, f in figures.items()} for n in whole.nulls},
            "skipped": [each._asdict() for each in manifest.skipped],
            "converted": manifest.converted,
            "duplicates": repeats,
            "notes": list(dict.fromkeys(self.notes)),
            "throughput": last_throughput.find(self.path),
        }

    def _gather(self) -> dict[str, Any]:
        fields = [f.replace(kind="label") if is_label(f) else f for f in self.manifest.fields]
        gatherers = {name: StatisticsCollector(fields) for name in self.manifest.splits}
        for name, gatherer in gatherers.items():
            for example in view_of(self.open(name)).read_all():
                gatherer.add(example)
        return {
            "splits": {name: each.statistics().to_dict() for name, each in gatherers.items()},
            "duplicates": duplicates.find({n: bytes(g.fingerprints) for n, g in gatherers.items()}),
        }

    def _classes(self, figures: Mapping[str, FeatureStatistics]) -> dict[str, list[dict[str, Any]]]:
        """For each label feature, each class with its count in each split."""
        names = {n: f.class_names for f, n in named(self.manifest.fields) if f.kind == "label"}
        found = {}
        for feature, seen in FeatureStatistics.merge(figures.values()).classes.items():
            if feature not in names and len(seen) > _MAX_PLAIN_CLASSES:
                self.notes.append(f"{feature} has {len(seen):,} values, too many to be classes")
                continue
            classes = dict(enumerate(names.get(feature, ())))
            # In plain files -1 may well be a class.
            words = {NO_LABEL: "(no label)", **classes} if feature in names else {}
            found[feature] = [
                {
                    "name": words.get(label, str(label)),
                    "examples": {s: f.classes[feature][label] for s, f in figures.items()},
                }
                for label in sorted({*classes, *seen})
            ]
        return found

    def _duplicates(self, found: Mapping[str, Any] | None) -> dict[str, Any] | None:
        if found is None:
            return None
        naming = naming_feature(self.manifest.fields)
        splits = {split for group in found["groups"] for split, _ in group} if naming else ()
        opened = {split: self.open(split, features=[naming]) for split in splits}

        def member(split: str, position: int) -> dict[str, Any]:
            try:
                name = opened[split][position][naming] if naming else None
            except DatasetError as error:  # The figures are still true of what was built.
                name = None
                self.notes.append(f"the name of a duplicate cannot be read: {error}")
            return {"split": split, "position": position, "name": name}

        groups = [[member(*each) for each in group] for group in found["groups"]]
        # An older manifest has only the counts for each two splits.
        leaked = found.get("leaked", sum(each["examples"] for each in found["across"]))
        return {**found, "leaked": leaked, "groups": groups}


def is_label(field: Field) -> bool:
    """Plain files have no label feature, only a number that is named like one."""
    return field.kind == "label" or (field.kind == "int" and field.name.endswith("label"))


def naming_feature(fields: Sequence[Field]) -> str | None:
    """The feature that tells a person which example this is."""
    names = (field.name for field in fields if field.kind in ("text", "int"))
    return next((n for n in names if n in _NAMING_FEATURES or n.endswith("_path")), None)


def type_words(written: Any) -> str:
    """A feature's type on one short line."""
    if isinstance(written, dict) and (word := next(iter(written))).startswith("label"):
        return f"{word}, {len(written[word]):,} classes"
    text = written if isinstance(written, str) else json.dumps(written, ensure_ascii=False)
    return text if len(text) <= _LONGEST_TYPE else text[: _LONGEST_TYPE - 3] + "..."


def throughput_groups(report: Mapping[str, Any]) -> dict[str, list[Measured]]:
    """The rates that may be compared, under their titles: the stages, then any loaders."""
    rates = ("examples_per_second", "mb_per_second")
    stages = report["stages"].items()
    found = {
        "Read stages": [
            Measured(_STAGES.get(name, name), "ok", *(stage[rate] for rate in rates))
            for name, stage in stages
        ]
    }
    if "loaders" in report:
        from .comparison import reports  # Late: only a comparison needs psutil.

        for title, rows in reports.groups(report).items():
            found[title] = [
                Measured(
                    row["loader"], row["status"], *(row[r]["median"] for r in rates if r in row)
                )
                for row in rows
            ]
    return found


def _broken_headers(fields: Sequence[Field], spreads: Mapping[str, LogHistogram]) -> Iterator[str]:
    for field, name in named(fields):
        if measure := {"image": "width", "audio": "milliseconds"}.get(field.kind):
            seen, read = (
                spreads.get(f"{name}: {m}", LogHistogram()).count for m in ("bytes", measure)
            )
            if broken := seen - read:
                yield f"{name}: {broken:,} of {seen:,} have a broken header and count only in bytes"


def _split(shards: tuple[manifests.Shard, ...]) -> dict[str, Any]:
    return {
        "examples": sum(shard.examples for shard in shards),
        "shards": len(shards),
        "bytes": sum(shard.size for shard in shards),
        "shard_examples": [shard.examples for shard in shards],
        "shard_bytes": [shard.size for shard in shards],
    }


def _spread(spread: LogHistogram) -> dict[str, Any]:
    """The quantiles are within about 2%."""
    shares = {"p5": 0.05, "median": 0.5, "p95": 0.95}
    return {
        "count": spread.count,
        "total": spread.total,
        "min": spread.least,
        **{name: round(spread.quantile(share)) for name, share in shares.items()},
        "max": spread.most,
        "histogram": [[round(middle, 1), count] for middle, count in spread.histogram()],
    }
