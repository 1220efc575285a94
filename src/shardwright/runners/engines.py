"""What Beam's runners are called, and how they differ. An *engine* is a word such as "flink"."""

from typing import Any

from shardwright.errors import UsageError

DEFAULT = "direct"
LOCAL = (DEFAULT, "switchingdirect", "fnapi")
DATAFLOW = ("dataflow", "testdataflow")


def engine_of(beam_runner: Any | str) -> str:
    """Returns the engine, given a runner or any name that Beam has for it."""
    name = beam_runner if isinstance(beam_runner, str) else type(beam_runner).__name__
    return name.rpartition(".")[2].lower().removesuffix("runner")


def refuse_unsupported(beam_runner: Any | str) -> None:
    if engine_of(beam_runner) == "dask":
        raise UsageError(
            "DaskRunner is not supported: it can silently give wrong results. Use the "
            "DirectRunner, DataflowRunner, FlinkRunner, SparkRunner or PrismRunner."
        )


def stays_on_this_machine(beam_runner: Any) -> bool:
    engines = (*LOCAL, "bundlebaseddirect", "prism", "interactive")
    return engine_of(beam_runner) in engines


def shuffles_in_memory(beam_runner: Any) -> bool:
    """Flink 2 runs a Python job as a stream, and keeps all that waits on the Java heap."""
    return stays_on_this_machine(beam_runner) or engine_of(beam_runner) == "flink"
