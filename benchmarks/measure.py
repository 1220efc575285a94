"""Times a whole command, and samples the memory of all of its processes."""

import contextlib
import os
import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

BUILD = (pathlib.Path(sys.executable).with_name("shardwright"), "build", "image_folder")
# No peer reads its output back, or waits for the disk.
ONLY_WRITE = ("--no-throughput", "--no-flush")

_SAMPLE_SECONDS = 0.1
_IDLE_SECONDS = 8


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    output: str


def run(command: Sequence[object]) -> Run:
    """Memory is the larger of the sampled sum over all processes and the kernel's own peak."""
    ended = threading.Event()
    samples = [0]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=log)
        top = psutil.Process(process.pid)

        def sample() -> None:
            while not ended.wait(_SAMPLE_SECONDS):
                with contextlib.suppress(psutil.NoSuchProcess):  # A process has just exited.
                    samples.append(_memory_of(top))

        sampler = threading.Thread(target=sample)
        sampler.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        ended.set()
        sampler.join()
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            errors = log.read()[-3000:].decode(errors="replace")
            raise SystemExit(f"{command} ended with {process.returncode}:\n{errors}")
        output.seek(0)
        printed = output.read().decode(errors="replace")
    # A child starts with its parent's peak, which creating the input may have raised.
    is_its_own = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = max(*samples, usage.ru_maxrss * 1024 * is_its_own)
    return Run(seconds, usage.ru_utime + usage.ru_stime, peak / 1e6, printed)


def _memory_of(top: psutil.Process) -> int:
    """Forked processes share pages, which PSS counts once. It is slow to read for a huge one."""
    children = top.children(recursive=True)
    if not children:
        return top.memory_info().rss
    return sum(each.memory_full_info().pss for each in (top, *children))


def wait_until_idle() -> None:
    """Gives each run the same starting conditions.

    Otherwise a run pays for the writes of the one before it or, in a virtual machine that returns
    free memory to its host, gains from the pages that the earlier run has just freed.
    """
    os.sync()
    time.sleep(_IDLE_SECONDS)


def median_and_range(values: Sequence[float], digits: int = 1) -> str:
    median, minimum, maximum = statistics.median(values), min(values), max(values)
    return f"{median:,.{digits}f} ({minimum:,.{digits}f} to {maximum:,.{digits}f})"


def print_target(claim: str, value: float, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'}  {claim}: {value:,.2f}")
