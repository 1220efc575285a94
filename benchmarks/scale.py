"""Builds a million tiny JPEGs, and 20 GB of photos, each beside a tenth as much."""

import argparse
import itertools
import os
import pathlib
import shutil
import statistics
from collections.abc import Sequence

from PIL import Image

from benchmarks import measure, workloads

PER_CLASS = 1000


def linked(folder: pathlib.Path, originals: Sequence[pathlib.Path], count: int) -> pathlib.Path:
    """Makes hard links to a few copies, since so many real files take minutes to make."""
    shutil.rmtree(folder, ignore_errors=True)
    copies = folder.with_name("copies")
    copies.mkdir(parents=True, exist_ok=True)
    cycle = itertools.cycle([shutil.copyfile(path, copies / path.name) for path in originals])
    for number in range(count):
        link = folder / f"class{number // PER_CLASS:04}" / f"{number % PER_CLASS:03}.jpg"
        if not number % PER_CLASS:
            link.parent.mkdir(parents=True)
        os.link(next(cycle), link)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=1)
    options = parser.parse_args()
    work = options.work / "scale"
    work.mkdir(parents=True, exist_ok=True)
    tiny = [work / f"tiny{number}.jpg" for number in range(256)]
    for number, path in enumerate(tiny):
        Image.new("RGB", (16, 16), (number, 0, 0)).save(path)
    photos = workloads.photos(options.photos)
    in_20_gb = round(20e9 / statistics.mean(path.stat().st_size for path in photos))
    for name, originals, count in (("tiny files", tiny, 1_000_000), ("photos", photos, in_20_gb)):
        print(f"\n| {name} | Seconds | Peak MB |\n|---|---|---|")
        runs = []
        for files in (count // 10, count):
            source = linked(work / "in", originals, files)
            measure.wait_until_idle()
            command = [*measure.BUILD, source, "--data-dir", work / "out", *measure.ONLY_WRITE]
            runs.append(measure.run(command))
            shutil.rmtree(work / "out")
            print(f"| {files:,} | {runs[-1].seconds:.1f} | {runs[-1].peak_mb:,.0f} |", flush=True)
        ratio, peak = runs[1].seconds / runs[0].seconds, runs[1].peak_mb
        measure.print_target("10x the input in at most 11x the time", ratio, ratio <= 11)
        measure.print_target("under 1,000 MB", peak, peak < 1000)
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
