"""The figures of a shard or of a split."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from shardwright.statistics.spread import Spread


@dataclasses.dataclass
class Figures:
    """Each is by the name of a feature; that of a nested one has a `/` between its parts.

    Attributes:
      classes: how often each label occurs.
      nulls: how often a value is null.
      spreads: by "<name>: <measure>".
      sounds: how often each encoding of audio occurs.
    """

    classes: dict[str, collections.Counter[int]] = dataclasses.field(default_factory=dict)
    nulls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    spreads: dict[str, Spread] = dataclasses.field(default_factory=dict)
    sounds: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Iterable["Figures"]) -> "Figures":
        whole = cls()
        for part in parts:
            whole.nulls.update(part.nulls)
            for name, counts in part.classes.items():
                whole.classes.setdefault(name, collections.Counter()).update(counts)
            for name, encodings in part.sounds.items():
                whole.sounds.setdefault(name, collections.Counter()).update(encodings)
            for name, spread in part.spreads.items():
                whole.spreads[name] = Spread.joined([whole.spreads.get(name, Spread()), spread])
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
    def from_dict(cls, stored: Mapping[str, Any]) -> "Figures":
        return cls(
            {
                name: collections.Counter({int(label): int(n) for label, n in counts.items()})
                for name, counts in stored["classes"].items()
            },
            collections.Counter({name: int(count) for name, count in stored["nulls"].items()}),
            {name: Spread.from_dict(each) for name, each in stored["spreads"].items()},
            {
                name: collections.Counter({words: int(n) for words, n in counts.items()})
                for name, counts in stored.get("sounds", {}).items()  # Older manifests lack it.
            },
        )
