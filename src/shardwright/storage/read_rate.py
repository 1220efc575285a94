"""Paces the reads of a process, since a bucket starts at a low request rate and scales up slowly.

GCS takes about 5,000 reads a second at first, and asks that the rate at most double every 20
minutes. S3 starts at 5,500 for each prefix.
"""

import functools
import math
import os
import threading
import time

from shardwright.errors import UsageError

VARIABLE = "SHARDWRIGHT_READ_RATE"
SHARES = "SHARDWRIGHT_READING_PROCESSES"  # A launcher tells its workers how many share the rate.
_BUCKETS_FIRST_RATE = 5000
_DOUBLING_SECONDS = 20 * 60
_MAX_DOUBLINGS = 30
_BURST_SECONDS = 1


class Ramp:
    """Gives out turns at `rate` a second at first, and at twice the rate every 20 minutes."""

    def __init__(self, rate: float, now: float) -> None:
        self._rate, self._start, self._next = rate, now, now
        self._lock = threading.Lock()

    def delay(self, now: float) -> float:
        """Takes a turn, and returns the seconds until it comes."""
        doublings = min((now - self._start) / _DOUBLING_SECONDS, _MAX_DOUBLINGS)
        with self._lock:
            turn = max(self._next, now - _BURST_SECONDS)
            self._next = turn + 1 / (self._rate * 2**doublings)
        return max(0, turn - now)


def chosen() -> float | None:
    """Returns the reads a second with which to start, if the user set them. 0 is no limit."""
    text = os.environ.get(VARIABLE)
    if not text:
        return None
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not rate >= 0:
        raise UsageError(f"{VARIABLE} must be a number of reads a second; got {text!r}")
    return rate


def wait_for_turn() -> None:
    rate = chosen()
    shares = os.environ.get(SHARES)
    if shares:
        rate = (_BUCKETS_FIRST_RATE if rate is None else rate) / int(shares)
    if rate:
        time.sleep(_ramp(os.getpid(), rate).delay(time.monotonic()))


@functools.cache
def _ramp(process: int, rate: float) -> Ramp:
    return Ramp(rate, time.monotonic())
