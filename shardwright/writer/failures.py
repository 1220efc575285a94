"""Carries a worker's failure to the launcher as a file.

Runners wrap, cut and reorder exceptions, each in its own way. A file gives the first cause,
with its source, on all of them.
"""

import json
import re
import time
import traceback
import uuid

from shardwright.errors import BuildError, ShardwrightError, UsageError
from shardwright.writer import traces
from shardwright.writer.workspace import Workspace

SKIP_HINT = "Fix or remove it, or pass --on-error skip to leave out and record bad inputs."
_FINAL = "-final"
_BEAM_STEP = re.compile(r" \[while running '[^']*'\]")


class StoppedError(Exception):
    """A worker gave up because the build is failing elsewhere, or another has taken its place."""


def blame(source: str, error: BaseException) -> BuildError:
    """An error that names the input at hand when a bug or a storage failure struck."""
    if isinstance(error, OSError):
        return BuildError(f"{source}: {error}")
    frames = traceback.extract_tb(error.__traceback__)
    place = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return BuildError(f"{source}: {type(error).__name__}: {error}{place}")


def record(workspace: Workspace, doing: str, error: Exception, retried: bool) -> None:
    """Stores the failure, and stops the other workers unless a retry may get past it."""
    known = error if isinstance(error, ShardwrightError) else blame(doing, error)
    report = {"message": str(known), "traceback": "".join(traceback.format_exception(error))}
    # Storage can recover; bad data and bugs do not.
    cause = error.__cause__ if isinstance(error, BuildError) else error
    final = not (retried and isinstance(cause, OSError))
    name = f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}{_FINAL if final else ''}"
    try:
        if workspace.stop_requested(patient=False):  # It is not the first, or its run is over.
            return
        with workspace.hasty_files.create(workspace.path("run", "failures", name)) as write:
            write(json.dumps(report).encode())
        if final:
            workspace.request_stop()
    except OSError as second:  # The runner then carries `error` as well as it can.
        error.add_note(f"It could not be recorded either: {second}")


def first_cause(workspace: Workspace, error: Exception) -> ShardwrightError:
    """The best account of why the job failed with `error`."""
    own = str(error) if isinstance(error, BuildError) else f"The Beam job failed: {error}"
    own = _BEAM_STEP.sub("", own)
    if isinstance(error, UsageError):
        return UsageError(_BEAM_STEP.sub("", str(error)))
    files, folder = workspace.hasty_files, workspace.path("run", "failures")
    try:
        names = sorted(name for name in files.names(folder) if name[0] != ".")
        # A failure that was worth a retry may have been overcome, so a final one comes first.
        name = min(names, key=lambda name: not name.endswith(_FINAL), default="")
        report = name and json.loads(files.read(f"{folder}/{name}"))
    except OSError as second:
        return BuildError(f"{own}\nThe workers' reports cannot be read: {second}")
    if not report:
        at_hand = traces.inputs_in_flight(workspace)
        return traces.death(at_hand) if at_hand else BuildError(own)
    also = "" if name.endswith(_FINAL) else f"\n{own.splitlines()[0]}"
    cause = BuildError(report["message"] + also)
    cause.add_note(f"On the worker:\n{report['traceback']}")
    return cause
