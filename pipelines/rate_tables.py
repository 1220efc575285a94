"""Read rates as tables, and as data for `--json`."""

import math
from collections.abc import Mapping

from shardwright.errors import UsageError
from shardwright.readers.dataset import Dataset
from shardwright.readers.rates import Rate, media_of

from .diagnosis import diagnose_dataset
from .report import Report, table


def stage_rows(stages: Mapping[str, Rate], dataset: Dataset) -> dict[str, Rate]:
    decode = "decode + augment" if media_of(dataset).kind == "image" else "decode"
    titles = {"raw": "raw read", "parse": "parse", "decode": decode}
    return {titles[name]: rate for name, rate in stages.items()}


def stage_data(stages: Mapping[str, Rate]) -> dict[str, dict[str, float]]:
    return {name: rate.to_dict() for name, rate in stages.items()}


def figure(rate: float, decimals: int = 0) -> str:
    """With more decimals where it would have under two digits, so that a slow rate is not 0."""
    if rate > 0:
        decimals = max(decimals, 1 - math.floor(math.log10(rate)))
    return f"{rate:,.{decimals}f}"


def rate_table(heading: str, rates: Mapping[str, Rate]) -> str:
    rows = [
        (name, figure(rate.examples_per_second), figure(rate.mb_per_second, 1))
        for name, rate in rates.items()
    ]
    return table([(heading, "examples/s", "MB/s"), *rows])


def with_diagnosis(report: Report, stages: Mapping[str, Rate], dataset: Dataset) -> Report:
    found = diagnose_dataset(stages, dataset)
    return Report(f"{report.text}\n{found}", {**report.data, "diagnosis": found._asdict()})


def require_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise UsageError(f"{name} must be more than 0; got {value}")


def too_slow(what: str, rate: float, min_rate: float) -> str:
    return f"{what} gave {figure(rate, 1)} examples/s, under --min-rate {min_rate:,.10g}"
