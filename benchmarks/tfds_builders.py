"""Builds unchanged TFDS builders with Shardwright and with stock `tfds build`, in turns."""

import argparse
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence

from benchmarks import measure, workloads

HERE = pathlib.Path(__file__).parent
# The DirectRunner would download Prism. This is the engine that it falls back on.
ON_BEAM = "--beam_pipeline_options=runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"
Commands = dict[str, Sequence[object]]


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._work = options, options.work.resolve()
        self._out = self._work / "out"
        self._sizes: dict[str, int] = {}

    def robot(self) -> None:
        count = self._scaled(100)
        source = self._made(
            f"episodes-{count}", "robot_episodes", self._options.photos, "OUT", count
        )
        runs = self._compare(
            f"{count} robot episodes", source, self._both("robot_episodes", source)
        )
        self._print_speedup(runs, 6)
        growth = self._sizes["Shardwright"] / self._sizes["stock TFDS"]
        measure.print_target("output at most 1.05 times stock's", growth, growth <= 1.05)

    def texts(self) -> None:
        count = self._scaled(100) * 10_000
        source = self._made(f"texts-{count}", "short_texts", "OUT", count)
        self._print_speedup(
            self._compare(f"{count:,} texts", source, self._both("short_texts", source)), 3
        )

    def photos(self) -> None:
        source = self._photos(count := self._scaled(20_000), shutil.copyfile)
        runs = self._compare(
            f"{count:,} JPEGs on Beam", source, self._both("photos_on_beam", source)
        )
        self._print_speedup(runs, 5)
        self._print_memory(runs)

    def large(self) -> None:
        """The inputs are hard links, so that the disk holds only the output."""
        source = self._photos(count := self._scaled(180_000), os.link)
        commands: Commands = {"Shardwright": self._ours(self._builder("photos_on_beam"), source)}
        self._print_memory(
            self._compare(f"{count:,} JPEGs on Beam", self._work / "originals", commands)
        )

    def tokenizer(self) -> None:
        count = self._scaled(30) * 10_000
        source = self._made(f"texts-{count}", "short_texts", "OUT", count)
        script = HERE / "tokenizer.py"
        commands: Commands = {
            "Shardwright": self._ours(script, source),
            "the bare tokenizer": [sys.executable, "-P", script, source],
        }
        size = sum(path.stat().st_size for path in source.iterdir())
        runs = self._compare(f"A tokenizer over {size / 1e6:.0f} MB", source, commands)
        ratio = _median(runs["Shardwright"]) / _median(runs["the bare tokenizer"])
        measure.print_target("at most twice the bare tokenizer's time", ratio, ratio <= 2)

    def _scaled(self, count: int) -> int:
        return max(1, round(count * self._options.scale))

    def _builder(self, name: str) -> pathlib.Path:
        return self._options.builders.resolve() / f"{name}.py"

    def _made(self, name: str, script: str, *arguments: object) -> pathlib.Path:
        folder = self._work / name
        if not folder.exists():
            shutil.rmtree(unfinished := folder.with_suffix(".unfinished"), ignore_errors=True)
            given = [unfinished if each == "OUT" else each for each in arguments]
            subprocess.run(
                list(map(str, [sys.executable, self._builder(script), *given])), check=True
            )
            unfinished.rename(folder)
        return folder

    def _photos(
        self, count: int, copy: Callable[[pathlib.Path, pathlib.Path], object]
    ) -> pathlib.Path:
        folder, originals = self._work / f"photos-{count}", self._work / "originals"
        if not originals.exists():
            shutil.copytree(self._options.photos, originals)
        photos = workloads.photos(originals)
        for number in range(count):
            path = folder / f"train/c{number % 50:02}/{number:07}.JPEG"
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                copy(photos[number % len(photos)], path)
        return folder

    def _ours(self, builder: pathlib.Path, source: pathlib.Path) -> list[object]:
        return [*measure.BUILD[:2], builder, source, "--data-dir", self._out, *measure.ONLY_WRITE]

    def _both(self, name: str, source: pathlib.Path) -> Commands:
        stock = [
            sys.executable,
            "-P",
            HERE / "peers/tfds_build.py",
            "build",
            self._builder(name),
            ON_BEAM,
        ]
        return {
            "Shardwright": self._ours(self._builder(name), source),
            "stock TFDS": [*stock, "--manual_dir", source, "--data_dir", self._out],
        }

    def _compare(
        self, title: str, source: pathlib.Path, commands: Commands
    ) -> dict[str, list[measure.Run]]:
        runs: dict[str, list[measure.Run]] = {name: [] for name in commands}
        for _ in range(self._options.rounds):
            for name, command in commands.items():
                shutil.rmtree(self._out, ignore_errors=True)
                workloads.warm(source)
                measure.wait_until_idle()
                runs[name].append(measure.run(command))
                shards = (path for path in self._out.rglob("*-of-*") if path.parent.name != "index")
                self._sizes[name] = sum(path.stat().st_size for path in shards)
        shutil.rmtree(self._out, ignore_errors=True)
        print(f"\n{title}\n| Program | Seconds | CPU seconds | Peak MB | Output MB |")
        print("|---|---|---|---|---|")
        for name, results in runs.items():
            seconds, cpu, memory = zip(*results, strict=True)
            cells = [measure.median_and_range(seconds), f"{statistics.median(cpu):.1f}"]
            cells += [f"{max(memory):,.0f}", f"{self._sizes[name] / 1e6:,.0f}"]
            print(f"| {name} | {' | '.join(cells)} |")
        return runs

    def _print_speedup(self, runs: dict[str, list[measure.Run]], target: int) -> None:
        ratio = _median(runs["stock TFDS"]) / _median(runs["Shardwright"])
        measure.print_target(f"at least {target}x stock TFDS", ratio, ratio >= target)

    def _print_memory(self, runs: dict[str, list[measure.Run]]) -> None:
        peak = max(run.peak_mb for run in runs["Shardwright"])
        measure.print_target("at most 1,200 MB", peak, peak <= 1200)


def _median(runs: Sequence[measure.Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def main() -> None:
    names = ["robot", "texts", "photos", "large", "tokenizer"]
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=3)
    add = parser.add_argument
    add("--builders", type=pathlib.Path, required=True, help="the folder of the stock builders")
    add("--only", nargs="+", choices=names, default=names)
    add("--scale", type=float, default=1, help="multiplies the size of each input")
    options = parser.parse_args()
    for name in options.only:
        getattr(Benchmark(options), name)()


if __name__ == "__main__":
    main()
