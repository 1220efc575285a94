"""The figures of a shard or of a split."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

_BUCKETS_IN_A_DOUBLING = 16  # So a quantile is within about 2%.
_OF_ZERO = -(10**6)


@dataclasses.dataclass
class LogHistogram:
    count: int = 0
    total: int = 0
    least: float = math.inf
    most: float = 0
    buckets: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    @classmethod
    def of(cls, counts: Mapping[int, int]) -> "LogHistogram":
        """From how often each value occurs. Whole numbers add up the same in any order."""
        spread = cls(
            sum(counts.values()), sum(v * n for v, n in counts.items()), min(counts), max(counts)
        )
        for value, count in counts.items():
            bucket = round(math.log2(value) * _BUCKETS_IN_A_DOUBLING) if value else _OF_ZERO
            spread.buckets[bucket] += count
        return spread

    @classmethod
    def joined(cls, spreads: Iterable["LogHistogram"]) -> "LogHistogram":
        whole = cls()
        for each in spreads:
            whole.count += each.count
            whole.total += each.total
            whole.least, whole.most = min(whole.least, each.least), max(whole.most, each.most)
            whole.buckets.update(each.buckets)
        return whole

    def histogram(self) -> list[tuple[float, int]]:
        """The middle of each bucket, with its count."""
        middles = ((2 ** (b / _BUCKETS_IN_A_DOUBLING), n) for b, n in sorted(self.buckets.items()))
        return [(min(max(middle, self.least), self.most), count) for middle, count in middles]

    def quantile(self, share: float) -> float:
        passed = 0
        for middle, count in self.histogram():
            if (passed := passed + count) >= share * self.count:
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
    """Each is by the name of a feature; that of a nested one has a `/` between its parts.

    Attributes:
      classes: how often each label occurs.
      nulls: how often a value is null.
      spreads: by "<name>: <measure>".
      sounds: how often each encoding of audio occurs.
    """

    classes: dict[str, collections.Counter[int]] = dataclasses.field(default_factory=dict)
    nulls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    spreads: dict[str, LogHistogram] = dataclasses.field(default_factory=dict)
    sounds: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Iterable["FeatureStatistics"]) -> "FeatureStatistics":
        whole = cls()
        for part in parts:
            whole.nulls.update(part.nulls)
            for name, counts in part.classes.items():
                whole.classes.setdefault(name, collections.Counter()).update(counts)
            for name, encodings in part.sounds.items():
                whole.sounds.setdefault(name, collections.Counter()).update(encodings)
            for name, spread in part.spreads.items():
                whole.spreads[name] = LogHistogram.joined(
                    [whole.spreads.get(name, LogHistogram()), spread]
                )
        return whole

    def to_dict(self) -> dict[str, Any]:
        return {
            "classes": {
                name: {str(label): count for label, count in sorted(counts.items())}
                for name, counts in sorted(self.classes.items())
            },
            "nulls": dict(sorted(self.nulls.items())),
            "spreads": {name: spread.to_dict() for name, spread in sorted(self.spreads.items())},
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
                name: collections.Counter({words: int(n) for words, n in counts.items()})
                for name, counts in stored.get("sounds", {}).items()  # Older manifests lack it.
            },
        )
