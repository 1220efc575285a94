"""What one loader did on one workload, and its summary."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardwright.readers.rates import significant

from .catalog import OTHER_WORKLOADS, Loader
from .inputs import Inputs
from .process import LoaderError


class Epoch(NamedTuple):
    seconds: float
    first_batch_seconds: float
    cpu_seconds: float
    peak_bytes: int
    cached_share: float | None  # Of its files, as it began; None if they are remote.


@dataclasses.dataclass
class Entry:
    """One row of the report. The contest fills in the fields after `variant`."""

    loader: Loader
    inputs: Inputs
    workload: str
    cache: str = "warm"
    wanted_epochs: int = 3
    variant: str = ""  # Tells datasets apart, where a contest has several.

    version: str | None = None
    output: dict[str, Any] | None = None
    stored_bytes: float = 0
    startup_seconds: float = 0
    warm_up: Epoch | None = None
    epochs: list[Epoch] = dataclasses.field(default_factory=list)
    error: LoaderError | None = None

    @property
    def label(self) -> str:
        workload = "" if self.workload in OTHER_WORKLOADS else self.workload
        cache = "cold" if self.cache == "cold" else ""
        return "+".join(filter(None, (self.loader.name, workload, self.variant, cache)))

    @property
    def rates(self) -> list[float]:
        return [len(self.inputs.dataset) / epoch.seconds for epoch in self.epochs]

    def to_dict(self) -> dict[str, Any]:
        """A loader that failed has a cause, and no figure."""
        about = {
            "label": self.label,
            "loader": self.loader.name,
            "title": self.loader.title,
            "ours": self.loader.is_ours,
            "version": self.version,
            "workload": self.workload,
            "cache": self.cache,
            **({"variant": self.variant} if self.variant else {}),
        }
        if self.error:
            return {**about, "status": self.error.status, "cause": str(self.error)}
        epochs, count = self.epochs, len(self.inputs.dataset)
        shares = [each.cached_share for each in epochs if each.cached_share is not None]
        resizes = self.workload not in ("audio", "table")
        return {
            **about,
            "status": "ok",
            "examples": count,
            "epochs": len(epochs),
            "examples_per_second": _spread(self.rates),
            "mb_per_second": _spread([self.stored_bytes / 1e6 / each.seconds for each in epochs]),
            "first_batch_ms": _spread([1e3 * each.first_batch_seconds for each in epochs]),
            "cpu_ms_per_example": _spread([1e3 * each.cpu_seconds / count for each in epochs]),
            "peak_memory_mb": _spread([each.peak_bytes / 1e6 for each in epochs]),
            "cached_share": _spread(shares) if shares else None,
            "startup_seconds": round(self.startup_seconds, 3),
            "warm_up_seconds": self.warm_up and round(self.warm_up.seconds, 3),
            "output": self.output,
            "antialias": self.loader.antialias if resizes else None,
        }


def _spread(values: Sequence[float]) -> dict[str, float]:
    figures = {"median": statistics.median(values), "least": min(values), "most": max(values)}
    return {name: significant(value) for name, value in figures.items()}
