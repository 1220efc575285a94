"""The command line's grammar. Imports nothing heavy, so that `--help` answers at once."""

import argparse
from typing import Any

import shardwright
from shardwright import formats, settings

from . import throughput_arguments

_BEAM_EPILOG = "Any other option goes to Beam, such as --runner."
_DATASET_HELP = "the version folder that a build printed"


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

    _add_build_options(
        command(
            "build",
            "build a dataset, then measure briefly how fast it reads",
            _BEAM_EPILOG,
        )
    )
    _add_build_options(
        command("preflight", "check that a build would run on its workers", _BEAM_EPILOG),
        needs_data_dir=False,
    )

    throughput = command("throughput", "measure how fast a dataset reads", _BEAM_EPILOG)
    throughput_arguments.add_to(throughput)

    verify = command("verify", "check every shard and index against the manifest")
    verify.add_argument("dataset", metavar="DATASET", help=_DATASET_HELP)
    _add_workers(verify)
    return top


def builder_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were given and that the builder's constructor takes."""
    given = {name: getattr(arguments, name) for name in arguments.builder_option_names}
    return {name: value for name, value in given.items() if value is not None}


def _add_output_options(command: argparse.ArgumentParser, default: Any) -> None:
    add = command.add_argument
    add("--json", action="store_true", default=default, help="print one JSON object")
    add("--verbose", action="store_true", default=default, help="show logs and tracebacks")


def _add_workers(command: argparse.ArgumentParser) -> None:
    command.add_argument("--workers", type=int, metavar="N", help="default: every core")


def _add_build_options(build: argparse.ArgumentParser, needs_data_dir: bool = True) -> None:
    add = build.add_argument
    add(
        "builder",
        metavar="BUILDER",
        help="a built-in name, such as image_folder; a file; or a module",
    )
    add("source", metavar="SOURCE", help="the input, such as a folder of class folders")
    add(
        "--data-dir",
        required=needs_data_dir,
        metavar="DIR",
        help="the dataset goes in DIR/NAME/FORMAT",
    )
    add("--format", choices=formats.NAMES, default="tfrecord", help="default: tfrecord")
    add("--overwrite", action="store_true", help="replace a finished dataset that differs")
    add("--dry-run", action="store_true", help="check and plan, but submit and write nothing")
    add("--no-throughput", action="store_true", help="stop after the commit")
    _add_workers(build)

    shape = build.add_argument_group("the dataset")
    shards = shape.add_mutually_exclusive_group()
    images = build.add_argument_group("images")
    folders = build.add_argument_group("folders")
    codecs = "; ".join(f"{name}: {', '.join(formats.codecs(name))}" for name in formats.NAMES)
    actions = [
        shape.add_argument("--name", help="default: the builder's"),
        shape.add_argument("--compression", metavar="CODEC", help=codecs),
        shards.add_argument("--num-shards", type=int, metavar="N", help="in each split"),
        shards.add_argument("--shard-size", metavar="SIZE", help="at most (default: 128MB)"),
        shape.add_argument(
            "--max-examples-per-split", type=int, metavar="N", help="build a shuffled sample"
        ),
        shape.add_argument(
            "--check", choices=settings.CHECKS, help="default: full, where media must decode"
        ),
        shape.add_argument(
            "--on-error",
            choices=settings.ERROR_POLICIES,
            help="default: fail; skip leaves out and records each bad input",
        ),
        images.add_argument(
            "--short-side", type=int, metavar="PIXELS", help="shrink larger images to this"
        ),
        images.add_argument(
            "--quality", type=int, metavar="Q", help="re-encode every image as JPEG, 1 to 100"
        ),
        images.add_argument(
            "--keep-orientation",
            action="store_true",
            default=None,
            help="do not turn images upright by their EXIF tag",
        ),
        folders.add_argument(
            "--layout", metavar="classes|splits", help="what the top folders are (default: auto)"
        ),
        folders.add_argument(
            "--labels-file", metavar="FILE", help="the classes in order, one a line"
        ),
        folders.add_argument(
            "--label-pattern", metavar="REGEX", help="take the class from a (group) in file names"
        ),
    ]
    build.set_defaults(builder_option_names=[action.dest for action in actions])
