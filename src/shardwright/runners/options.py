"""Parses Beam's options, and rejects unknown ones, which Beam only warns about."""

import argparse
import copy
import difflib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, WorkerOptions
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator

from shardwright.errors import UsageError


class _FlagParser(argparse.ArgumentParser):
    def add_value_provider_argument(self, *flags: str, **options: Any) -> None:
        self.add_argument(*flags, **options)

    def error(self, message: str) -> Any:
        raise UsageError(message)


def beam_parser() -> argparse.ArgumentParser:
    parser = _FlagParser(allow_abbrev=False, add_help=False, conflict_handler="resolve")
    for group in PipelineOptions.__subclasses__():
        group._add_argparse_args(parser)  # noqa: SLF001
    return parser


def parsed(options: Any | Sequence[str] | None) -> Any:
    """Returns PipelineOptions, given an instance or flags."""
    if isinstance(options, PipelineOptions):
        return options
    flags = list(options or ())  # PipelineOptions(None) would parse sys.argv.
    if flags:
        beam_parser().parse_known_args(flags)  # Beam's own parser would exit on a bad value.
    return PipelineOptions(flags)


def refuse_unknown(options: Any, ask_runner: Callable[[], Collection[str] | None]) -> None:
    """`ask_runner` returns the flags that the runner adds to Beam's, or None if any may be one."""
    given = list(options._flags or ())  # noqa: SLF001
    if not given:
        return
    parser = beam_parser()
    unknown = parser.parse_known_args(given)[1]
    known = list(parser._option_string_actions)  # noqa: SLF001
    # Asking may start a server, and no runner spells a flag as we do, with hyphens.
    if unknown and "-" not in unknown[0].partition("=")[0][2:]:
        added = ask_runner()
        if added is None:
            return
        for flag in set(added) - set(known):
            parser.add_argument(flag, nargs="?")
        unknown, known = parser.parse_known_args(given)[1], [*known, *added]
    if unknown:
        flag = unknown[0].partition("=")[0]
        close = difflib.get_close_matches(flag, known, 1, 0.8)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise UsageError(f"Neither Shardwright nor Beam knows the option {flag}{hint}")


def beam_errors(options: Any, is_dataflow: bool) -> list[str]:
    """Returns what Beam's own validator would refuse at launch."""
    # Given Dataflow's runner, it would also look for credentials, and may create a bucket.
    validator = PipelineOptionsValidator(options := copy.deepcopy(options), None)
    errors = validator.validate()
    if is_dataflow:
        cloud, workers = options.view_as(GoogleCloudOptions), options.view_as(WorkerOptions)
        cloud.dataflow_endpoint = None  # Beam allows a port on localhost, but this check does not.
        errors += validator.validate_cloud_options(cloud)
        errors += validator.validate_num_workers(workers)
        errors += validator.validate_worker_region_zone(workers)
    return list(dict.fromkeys(errors))
