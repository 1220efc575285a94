"""Times the image build and ImageLoader in this checkout and in the released commit, in turns.

Both are installed under the work folder in the same way, with their C extensions, and both run on
this interpreter and its dependencies. It needs git, a C compiler and `make install-dev`.
"""

import argparse
import json
import pathlib
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence

from benchmarks import measure, workloads

RELEASE, CHECKOUT = "c384840", "this checkout"
ROOT = pathlib.Path(__file__).resolve().parents[1]
LOADER_SCRIPT = ROOT / "benchmarks/peers/image_loader.py"
EXTENSIONS = {"_jpeg_blocks", "_flac_frames"}
LOADER_DATASETS = {"originals": [], "restart markers": ["--restart-markers"]}

# For each version, the folder in which it is installed.
Sites = dict[str, pathlib.Path]
# For each version, one measurement from each round.
Samples = dict[str, list[float]]


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} ended with {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout


def export_release(folder: pathlib.Path) -> None:
    archive = folder.with_suffix(".zip")
    output_of("git", "-C", ROOT, "archive", "--output", archive, RELEASE)
    shutil.unpack_archive(archive, folder)


def export_checkout(folder: pathlib.Path) -> None:
    """Copies the working tree with its uncommitted changes, and without earlier build output."""
    names = output_of("git", "-C", ROOT, "ls-files", "-z", "-co", "--exclude-standard")
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, folder / name)


def python_in(site: pathlib.Path) -> list[object]:
    """With -P, neither the working folder nor a script's folder can hide the installed version."""
    return ["env", f"PYTHONPATH={site}", sys.executable, "-P"]


def install(source: pathlib.Path) -> pathlib.Path:
    site = source.with_name(f"{source.name}-site")
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    output_of(sys.executable, "-m", "pip", "install", *flags, source)
    # A failed compile does not fail the installation, but would make the comparison unfair.
    if missing := EXTENSIONS - {path.name.partition(".")[0] for path in site.rglob("*.so")}:
        raise SystemExit(f"{source} was installed without {', '.join(sorted(missing))}")
    imported = output_of(*python_in(site), "-c", "import shardwright; print(shardwright.__file__)")
    if not pathlib.Path(imported.strip()).is_relative_to(site):
        raise SystemExit(f"Python imports {imported.strip()}, and not the version in {site}")
    return site


def build_command(
    site: pathlib.Path, source: pathlib.Path, out: pathlib.Path, flags: Sequence[str]
) -> list[object]:
    arguments = ["build", "image_folder", source, "--data-dir", out, "--no-throughput", *flags]
    return [*python_in(site), site / "bin/shardwright", *arguments]


def dataset_in(out: pathlib.Path) -> pathlib.Path:
    return out / "image_folder/tfrecord/1.0.0"


def turns(sites: Sites, rounds: int) -> Iterator[tuple[str, pathlib.Path]]:
    """The order alternates, so that a drift in the machine's speed favours neither version."""
    for number in range(rounds):
        yield from reversed(sites.items()) if number % 2 else sites.items()


def time_builds(
    sites: Sites, source: pathlib.Path, out: pathlib.Path, check: str, rounds: int
) -> Samples:
    """Returns the seconds of whole processes, and checks that all of them store the same shards."""
    seconds: Samples = {name: [] for name in sites}
    stored = set()
    for name, site in turns(sites, rounds):
        workloads.warm(source)
        measure.wait_until_idle()
        seconds[name].append(
            measure.run(build_command(site, source, out, ["--check", check])).seconds
        )
        print(f"{name}, {check} check: {seconds[name][-1]:.2f} s", file=sys.stderr)
        manifest = json.loads((dataset_in(out) / "manifest.json").read_bytes())
        stored.add(json.dumps(manifest["splits"]))  # This has the checksum of each shard.
        shutil.rmtree(out)
    if len(stored) > 1:
        raise SystemExit(f"The builds with the {check} check stored different shards")
    return seconds


def time_loaders(sites: Sites, dataset: pathlib.Path, epochs: int, rounds: int) -> Samples:
    """Returns images per second. Each measurement comes from a new process."""
    rates: Samples = {name: [] for name in sites}
    for name, site in turns(sites, rounds):
        rates[name].append(float(output_of(*python_in(site), LOADER_SCRIPT, dataset, epochs)))
        print(f"{name}, ImageLoader: {rates[name][-1]:,.0f} images/s", file=sys.stderr)
    return rates


def table_row(title: str, samples: Samples, is_rate: bool) -> str:
    ours, released = samples[CHECKOUT], samples[RELEASE]
    numerators, denominators = (ours, released) if is_rate else (released, ours)
    speed = statistics.median(numerators) / statistics.median(denominators)
    by_round = [a / b for a, b in zip(numerators, denominators, strict=True)]
    digits = 0 if is_rate else 2
    cells = (
        title,
        measure.median_and_range(released, digits),
        measure.median_and_range(ours, digits),
    )
    return f"| {' | '.join(cells)} | {speed:.3f} ({min(by_round):.3f} to {max(by_round):.3f}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=6)
    parser.add_argument("--build-count", type=int, default=20_000, help="images to build")
    parser.add_argument("--read-count", type=int, default=3000, help="images to load")
    parser.add_argument("--epochs", type=int, default=3, help="timed in each round")
    options = parser.parse_args()
    work = options.work.resolve() / "release"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    export_release(work / "released")
    export_checkout(work / "checkout")
    sites = {RELEASE: install(work / "released"), CHECKOUT: install(work / "checkout")}
    out, rows = work / "out", []

    source = workloads.image_folder(options.photos, options.work, options.build_count)
    for check in ("header", "full"):
        seconds = time_builds(sites, source, out, check, options.rounds)
        title = f"Build {options.build_count:,} images, {check} check, seconds"
        rows.append(table_row(title, seconds, is_rate=False))

    source = workloads.image_folder(options.photos, options.work, options.read_count)
    for name, flags in LOADER_DATASETS.items():
        output_of(*build_command(sites[RELEASE], source, out, ["--num-shards=8", *flags]))
        measure.wait_until_idle()
        rates = time_loaders(sites, dataset_in(out), options.epochs, options.rounds)
        rows.append(table_row(f"ImageLoader, {name}, images/s", rates, is_rate=True))
        shutil.rmtree(out)

    print(f"| | {RELEASE} | This checkout | Relative speed |\n|---|---|---|---|", *rows, sep="\n")
    print(
        "\nA cell gives the median, and the range over the rounds. The relative speed is the ratio "
        "of the medians, and is above 1 if this checkout is faster."
    )


if __name__ == "__main__":
    main()
