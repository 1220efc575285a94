"""The options of `shardwright throughput`. Imports nothing heavy."""

import argparse
from typing import Any

from .comparison.catalog import IMAGE_WORKLOADS, NAMES

# Applied late, so that the command can tell which were given without --loaders.
COMPARISON_DEFAULTS: dict[str, Any] = {
    "transform": "both",
    "epochs": 3,
    "cache": "warm",
    "time_limit": 600,
    "peer_python": (),
    "output_dir": "throughput-results",
    "scratch_dir": None,
}


def add_to(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("dataset", metavar="DATASET", help="the version folder that a build printed")
    add("--split", help="a name or a TFDS slice (default: train; on Beam, all)")
    add(
        "--seconds",
        type=float,
        default=3,
        metavar="S",
        help="for each stage (default: 3)",
    )
    add("--batch-size", type=int, default=32, metavar="N", help="default: 32")
    add("--size", type=int, default=224, metavar="PIXELS", help="default: 224")
    add("--workers", type=int, metavar="N", help="default: every core")
    add("--min-rate", type=float, metavar="N", help="fail under this many examples a second")
    add("--beam", action="store_true", help="read every shard, as a Beam pipeline")

    add = command.add_argument_group("comparing loaders").add_argument
    add("--loaders", metavar="NAME,...", help=f"all, or any of: {', '.join(NAMES)}")
    add(
        "--transform",
        choices=(*IMAGE_WORKLOADS, "both"),
        help="random crop, resize and flip; resize alone; or both (the default)",
    )
    add("--epochs", type=int, metavar="N", help="timed, after one to warm up (default: 3)")
    add("--cache", choices=("warm", "cold", "both"), help="the page cache (default: warm)")
    add(
        "--time-limit",
        type=float,
        metavar="S",
        help="for a loader to start, and for each epoch (default: 600)",
    )
    add(
        "--peer-python",
        action="append",
        metavar="[NAME=]PATH",
        help="the interpreter that has the peers, or the one named; may be repeated",
    )
    add("--output-dir", metavar="DIR", help="for the reports (default: throughput-results)")
    add("--scratch-dir", metavar="DIR", help="keep the loaders' inputs here, for later runs")
