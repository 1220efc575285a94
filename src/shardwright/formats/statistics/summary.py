"""The statistics of a shard or a split, in a form that can be merged and stored."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

_BUCKETS_PER_DOUBLING = 16  # This makes a quantile accurate to about 2%.
_ZERO_BUCKET = -(10**6)


@dataclasses.dataclass
class LogHistogram:
    """A histogram whose buckets grow by a constant factor."""

    count: int = 0
    total: int = 0
    least: float = math.inf
    most: float = 0
    buckets: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    @classmethod
    def of(cls, counts: Mapping[int, int]) -> "LogHistogram":
        """Takes the count of each value. Values are integers, so sums are exact in any order."""
        histogram = cls(
            sum(counts.values()), sum(v * n for v, n in counts.items()), min(counts), max(counts)
        )
        for value, count in counts.items():
            bucket = round(math.log2(value) * _BUCKETS_PER_DOUBLING) if value else _ZERO_BUCKET
            histogram.buckets[bucket] += count
        return histogram

    @classmethod
    def merge(cls, spreads: Iterable["LogHistogram"]) -> "LogHistogram":
        merged = cls()
        for each in spreads:
            merged.count += each.count
            merged.total += each.total
            merged.least, merged.most = min(merged.least, each.least), max(merged.most, each.most)
            merged.buckets.update(each.buckets)
        return merged

    def histogram(self) -> list[tuple[float, int]]:
        """Returns the middle of each bucket, with its count."""
        middles = ((2 ** (b / _BUCKETS_PER_DOUBLING), n) for b, n in sorted(self.buckets.items()))
        return [(min(max(middle, self.least), self.most), count) for middle, count in middles]

    def quantile(self, fraction: float) -> float:
        seen = 0
        for middle, count in self.histogram():
            if (seen := seen + count) >= fraction * self.count:
                return middle
        return self.most

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "buckets": {str(b): n for b, n in sorted(self.buckets.items())}}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "LogHistogram":
        buckets = collections.Counter({int(b): int(n) for b, n in stored["buckets"].items()})
        count, total, least, most = (int(stored[k]) for k in ("count", "total", "least", "most"))
        return cls(count, total, least, most, buckets)


@dataclasses.dataclass
class FeatureStatistics:
    """Statistics by feature name. A nested feature has a `/` between the parts of its name.

    Attributes:
      classes: how often each label occurs.
      nulls: how often a value is null.
      spreads: a histogram for each "<name>: <measure>".
      sounds: how often each encoding of audio occurs.
    """

    classes: dict[str, collections.Counter[int]] = dataclasses.field(default_factory=dict)
    nulls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    spreads: dict[str, LogHistogram] = dataclasses.field(default_factory=dict)
    sounds: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def merge(cls, parts: Iterable["FeatureStatistics"]) -> "FeatureStatistics":
        merged = cls()
        for part in parts:
            merged.nulls.update(part.nulls)
            for name, counts in part.classes.items():
                merged.classes.setdefault(name, collections.Counter()).update(counts)
            for name, encodings in part.sounds.items():
                merged.sounds.setdefault(name, collections.Counter()).update(encodings)
            for name, histogram in part.spreads.items():
                merged.spreads[name] = LogHistogram.merge(
                    [merged.spreads.get(name, LogHistogram()), histogram]
                )
        return merged

    def to_dict(self) -> dict[str, Any]:
        return {
            "classes": {
                name: {str(label): count for label, count in sorted(counts.items())}
                for name, counts in sorted(self.classes.items())
            },
            "nulls": dict(sorted(self.nulls.items())),
            "spreads": {
                name: histogram.to_dict() for name, histogram in sorted(self.spreads.items())
            },
            "sounds": {name: dict(sorted(c.items())) for name, c in sorted(self.sounds.items())},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "FeatureStatistics":
        return cls(
            {
                name: collections.Counter({int(label): int(n) for label, n in counts.items()})
                for name, counts in stored["classes"].items()
            },
            collections.Counter({name: int(count) for name, count in stored["nulls"].items()}),
            {name: LogHistogram.from_dict(each) for name, each in stored["spreads"].items()},
            {
                name: collections.Counter({encoding: int(n) for encoding, n in counts.items()})
                for name, counts in stored.get("sounds", {}).items()  # Older manifests lack it.
            },
        )
