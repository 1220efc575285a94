"""The grammar of the command line.

This module imports nothing slow, so that `shardwright --help` answers at once. Only a command that
takes a builder imports one, to generate its flags.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import shardwright
from shardwright import formats
from shardwright.formats import settings

from ..loader_benchmark import catalog
from . import flags
from .flags import FieldFlag

if TYPE_CHECKING:
    from shardwright.runners.runner import Runner

# These are applied after parsing, so that `throughput` can tell which were given without --loaders.
LOADER_DEFAULTS: dict[str, Any] = {
    "transform": "both",
    "epochs": 3,
    "cache": "warm",
    "time_limit": 600,
    "peer_python": (),
    "output_dir": "throughput-results",
    "scratch_dir": None,
    "stream_from": None,
}

_TAKE_A_BUILDER = ("build", "preflight", "schema")
_TAKE_BEAM_OPTIONS = ("adopt", "build", "convert", "preflight", "throughput", "verify")
_CONVERT_SETTINGS = ("compression", "num_shards", "shard_size", "on_error")
_DATASET_HELP = "a version folder of Shardwright or TFDS"
_ANY_DATASET_HELP = "a version folder of Shardwright or TFDS, or TFRecord or Avro files"
_NAME_FLAG = FieldFlag(
    "name", "--name", settings.OUTPUT, None, {"metavar": "NAME", "help": "the dataset's name"}
)


def parse_common(argv: Sequence[str]) -> argparse.Namespace:
    """Parses only the command's name, `--json` and `--verbose`, without importing a builder."""
    return _parse_common(argv)[0]


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parses a command line, and exits after `--help` or a mistake in its syntax.

    The result's `beam_flags` are the arguments that the command does not know. If the command
    names a builder, `builder_class` is its class.
    """
    common, rest = _parse_common(argv)
    if common.command in _TAKE_A_BUILDER:
        options, unknown = _parse_with_builder(argv, rest)
    else:
        options, unknown = parser(builder_flags=()).parse_known_args(argv)
    if unknown and options.command not in _TAKE_BEAM_OPTIONS:
        parser(builder_flags=()).error(f"unrecognized arguments: {' '.join(unknown)}")
    options.beam_flags = unknown
    return options


def requested_runner(options: argparse.Namespace) -> Runner | None:
    """Returns a runner if `--beam` or any option of Beam's was given."""
    if not (options.beam or options.beam_flags):
        return None
    from shardwright.runners.runner import Runner  # This imports Beam.

    return Runner(options.beam_flags, workers=options.workers)


def parser(builder_flags: Sequence[FieldFlag]) -> argparse.ArgumentParser:
    """Returns the parser of all commands. Those that take a builder also get `builder_flags`."""
    top = argparse.ArgumentParser(
        prog="shardwright",
        description="Build sharded TFRecord and Avro datasets, and measure how fast they read.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=shardwright.__version__)
    _add_common(top, default=False)
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        epilog = "Any other option goes to Beam, such as --runner."
        added = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=epilog if name in _TAKE_BEAM_OPTIONS else None,
            allow_abbrev=False,
        )
        # A default here would overwrite an option that was given before the command.
        _add_common(added, default=argparse.SUPPRESS)
        return added

    demo = command("demo", "make sample images, build both formats, verify and measure them")
    demo.add_argument("--data-dir", metavar="DIR", help="keep the results here")

    for name, summary in {
        "build": "build a dataset, then measure briefly how fast it reads",
        "preflight": "check that a build would run on its workers",
        "schema": "print the features that a build would store, for --schema",
    }.items():
        _add_build_arguments(command(name, summary), builder_flags, name)

    new = command("new", "write NAME.py, a working builder, and its test")
    new.add_argument("name", metavar="NAME", help="in a-z, 0-9 and _")

    _add_throughput_arguments(command("throughput", "measure how fast a dataset reads"))
    _add_convert_arguments(command("convert", "store a dataset again in another format"))

    adopt = command("adopt", "add a manifest and indexes to a dataset that stock TFDS built")
    adopt.add_argument("dataset", metavar="DATASET", help="its version folder")
    adopt.add_argument("--overwrite", action="store_true", help="adopt it again")
    adopt.add_argument(
        "--cache-dir", metavar="DIR", help="where the indexes of a read-only dataset go"
    )
    _add_workers(adopt)

    index = command("index", "write indexes for external TFRecord or Avro files")
    index.add_argument("files", nargs="+", metavar="FILE", help="a file, or a folder of them")
    index.add_argument("--out", required=True, metavar="DIR", help="the folder for the indexes")

    inspect = command("inspect", "show what is in a dataset")
    inspect.add_argument("dataset", metavar="DATASET", help=_ANY_DATASET_HELP)
    inspect.add_argument("--html", metavar="FILE", help="also write it as one page, with samples")

    verify = command("verify", "check every shard and index against the manifest")
    verify.add_argument("dataset", metavar="DATASET", help=_DATASET_HELP)
    verify.add_argument("--beam", action="store_true", help="check as a Beam pipeline")
    _add_workers(verify)
    return top


def _parse_common(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    common = argparse.ArgumentParser(prog="shardwright", add_help=False, allow_abbrev=False)
    _add_common(common, default=False)
    common.add_argument("command").required = False
    return common.parse_known_args(argv)


def _parse_with_builder(
    argv: Sequence[str], after_command: Sequence[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Importing every built-in builder would slow each build, so that is done only when needed."""
    from . import builder_flags  # This imports TFDS.

    if after_command and not after_command[0].startswith("-"):
        name = after_command[0]
    elif (found := _builder_name(after_command, builder_flags.of_built_ins())) is not None:
        name = found
    else:  # The parser prints the help, or says what is missing.
        return parser(builder_flags.of_built_ins()).parse_known_args(argv)
    builder = builder_flags.load(name)
    own = builder_flags.of_builder(builder, parser, argv)
    options, unknown = parser(own).parse_known_args(argv)
    if unknown:
        # The flag of a built-in builder is not Beam's. This builder accepts or refuses it by name.
        taken = {each.field for each in own}
        others = [each.hidden() for each in builder_flags.of_built_ins() if each.field not in taken]
        # Otherwise the value of a Beam option could be taken for a SOURCE that was left out.
        argv = builder_flags.join_beam_values(argv, unknown)
        options, unknown = parser([*own, *others]).parse_known_args(argv)
    options.builder_class = builder
    return options, unknown


def _builder_name(arguments: Sequence[str], known_flags: Sequence[FieldFlag]) -> str | None:
    """Finds BUILDER behind the flags that precede it, and parses nothing that follows it."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    _add_build_flags(finder, known_flags, needs_data_dir=False)
    finder.add_argument("words", nargs=argparse.PARSER).required = False
    try:
        words = finder.parse_known_args(arguments)[0].words
    except argparse.ArgumentError:  # The command's own parser reports it.
        return None
    return next((word for word in words or () if word != "--"), None)


def _add_common(command: argparse.ArgumentParser, default: Any) -> None:
    add = command.add_argument
    add("--json", action="store_true", default=default, help="print one JSON object")
    add("--verbose", action="store_true", default=default, help="show logs and tracebacks")


def _add_workers(command: argparse.ArgumentParser) -> None:
    command.add_argument("--workers", type=int, metavar="N", help="default: one for each core")


@functools.cache
def _settings_flags() -> list[FieldFlag]:
    return list(flags.from_dataclass(settings.Settings, "settings"))


def _add_build_arguments(
    command: argparse.ArgumentParser, builder_flags: Sequence[FieldFlag], name: str
) -> None:
    command.add_argument(
        "builder",
        metavar="BUILDER",
        help="image_folder, audio_folder, librispeech_flac, librilight, video_sequences or table; "
        "a file, folder or module with a builder of ours or of TFDS; or a name in TFDS's catalog. "
        "`BUILDER --help` lists that builder's options, which follow it",
    )
    source = command.add_argument(
        "source", metavar="SOURCE", help="the input: a folder, a zip or tar file, or a table"
    )
    # A builder that only downloads needs no source. With nargs="?", it could not follow a flag.
    source.required = name == "schema"
    _add_build_flags(command, builder_flags, needs_data_dir=name == "build")


def _add_build_flags(
    command: argparse.ArgumentParser, builder_flags: Sequence[FieldFlag], needs_data_dir: bool
) -> None:
    add = command.add_argument
    add("--data-dir", required=needs_data_dir, metavar="DIR", help="write to DIR/NAME/FORMAT")
    add(
        "--config", metavar="NAME", help="one of the builder's BUILDER_CONFIGS (default: the first)"
    )
    add("--overwrite", action="store_true", help="replace a finished dataset that differs")
    add("--update", action="store_true", help="apply only the source's changes to the dataset")
    add("--version", metavar="X.Y.Z", help="write this version; with --update, keep the one before")
    add(
        "--missing",
        choices=("keep", "remove"),
        help="what --update does with stored examples that the source no longer gives",
    )
    add("--no-flush", action="store_true", help="do not wait for the disk before the commit")
    add("--repair", action="store_true", help="rebuild only a dataset's damaged shards")
    add("--dry-run", action="store_true", help="check and plan, but submit and write nothing")
    add(
        "--processes",
        action="store_true",
        help="the builder's code is stateless, so run it in a process for each core",
    )
    add(
        "--stage",
        action="append",
        default=[],
        metavar="FILE",
        help="send this file to the workers, beside the builder's; may be repeated",
    )
    add("--no-throughput", action="store_true", help="stop after the commit")
    _add_workers(command)
    flags.add_to(command, [_NAME_FLAG, *_settings_flags(), *builder_flags])


def _add_convert_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("dataset", metavar="DATASET", help=_ANY_DATASET_HELP)
    add("--format", required=True, choices=(*formats.NAMES, "parquet", "mds"))
    add("--data-dir", required=True, metavar="DIR", help="write to DIR/NAME/FORMAT")
    add("--decoded", action="store_true", help="in parquet or mds, store images as pixels")
    add("--overwrite", action="store_true", help="replace a result that differs")
    _add_workers(command)
    chosen = [each for each in _settings_flags() if each.field in _CONVERT_SETTINGS]
    flags.add_to(command, [_NAME_FLAG, *chosen])


def _add_throughput_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("dataset", metavar="DATASET", help=_DATASET_HELP)
    add("--split", help="a name or a TFDS slice (default: train; on Beam, all)")
    add("--seconds", type=float, default=3, metavar="S", help="for each stage (default: 3)")
    add("--batch-size", type=int, default=32, metavar="N", help="default: 32")
    add("--size", type=int, default=224, metavar="PIXELS", help="default: 224")
    _add_workers(command)
    add("--min-rate", type=float, metavar="N", help="fail under this many examples a second")
    add("--beam", action="store_true", help="read every shard, as a Beam pipeline")

    add = command.add_argument_group("comparing loaders").add_argument
    add("--loaders", metavar="NAME,...", help=f"all, or any of: {', '.join(catalog.NAMES)}")
    add(
        "--transform",
        choices=(*catalog.IMAGE_WORKLOADS, "both"),
        help="random crop, resize and flip; resize alone; or both (the default)",
    )
    add("--epochs", type=int, metavar="N", help="timed epochs, after a warm-up (default: 3)")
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
        help="the interpreter for the other libraries, or for loader NAME; may be repeated",
    )
    add("--output-dir", metavar="DIR", help="for the reports (default: throughput-results)")
    add("--scratch-dir", metavar="DIR", help="keep the loaders' inputs here, for later runs")
    add(
        "--stream-from", metavar="URL", help="upload the inputs to this bucket, and read them there"
    )
