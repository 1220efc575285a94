"""Times the same builds on the local engine, Prism, Flink and Spark, as whole processes.

Beam starts each runner on this machine. A job of Beam's alone, which shuffles two numbers, shows
what a runner costs before any work. Run this under `.ci/offline`, since the runners listen on every
interface.
"""

import argparse
import collections
import pathlib
import shutil
import statistics
import sys

from benchmarks import measure, workloads
from benchmarks.map import inputs
from tests.support.cloud import programs

PHOTOS = 20_000
EMPTY_JOB = """
import sys
import apache_beam as beam

with beam.Pipeline(argv=sys.argv[1:]) as root:
    root | beam.Impulse() | beam.FlatMap(lambda _: [(0, 0), (1, 1)]) | beam.GroupByKey()
"""


def runners() -> dict[str, list[str]]:
    flink, spark = programs.path("flink-job-server"), programs.path("spark-job-server")
    return {
        "Local": ["--runner=FnApiRunner"],
        "Prism": ["--runner=PrismRunner", f"--prism_location={programs.path('prism')}"],
        "Flink": ["--runner=FlinkRunner", f"--flink_job_server_jar={flink}"],
        "Spark": ["--runner=SparkRunner", f"--spark_job_server_jar={spark}"],
    }


def jobs(photos: pathlib.Path, work: pathlib.Path, out: pathlib.Path) -> dict[str, list[object]]:
    images, table = workloads.image_folder(photos, work, PHOTOS), work / "runners.csv"
    inputs.columns_csv(table, 1_000_000)
    workloads.warm(images)
    output = ["--data-dir", out, *measure.ONLY_WRITE]
    build_table = [*measure.BUILD[:2], "table", table, *output]
    return {
        "An empty job": [sys.executable, "-c", EMPTY_JOB],
        f"{PHOTOS:,} JPEGs": [*measure.BUILD, images, *output],
        "A CSV of 1,000,000 rows": build_table,
        "The same with `--shuffle`": [*build_table, "--shuffle"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=3)
    options = parser.parse_args()
    work, flags = options.work.resolve(), runners()
    out = work / "runners-out"
    print(f"| Seconds | {' | '.join(flags)} |\n|---|{'---|' * len(flags)}")
    for job, command in jobs(options.photos, work, out).items():
        seconds = collections.defaultdict(list)
        for _ in range(options.rounds):
            for runner, its_flags in flags.items():
                shutil.rmtree(out, ignore_errors=True)
                seconds[runner].append(measure.run([*command, *its_flags]).seconds)
        cells = [f"{statistics.median(times):.1f}" for times in seconds.values()]
        print(f"| {job} | {' | '.join(cells)} |", flush=True)
    shutil.rmtree(out)


if __name__ == "__main__":
    main()
