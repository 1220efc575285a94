"""Writes a Flex Template's job within the few minutes that the service allows for a launch.

If the plan needs a scan of payload or a long listing, the template's job becomes the launcher: its
one worker runs the command, and so submits the jobs that scan and write.
"""

import argparse
import collections
import contextlib
import logging
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import apache_beam as beam

from shardwright.errors import BuildError
from shardwright.pipelines import cli
from shardwright.runners.runner import Runner
from shardwright.storage import scanning
from shardwright.util.terminal import tell

_LOG = logging.getLogger(__name__)
# The service allows 12 minutes, which include starting the machine and pulling the image.
MAX_SECONDS = 240
_COMMAND = "from shardwright.pipelines.cli import console; raise SystemExit(console())"
_ERROR_LINES = 12


class _TooSlow(BaseException):
    """Like Ctrl-C, it passes through the code that reports a build's errors."""


def launch(command: Sequence[str], beam_flags: Sequence[str]) -> int:
    """Runs a `build` command whose Beam flags ask for a template. Returns its exit status."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--template_location")
    parser.add_argument("--job_name")  # Two running jobs cannot share it.
    own, inherited = parser.parse_known_args(beam_flags)
    if not own.template_location:
        return cli.main([*command, *beam_flags])
    try:
        with scanning.delegated(_give_up), _time_limit():
            return cli.main([*command, *beam_flags])
    except _TooSlow:
        tell(
            "Planning this source takes long, so the template's job will plan and launch the build."
        )
    run = beam.Map(_run_command, [*command, "--no-throughput", *inherited])
    runner = Runner([*beam_flags, "--num_workers=1", "--autoscaling_algorithm=NONE"])
    runner.run(beam.Impulse() | "LaunchBuild" >> run, 1, "launch")
    return 0


def _give_up(*_: object) -> NoReturn:
    raise _TooSlow


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    earlier = signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, MAX_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def _run_command(_: bytes, arguments: Sequence[str]) -> None:
    """If the runner retries this, the build resumes."""
    last: collections.deque[str] = collections.deque(maxlen=_ERROR_LINES)
    with subprocess.Popen(
        [sys.executable, "-c", _COMMAND, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in map(str.rstrip, process.stdout or ()):
            _LOG.info("%s", line)
            last.append(line)
    if process.returncode:
        raise BuildError(f"The build ended with the status {process.returncode}: {' '.join(last)}")
