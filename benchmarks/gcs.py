"""Builds from an emulated GCS that adds 20 ms to each request: our prefetch against none."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys

from benchmarks import measure, workloads

COUNT = 5000
LATENCY = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=3)
    options = parser.parse_args()
    source = workloads.image_folder(options.photos, options.work, COUNT)
    out = options.work / "out"
    build = [*measure.BUILD, "gs://bucket/in", "--data-dir", out, *measure.ONLY_WRITE]
    variants = {
        "default": build,
        "one request at a time": ["env", "SHARDWRIGHT_GCS_REQUESTS=1", *build, "--workers=1"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    emulator = [sys.executable, "-m", "tests.support.cloud.gcs", str(source), str(LATENCY)]
    with subprocess.Popen(emulator, stdout=subprocess.PIPE, text=True) as server:
        try:
            os.environ["STORAGE_EMULATOR_HOST"] = next(iter(server.stdout or ())).strip()
            for _ in range(options.rounds):
                for name, command in variants.items():
                    seconds[name].append(measure.run(command).seconds)
                    shutil.rmtree(out)
        finally:
            server.kill()
    print("| Variant | Seconds |\n|---|---|")
    for name, each in seconds.items():
        print(f"| {name} | {measure.median_and_range(each)} |")
    ours, serial = map(statistics.median, seconds.values())
    measure.print_target("at least 8x one request at a time", serial / ours, serial / ours >= 8)


if __name__ == "__main__":
    main()
