"""The command line's grammar. Imports nothing heavy, so that `--help` answers at once."""

import argparse
from typing import Any

import shardwright
from shardwright import formats

from . import build_arguments, throughput_arguments

_BEAM_EPILOG = "Any other option goes to Beam, such as --runner."
_DATASET_HELP = "the version folder that a build printed"
_ANY_DATASET_HELP = "a version folder, ours or stock TFDS's; or TFRecord or Avro files"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="shardwright",
        description="Build sharded TFRecord and Avro datasets, and measure how fast they read.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=shardwright.__version__)
    _add_output_options(top, default=False)
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        # Suppressed, or the default would undo an option given before the command.
        _add_output_options(added, default=argparse.SUPPRESS)
        return added

    demo = command("demo", "make sample images, build both formats, verify and measure them")
    demo.add_argument("--data-dir", metavar="DIR", help="keep the results here")

    build_arguments.add_to(
        command(
            "build",
            "build a dataset, then measure briefly how fast it reads",
            _BEAM_EPILOG,
        )
    )
    build_arguments.add_to(
        command("preflight", "check that a build would run on its workers", _BEAM_EPILOG),
        needs_data_dir=False,
    )
    build_arguments.add_to(
        command("schema", "print the features that a build would store, for --schema"),
        needs_data_dir=False,
    )
    new = command("new", "write NAME.py, a working builder, and its test")
    new.add_argument("name", metavar="NAME", help="in a-z, 0-9 and _")

    throughput = command("throughput", "measure how fast a dataset reads", _BEAM_EPILOG)
    throughput_arguments.add_to(throughput)

    convert = command("convert", "store a dataset again in another format", _BEAM_EPILOG)
    convert.add_argument("dataset", metavar="DATASET", help=_ANY_DATASET_HELP)
    convert.add_argument("--format", required=True, choices=(*formats.NAMES, "parquet", "mds"))
    convert.add_argument("--data-dir", required=True, metavar="DIR", help="as for build")
    convert.add_argument("--decoded", action="store_true", help="parquet, mds: images as pixels")
    convert.add_argument("--overwrite", action="store_true", help="replace a result that differs")
    build_arguments.add_storage_options(convert)
    _add_workers(convert)

    index = command("index", "write indexes for TFRecord or Avro files that were made elsewhere")
    index.add_argument("files", nargs="+", metavar="FILE", help="a file, or a folder of them")
    index.add_argument("--out", required=True, metavar="DIR", help="gets <file name>.idx")

    inspect = command("inspect", "show what is in a dataset")
    inspect.add_argument("dataset", metavar="DATASET", help=_ANY_DATASET_HELP)
    inspect.add_argument("--html", metavar="FILE", help="also write it as one page, with samples")

    verify = command("verify", "check every shard and index against the manifest", _BEAM_EPILOG)
    verify.add_argument("dataset", metavar="DATASET", help=_DATASET_HELP)
    verify.add_argument("--beam", action="store_true", help="check as a Beam pipeline")
    _add_workers(verify)
    return top


def _add_output_options(command: argparse.ArgumentParser, default: Any) -> None:
    add = command.add_argument
    add("--json", action="store_true", default=default, help="print one JSON object")
    add("--verbose", action="store_true", default=default, help="show logs and tracebacks")


def _add_workers(command: argparse.ArgumentParser) -> None:
    command.add_argument("--workers", type=int, metavar="N", help="default: every core")
