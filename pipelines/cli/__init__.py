"""The `shardwright` command: parses arguments, runs jobs, prints a report and sets the exit status.

Each command is a function that takes the parsed arguments and returns a `Report`. Its module is
imported only when it runs, so that no command pays for the imports of another.
"""

import contextlib
import gc
import importlib
import io
import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence

from shardwright.errors import ShardwrightError, UsageError, naming_missing_packages
from shardwright.util.terminal import printable

from . import arguments
from .report import Report

_FAILED, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130
_MANY_MODULES = 200
# Each other command is the function `run` of the module that has its name.
_FUNCTIONS = {"preflight": ("build", "run_preflight"), "schema": ("build", "run_schema")}


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _freeze_after_imports() -> Callable[[str, object], None]:
    """Returns a callback for `gc`, which spares it what a large import has just created."""
    modules = 0

    def freeze(phase: str, _: object) -> None:
        nonlocal modules
        if phase == "start" and len(sys.modules) > modules + _MANY_MODULES:
            gc.freeze()
        modules = len(sys.modules)

    return freeze


def _report_failed_thread(failure: threading.ExceptHookArgs) -> None:
    """Spark may hang up on a worker whose work is done, and Beam's threads then raise.

    Beam has already logged that error, and gives it to any bundle that still needs the channel.
    """
    if "Multiplexer hanging up" not in str(failure.exc_value):
        threading.__excepthook__(failure)


def console() -> int:
    """Runs `main` as the whole of this process."""
    # Beam creates many long-lived objects. Scanning them for cycles, while they load and again
    # at exit, would slow every build.
    gc.set_threshold(200_000)
    gc.callbacks.append(_freeze_after_imports())
    threading.excepthook = _report_failed_thread
    # Arrow's allocator would hold freed memory for a second, which adds 100 MB to a shuffle.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "100")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return main()
    finally:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if not argv:
        arguments.parser(builder_flags=()).print_help(sys.stderr)
        return _WRONG_USAGE
    # Parsing the rest can import a builder, which can log or fail, so these options come first.
    common = arguments.parse_common(argv)
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter(logging.BASIC_FORMAT))
    level = logging.INFO if common.verbose else logging.CRITICAL
    logging.basicConfig(level=level, handlers=[handler])
    try:
        with naming_missing_packages("This command"):
            options = arguments.parse(argv)
        # What a builder or a library prints must not get into the report.
        with naming_missing_packages("This command"), contextlib.redirect_stdout(sys.stderr):
            module, name = _FUNCTIONS.get(options.command, (options.command, "run"))
            report: Report = getattr(importlib.import_module(f".{module}", __name__), name)(options)
    except KeyboardInterrupt:
        advice = " A build resumes when you run it again." if common.command == "build" else ""
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        return _INTERRUPTED
    except (ShardwrightError, OSError) as error:
        if common.verbose:
            print(printable(traceback.format_exc()), end="", file=sys.stderr)
        print(f"shardwright: error: {printable(str(error))}", file=sys.stderr)
        if common.json:
            _print(json.dumps({"error": str(error)}))
        return _WRONG_USAGE if isinstance(error, UsageError) else _FAILED
    _print(json.dumps(report.data, indent=1) if common.json else printable(report.text))
    if report.failure:
        print(f"shardwright: error: {printable(report.failure)}", file=sys.stderr)
    return _FAILED if report.failure else 0


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # A reader such as `head` has enough. The job's status is still valid.
        # Without this, the flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
