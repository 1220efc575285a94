"""Times every command and reader beside a peer or a limit, and prints the worst ratios first."""

import argparse
import collections
import compileall
import os
import pathlib
import re
import shutil
import statistics
import sys
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks import measure, workloads

from . import builders, media, tables
from .model import BENCHMARKS, OUT, Case, Input, Program, Setting

Runs = dict[Program, list[measure.Run]]


class Bench:
    """Runs programs, after writing the inputs that they need."""

    def __init__(self, work: pathlib.Path, idle_seconds: float) -> None:
        self._inputs, self._scratch = work / "inputs", work / "scratch"
        self._idle_seconds = idle_seconds
        self.clear()

    def clear(self) -> None:
        _remove(self._scratch)

    def time(self, program: Program) -> measure.Run:
        out = self._scratch / "out"
        command = self._filled(program.command, out)
        for part in program.command:
            if isinstance(part, Input):
                workloads.warm(self._made(part))
        os.sync()
        time.sleep(self._idle_seconds)
        run = measure.run(command)
        _remove(out)
        if program.times_itself:
            return run._replace(seconds=float(run.output.split()[-1]))
        return run

    def _filled(self, command: Iterable[object], out: pathlib.Path) -> list[object]:
        out.parent.mkdir(parents=True, exist_ok=True)
        paths = [self._made(part) if isinstance(part, Input) else part for part in command]
        return [out if part == OUT else part for part in paths]

    def _made(self, wanted: Input) -> pathlib.Path:
        path = (self._scratch if wanted.is_dataset else self._inputs) / wanted.name
        if not path.exists():
            unfinished = path.with_name(f"unfinished-{path.name}")
            _remove(unfinished)
            measure.run(self._filled(wanted.command, unfinished))
            unfinished.rename(path)
        return path / wanted.inside


def _remove(path: pathlib.Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Result(NamedTuple):
    case: Case
    seconds: float
    peak_mb: float
    peer: Program
    peer_seconds: float

    @property
    def ratio(self) -> float:
        return self.seconds / self.peer_seconds


def result_of(case: Case, runs: Runs) -> Result:
    def median(program: Program) -> float:
        return statistics.median(run.seconds for run in runs[program])

    peer = min(case.peers, key=median)
    peak_mb = max(run.peak_mb for run in runs[case.ours])
    return Result(case, median(case.ours), peak_mb, peer, median(peer))


def print_map(results: Sequence[Result], with_targets: bool) -> None:
    print("\n| Case | Seconds | Peak MB | Peer or limit | Its seconds | Ratio | Target |")
    print("|---|---|---|---|---|---|---|")
    for result in sorted(results, key=lambda each: each.ratio, reverse=True):
        cells = [
            result.case.title,
            f"{result.seconds:.2f}",
            f"{result.peak_mb:,.0f}",
            result.peer.name,
            f"{result.peer_seconds:.2f}",
            f"{result.ratio:.2f}",
            _verdict(result) if with_targets else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def _verdict(result: Result) -> str:
    case, verdicts = result.case, []
    if case.most_times:
        verdict = "met" if result.ratio <= case.most_times else "MISSED"
        verdicts.append(f"{case.most_times:.2g}, {verdict}")
    if case.most_mb and result.peak_mb > case.most_mb:
        verdicts.append(f"{case.most_mb:,} MB, MISSED")
    return "; ".join(verdicts)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.map", description=__doc__)
    workloads.add_arguments(parser, rounds=3)
    add = parser.add_argument
    add("--speech", type=pathlib.Path, required=True, help="a folder of FLAC files")
    add("--builders", type=pathlib.Path, required=True, help="the folder of the stock builders")
    add("--peer-python", type=pathlib.Path, required=True, help="one from `make peers`")
    add("--sizes", nargs="+", choices=("small", "large"), default=["small", "large"])
    add("--only", default="", metavar="REGEX", help="the cases whose title matches")
    add("--targets", action="store_true", help="only the cases that have a target")
    add("--idle", type=float, default=1, help="the seconds to wait before each run")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    # pip has compiled the peers. A checkout has no bytecode if PYTHONDONTWRITEBYTECODE is set.
    for package in ("src/shardwright", "builders", "pipelines"):
        compileall.compile_dir(BENCHMARKS.parent / package, quiet=1)
    bench = Bench(options.work.resolve() / "map", options.idle)
    for size in options.sizes:
        setting = Setting(
            size == "large",
            options.photos.resolve(),
            options.speech.resolve(),
            options.builders.resolve(),
            options.peer_python.absolute(),
        )
        cases = [
            case
            for module in (tables, media, builders)
            for case in module.cases(setting)
            if re.search(options.only, case.title) and (case.most_times or not options.targets)
        ]
        # Cases share programs, such as the plain build, and each runs once in a round.
        programs = {each: case for case in cases for each in (case.ours, *case.peers)}
        runs: Runs = collections.defaultdict(list)
        for _ in range(options.rounds):
            for program, case in programs.items():
                run = bench.time(program)
                runs[program].append(run)
                figures = f"{run.seconds:.2f} s, {run.cpu_seconds:.2f} CPU s"
                print(f"{case.input_name}: {program.name}: {figures}", file=sys.stderr)
        print_map([result_of(case, runs) for case in cases], setting.is_large)
        bench.clear()


if __name__ == "__main__":
    main()
