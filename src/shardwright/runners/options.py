"""Parses Beam's options, and rejects unknown ones, which Beam only warns about."""

import argparse
import copy
import difflib
from collections.abc import Sequence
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


def checked(options: Any | Sequence[str] | None) -> Any:
    """Returns validated PipelineOptions, given an instance or flags."""
    is_object = isinstance(options, PipelineOptions)
    flags = list(getattr(options, "_flags", options) or ())
    if flags:
        parser = beam_parser()
        if unknown := parser.parse_known_args(flags)[1]:
            flag = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(flag, parser._option_string_actions, 1, 0.8)  # noqa: SLF001
            hint = f"; did you mean {close[0]}?" if close else ""
            raise UsageError(f"Neither Shardwright nor Beam knows the option {flag}{hint}")
    # PipelineOptions(None) would parse sys.argv.
    return options if is_object else PipelineOptions(flags)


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
