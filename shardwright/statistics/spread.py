"""A histogram that can be added to another, with buckets that grow by a constant factor."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

_BUCKETS_IN_A_DOUBLING = 16  # So a quantile is within about 2%.
_OF_ZERO = -(10**6)


@dataclasses.dataclass
class Spread:
    count: int = 0
    total: int = 0
    least: float = math.inf
    most: float = 0
    buckets: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    @classmethod
    def of(cls, counts: Mapping[int, int]) -> "Spread":
        """From how often each value occurs. Whole numbers add up the same in any order."""
        spread = cls(
            sum(counts.values()), sum(v * n for v, n in counts.items()), min(counts), max(counts)
        )
        for value, count in counts.items():
            bucket = round(math.log2(value) * _BUCKETS_IN_A_DOUBLING) if value else _OF_ZERO
            spread.buckets[bucket] += count
        return spread

    @classmethod
    def joined(cls, spreads: Iterable["Spread"]) -> "Spread":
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
    def from_dict(cls, stored: Mapping[str, Any]) -> "Spread":
        buckets = collections.Counter({int(b): int(n) for b, n in stored["buckets"].items()})
        count, total, least, most = (int(stored[k]) for k in ("count", "total", "least", "most"))
        return cls(count, total, least, most, buckets)
