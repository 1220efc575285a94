"""Builds 20,000 JPEGs with Shardwright and with its peers, in turns, as whole processes."""

import argparse
import pathlib
import shutil
import statistics
import sys

from benchmarks import measure, workloads

PEERS = pathlib.Path(__file__).parent / "peers"
COUNT = 20_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=3)
    parser.add_argument("--peer-python", required=True, help="one that has peers/requirements.txt")
    parser.add_argument("--skip", nargs="*", default=[], metavar="WORD", help="leave these out")
    options = parser.parse_args()
    source = workloads.image_folder(options.photos, options.work, COUNT)
    tenth = workloads.image_folder(options.photos, options.work, COUNT // 10)
    out = options.work / "out"

    def ours(folder: pathlib.Path, *flags: str) -> list[object]:
        return [*measure.BUILD, folder, "--data-dir", out, *flags, *measure.ONLY_WRITE]

    def writer(name: str) -> list[object]:
        return [options.peer_python, PEERS / "shard_writers.py", name, source, out]

    variants = {
        "ours, header": ours(source, "--check", "header"),
        "ours, full": ours(source),
        "ours, header, Avro": ours(source, "--check", "header", "--format", "avro"),
        "ours, header, a tenth": ours(tenth, "--check", "header"),
        "ours, full, a tenth": ours(tenth),
        "WebDataset": writer("webdataset"),
        "WebDataset without PyTorch": writer("webdataset_without_torch"),
        "MosaicML": writer("mosaicml"),
        "stock TFDS on Beam": [sys.executable, PEERS / "stock_tfds.py", "images", source, out],
    }
    runs: dict[str, list[measure.Run]] = {
        name: [] for name in variants if not any(word in name for word in options.skip)
    }
    for _ in range(options.rounds):
        workloads.warm(source)
        workloads.warm(tenth)
        for name, results in runs.items():
            shutil.rmtree(out, ignore_errors=True)
            measure.wait_until_idle()
            results.append(measure.run(variants[name]))
            print(f"{name}: {results[-1].seconds:.1f} s", file=sys.stderr)
    shutil.rmtree(out)
    report(runs)


def report(runs: dict[str, list[measure.Run]]) -> None:
    print("| Variant | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|")
    for name, results in runs.items():
        seconds, cpu, memory = zip(*results, strict=True)
        cells = (
            measure.median_and_range(seconds),
            f"{statistics.median(cpu):.1f}",
            f"{max(memory):,.0f}",
        )
        print(f"| {name} | {' | '.join(cells)} |")
    median = {name: statistics.median(run.seconds for run in each) for name, each in runs.items()}
    for check, peer, target in [
        ("header", "stock TFDS on Beam", 10),
        ("full", "stock TFDS on Beam", 5),
        ("header", "WebDataset", 1),
        ("header", "WebDataset without PyTorch", 1),
        ("header", "MosaicML", 1),
    ]:
        if {peer, f"ours, {check}"} <= median.keys():
            ratio = median[peer] / median[f"ours, {check}"]
            measure.print_target(
                f"{check} check, at least {target}x {peer}", ratio, ratio >= target
            )
    for check in ("header", "full"):
        if {f"ours, {check}", f"ours, {check}, a tenth"} <= median.keys():
            ratio = median[f"ours, {check}"] / median[f"ours, {check}, a tenth"]
            measure.print_target(
                f"{check} check, 10x the files in at most 11x the time", ratio, ratio <= 11
            )
    peak = max(run.peak_mb for name, each in runs.items() if "ours" in name for run in each)
    measure.print_target("at most 600 MB over all processes", peak, peak <= 600)


if __name__ == "__main__":
    main()
