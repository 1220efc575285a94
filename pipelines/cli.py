"""The `shardwright` command: runs one job, prints its report, and turns errors into exit codes."""

import contextlib
import gc
import importlib
import io
import json
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from shardwright.errors import ShardwrightError, UsageError
from shardwright.terminal import printable

from . import arguments
from .report import Report

_FAILED, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130
_TAKE_BEAM_OPTIONS = ("build", "convert", "preflight", "throughput", "verify")


def console() -> int:
    """`main`, for a process of its own."""
    # Beam brings many long-lived objects. Scanning them for cycles, as they load and again
    # at exit, would slow every build.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a letter of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return main()
    finally:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser()
    if not (sys.argv[1:] if argv is None else argv):
        parser.print_help(sys.stderr)
        return _WRONG_USAGE
    options, beam_flags = parser.parse_known_args(argv)
    options.beam_flags = beam_flags
    if options.beam_flags and options.command not in _TAKE_BEAM_OPTIONS:
        parser.error(f"unrecognized arguments: {' '.join(options.beam_flags)}")
    logging.basicConfig(level=logging.INFO if options.verbose else logging.CRITICAL)
    try:
        # What a builder or a library prints must not get into the report.
        with contextlib.redirect_stdout(sys.stderr):
            report: Report = importlib.import_module(f".{options.command}", __package__).run(
                options
            )
    except KeyboardInterrupt:
        advice = " A build resumes when you run it again." if options.command == "build" else ""
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        return _INTERRUPTED
    except (ShardwrightError, OSError) as error:
        if options.verbose:
            traceback.print_exc()
        print(f"shardwright: error: {printable(str(error))}", file=sys.stderr)
        if options.json:
            _print(json.dumps({"error": str(error)}))
        return _WRONG_USAGE if isinstance(error, UsageError) else _FAILED
    _print(json.dumps(report.data, indent=1) if options.json else printable(report.text))
    if report.failure:
        print(f"shardwright: error: {printable(report.failure)}", file=sys.stderr)
    return _FAILED if report.failure else 0


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # As under `head`, which has all it wants. The job's status stands.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or exit flushes again.
