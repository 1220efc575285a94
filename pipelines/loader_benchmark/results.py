"""The conditions of a benchmark, and the measurements of one loader on one workload."""

import dataclasses
import os
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..formatting import round_significant
from .catalog import OTHER_WORKLOADS, Loader
from .inputs import Inputs
from .process import LoaderError


@dataclasses.dataclass(frozen=True)
class BenchmarkConfig:
    """The conditions that are the same for every loader."""

    batch_size: int
    size: int
    workers: int
    time_limit: float  # The seconds that a loader may take to start, and for each epoch.

    @property
    def cores(self) -> list[int]:
        return sorted(os.sched_getaffinity(0))[: self.workers]


class Epoch(NamedTuple):
    seconds: float
    first_batch_seconds: float
    cpu_seconds: float
    peak_bytes: int
    cached_share: float | None  # The part of its input that was cached; None if it is remote.


@dataclasses.dataclass
class LoaderResult:
    """One row of the report. The benchmark fills in the fields after `variant`."""

    loader: Loader
    inputs: Inputs
    workload: str
    cache: str = "warm"
    epoch_count: int = 3
    variant: str = ""  # This tells datasets apart, if a benchmark has several.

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
        """A loader that failed has a cause, and no measurements."""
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
            "examples_per_second": _median_and_range(self.rates),
            "mb_per_second": _median_and_range(
                [self.stored_bytes / 1e6 / each.seconds for each in epochs]
            ),
            "first_batch_ms": _median_and_range(
                [1e3 * each.first_batch_seconds for each in epochs]
            ),
            "cpu_ms_per_example": _median_and_range(
                [1e3 * each.cpu_seconds / count for each in epochs]
            ),
            "peak_memory_mb": _median_and_range([each.peak_bytes / 1e6 for each in epochs]),
            "cached_share": _median_and_range(shares) if shares else None,
            "startup_seconds": round(self.startup_seconds, 3),
            "warm_up_seconds": self.warm_up and round(self.warm_up.seconds, 3),
            "output": self.output,
            "antialias": self.loader.antialias if resizes else None,
        }


def _median_and_range(values: Sequence[float]) -> dict[str, float]:
    summary = {"median": statistics.median(values), "least": min(values), "most": max(values)}
    return {name: round_significant(value) for name, value in summary.items()}
