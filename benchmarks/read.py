"""Reads 3,000 JPEGs with every loader of `shardwright throughput --loaders`, in turns.

The images are the originals, the same with restart markers, and the same at a short side of 256.
"""

import argparse
import importlib
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import measure, workloads
from shardwright.util.concurrency import core_count

# These are imported by name, since only an installed Shardwright has these packages under its own.
benchmark, catalog, inputs, reports, results = (
    importlib.import_module(f"shardwright.pipelines.loader_benchmark.{name}")
    for name in ("benchmark", "catalog", "inputs", "reports", "results")
)
ImageFolder = importlib.import_module("shardwright.builders.image_folder").ImageFolder

ORIGINALS, MARKERS, SMALL = "originals", "restart markers", "short side 256"
BUILD_OPTIONS: dict[str, dict[str, Any]] = {
    ORIGINALS: {},
    MARKERS: {"restart_markers": True},
    SMALL: {"short_side": 256, "quality": 90},
}
OURS, REFERENCE = "ours-tfrecord", "tf-reference"
# The targets depend on these loaders, so they run in every round.
MAIN_LOADERS = (OURS, "ours-avro", REFERENCE, "tf-tuned", "tf-folder", "dali")
ON_MARKERS = (OURS, "ours-avro", "tf-tuned")


def empty_results(options: argparse.Namespace) -> Iterator[Any]:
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
        epochs = options.rounds if loader.name in MAIN_LOADERS else few
        for variant in BUILD_OPTIONS:
            if variant != MARKERS or loader.name in ON_MARKERS:
                yield results.LoaderResult(loader, made[variant], "crop", "warm", epochs, variant)
        yield results.LoaderResult(
            loader, made[ORIGINALS], "resize", "warm", max(1, few - 1), ORIGINALS
        )


def print_table(compared: Sequence[Any]) -> None:
    columns = list(dict.fromkeys((result.workload, result.variant) for result in compared))
    cells: dict[str, dict[tuple[str, str], str]] = {}
    for result in compared:
        cell = (
            result.error.status
            if result.error
            else measure.median_and_range(result.rates, digits=0)
        )
        cells.setdefault(result.loader.title, {})[result.workload, result.variant] = cell
    print(f"| Images/s | {' | '.join(f'{w.title()}, {variant}' for w, variant in columns)} |")
    print("|---" * (1 + len(columns)) + "|")
    for title, row in cells.items():
        print(f"| {title} | {' | '.join(row.get(column, '') for column in columns)} |")


def print_targets(compared: Sequence[Any]) -> None:
    def medians(workload: str, variant: str) -> dict[str, float]:
        return {
            result.loader.name: statistics.median(result.rates)
            for result in compared
            if (result.workload, result.variant) == (workload, variant) and not result.error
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
        measure.print_target(
            f"{variant}: {goal}x the reference on the originals", ratio, ratio >= goal
        )
    best, ratio = against_the_best_peer(originals)
    measure.print_target(f"{ORIGINALS}: 1.4x the fastest other loader, {best}", ratio, ratio >= 1.4)
    ratio = markers[OURS] / originals[OURS]
    measure.print_target(f"{MARKERS}: faster than without", ratio, ratio > 1)
    for title, rates in ((SMALL, small), ("resize alone", medians("resize", ORIGINALS))):
        best, ratio = against_the_best_peer(rates)
        measure.print_target(
            f"{title}: ahead of the fastest other loader, {best}", ratio, ratio > 1
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=5)
    parser.add_argument("--peer-python", help="the interpreter that `make peers` made")
    parser.add_argument("--loaders", default="all", help="they must include ours and tf-reference")
    parser.add_argument("--count", type=int, default=3000, help="of images")
    options = parser.parse_args()
    # The order is by dataset, so that each group of the report and the chart is in one place.
    order = list(BUILD_OPTIONS).index
    compared = sorted(
        empty_results(options), key=lambda result: (result.workload, order(result.variant))
    )
    config = results.BenchmarkConfig(batch_size=32, size=224, workers=core_count(), time_limit=300)
    output = options.work.resolve() / "read-results"
    benchmark.run(compared, config, output / "logs")
    data = reports.to_dict(compared, config)
    text = reports.to_text(data)
    print(f"{text}\n\nIn {output}: {', '.join(reports.write(output, text, data))}\n")
    print_table(compared)
    failed = {result.loader.name for result in compared if result.error}
    if {OURS, REFERENCE} <= {result.loader.name for result in compared} - failed:
        print_targets(compared)
    if failed:
        raise SystemExit(f"The comparison lacks {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
