"""What the map is made of. A *case* compares one program of ours with the fastest of its peers."""

import dataclasses
import pathlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

BENCHMARKS = pathlib.Path(__file__).resolve().parents[1]
SHARDWRIGHT = pathlib.Path(sys.executable).with_name("shardwright")
# In a command, this stands for a path that does not exist yet, to which the command writes.
OUT = "<out>"
_SMALL_SHARE = 100


@dataclasses.dataclass(frozen=True)
class Input:
    """A file or folder, which `command` writes when a program first needs it."""

    name: str
    command: tuple[object, ...]
    # A dataset is built anew for each run of the map, since the code may have changed.
    is_dataset: bool = False
    inside: str = ""

    def __truediv__(self, path: str) -> "Input":
        return dataclasses.replace(self, inside=path)


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    command: tuple[object, ...]
    # A reader prints the seconds of one pass, which leaves out the import of its framework.
    times_itself: bool = False


class Case(NamedTuple):
    input_name: str
    ours: Program
    peers: Sequence[Program]
    # The targets: our time over that of the fastest peer, and our peak of memory.
    most_times: float | None = None
    most_mb: int | None = None

    @property
    def title(self) -> str:
        return f"{self.input_name}: {self.ours.name}"


class Setting(NamedTuple):
    """The size of the inputs, and where the things that the user provides are."""

    is_large: bool
    photos: pathlib.Path
    speech: pathlib.Path
    builders: pathlib.Path
    peer_python: pathlib.Path

    def count(self, large: int) -> int:
        return large if self.is_large else max(2, large // _SMALL_SHARE)


def generated(kind: str, count: int, *originals: pathlib.Path, suffix: str = "") -> Input:
    command = (sys.executable, "-m", "benchmarks.map.inputs", kind, OUT, count, *originals)
    return Input(f"{kind}-{count}{suffix}", command)


def shardwright(name: str, *arguments: object) -> Program:
    return Program(name, (SHARDWRIGHT, *arguments))


def build(builder: object, source: Input, *flags: str, name: str = "") -> Program:
    """The read-throughput stage is left out, and has cases of its own."""
    arguments = ("build", builder, source, "--data-dir", OUT, "--no-throughput", *flags)
    return shardwright(name or " ".join(["build", *flags]), *arguments)


def built(builder: str, source: Input, file_format: str = "tfrecord", *flags: str) -> Input:
    """Returns the version folder of the dataset. Its `/ ""` is the data folder."""
    command = build(builder, source, f"--format={file_format}", *flags).command
    dataset = Input("-".join([source.name, file_format, *flags]), command, is_dataset=True)
    return dataset / f"{builder}/{file_format}/1.0.0"


def script(
    name: str,
    module: str,
    *arguments: object,
    python: object = sys.executable,
    times_itself: bool = False,
) -> Program:
    """Returns the program that runs a module of benchmarks/peers."""
    return Program(name, (python, "-m", f"benchmarks.peers.{module}", *arguments), times_itself)


def jobs_on_a_dataset(
    input_name: str, builder: str, source: Input, *formats: str, most_times: dict[str, float]
) -> list[Case]:
    """Returns the commands that take a built dataset. Their limit is the build itself."""
    dataset = built(builder, source)
    again = ("build", builder, source, "--data-dir", dataset / "", "--no-throughput")
    programs = [
        shardwright("verify", "verify", dataset),
        shardwright("inspect", "inspect", dataset),
        shardwright("inspect --html", "inspect", dataset, "--html", OUT),
        shardwright("throughput", "throughput", dataset),
        shardwright("a rerun", *again),
        shardwright("an update with no change", *again, "--update"),
        shardwright("schema", "schema", builder, source),
        *(
            shardwright(
                f"convert to {name}", "convert", dataset, f"--format={name}", "--data-dir", OUT
            )
            for name in formats
        ),
    ]
    plain = [build(builder, source)]
    return [Case(input_name, each, plain, most_times.get(each.name)) for each in programs]
