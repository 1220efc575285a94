"""Reads 3,000 JPEGs with every loader of `shardwright throughput --loaders`, in turns.

The images are the originals, the same with restart markers, and the same at a short side of 256.
"""

import argparse
import importlib
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import measure, workloads
from shardwright.concurrency import core_count

# By name, since only an installed Shardwright has these packages under its own.
catalog, contest, inputs, reports, results = (
    importlib.import_module(f"shardwright.pipelines.comparison.{name}")
    for name in ("catalog", "contest", "inputs", "reports", "results")
)
ImageFolder = importlib.import_module("shardwright.builders.image_folder").ImageFolder

ORIGINALS, MARKERS, SMALL = "originals", "restart markers", "short side 256"
BUILD_OPTIONS: dict[str, dict[str, Any]] = {
    ORIGINALS: {},
    MARKERS: {"restart_markers": True},
    SMALL: {"short_side": 256, "quality": 90},
}
OURS, REFERENCE = "ours-tfrecord", "tf-reference"
# The verdicts turn on these, so they run in every round.
CLOSE = (OURS, "ours-avro", REFERENCE, "tf-tuned", "tf-folder", "dali")
ON_MARKERS = (OURS, "ours-avro", "tf-tuned")


def entries(options: argparse.Namespace) -> Iterator[Any]:
    source = workloads.image_folder(options.photos, options.work, options.count)
    folder = options.work / f"read-{options.count}"
    made = {}
    for number, (variant, settings) in enumerate(BUILD_OPTIONS.items()):
        builder = ImageFolder(data_dir=folder, name=f"images{number}", num_shards=8, **settings)
        path = builder.build(source, overwrite=True, progress=False).path
        made[variant] = inputs.Inputs(path, None, folder.resolve() / "inputs")
    pythons = [options.peer_python] if options.peer_python else []
    for loader in catalog.choose(options.loaders, "crop", pythons):
        few = min(options.rounds, 2 if loader.library == "ray" else 3)
        epochs = options.rounds if loader.name in CLOSE else few
        for variant in BUILD_OPTIONS:
            if variant != MARKERS or loader.name in ON_MARKERS:
                yield results.Entry(loader, made[variant], "crop", "warm", epochs, variant)
        yield results.Entry(loader, made[ORIGINALS], "resize", "warm", max(1, few - 1), ORIGINALS)


def print_table(entries: Sequence[Any]) -> None:
    columns = list(dict.fromkeys((entry.workload, entry.variant) for entry in entries))
    cells: dict[str, dict[tuple[str, str], str]] = {}
    for entry in entries:
        cell = entry.error.status if entry.error else measure.spread(entry.rates, digits=0)
        cells.setdefault(entry.loader.title, {})[entry.workload, entry.variant] = cell
    print(f"| Images/s | {' | '.join(f'{w.title()}, {variant}' for w, variant in columns)} |")
    print("|---" * (1 + len(columns)) + "|")
    for title, row in cells.items():
        print(f"| {title} | {' | '.join(row.get(column, '') for column in columns)} |")


def print_verdicts(entries: Sequence[Any]) -> None:
    def medians(workload: str, variant: str) -> dict[str, float]:
        return {
            entry.loader.name: statistics.median(entry.rates)
            for entry in entries
            if (entry.workload, entry.variant) == (workload, variant) and not entry.error
        }

    def against_the_best_peer(rates: dict[str, float]) -> tuple[str, float]:
        best = max((name for name in rates if not name.startswith("ours")), key=rates.__getitem__)
        return best, rates[OURS] / rates[best]

    originals, markers, small = (medians("crop", variant) for variant in BUILD_OPTIONS)
    for variant, rates, goal in (
        (ORIGINALS, originals, 2),
        (SMALL, small, 4),
        (MARKERS, markers, 3),
    ):
        ratio = rates[OURS] / originals[REFERENCE]
        measure.verdict(f"{variant}: {goal}x the reference on the originals", ratio, ratio >= goal)
    best, ratio = against_the_best_peer(originals)
    measure.verdict(f"{ORIGINALS}: 1.4x the fastest other loader, {best}", ratio, ratio >= 1.4)
    ratio = markers[OURS] / originals[OURS]
    measure.verdict(f"{MARKERS}: faster than without", ratio, ratio > 1)
    for title, rates in ((SMALL, small), ("resize alone", medians("resize", ORIGINALS))):
        best, ratio = against_the_best_peer(rates)
        measure.verdict(f"{title}: ahead of the fastest other loader, {best}", ratio, ratio > 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=5)
    parser.add_argument("--peer-python", help="the interpreter that `make peers` made")
    parser.add_argument("--loaders", default="all", help="they must include ours and tf-reference")
    parser.add_argument("--count", type=int, default=3000, help="of images")
    options = parser.parse_args()
    # By dataset, so that each group of the report and the chart is in one place.
    order = list(BUILD_OPTIONS).index
    compared = sorted(entries(options), key=lambda entry: (entry.workload, order(entry.variant)))
    rules = contest.Rules(batch_size=32, size=224, workers=core_count(), time_limit=300)
    output = options.work.resolve() / "read-results"
    contest.run(compared, rules, output / "logs")
    data = reports.describe(compared, rules)
    text = reports.text(data)
    print(f"{text}\n\nIn {output}: {', '.join(reports.write(output, text, data))}\n")
    print_table(compared)
    failed = {entry.loader.name for entry in compared if entry.error}
    if {OURS, REFERENCE} <= {entry.loader.name for entry in compared} - failed:
        print_verdicts(compared)
    if failed:
        raise SystemExit(f"The comparison lacks {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
