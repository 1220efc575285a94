"""Lists a large folder of an object store in parallel, by cutting its names into ranges.

A store lists names in order, a page at a time, and can start after any name. Nothing is known of
the names beforehand, so a range is cut only once it has proved to be long.
"""

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from shardwright.storage.base import Entry
from shardwright.util import concurrency, terminal

_BATCH_SIZE = 4000  # A smaller folder costs no extra request.
_REPORT_SECONDS = 30


def list_in_parallel(list_after: Callable[[str], Iterator[Entry]], threads: int) -> Iterator[Entry]:
    """Yields each entry once. `list_after(name)` yields those after `name`, or all for ""."""

    def read_batch(after: str, last: str | None) -> list[Entry]:
        entries = itertools.takewhile(lambda e: last is None or e.path <= last, list_after(after))
        return list(itertools.islice(entries, _BATCH_SIZE))

    pending: collections.deque[tuple[Future[list[Entry]], str | None]] = collections.deque()
    batch, last = read_batch("", None), None
    count, reported = 0, time.monotonic()
    with contextlib.closing(concurrency.Pool(threads)) as pool:
        while True:
            if len(batch) == _BATCH_SIZE:
                cuts = _cuts(batch[0].path, batch[-1].path, last) if len(pending) < threads else []
                for after, end in zip([batch[-1].path, *cuts], [*cuts, last], strict=True):
                    pending.append((pool.submit(read_batch, after, end), end))
            yield from batch
            count += len(batch)
            if not pending:
                return
            if time.monotonic() > reported + _REPORT_SECONDS:
                terminal.tell(f"Listed {count:,} files so far.")
                reported = time.monotonic()
            future, last = pending.popleft()
            batch = future.result()


def _cuts(first: str, reached: str, last: str | None) -> list[str]:
    """Returns names between `reached` and `last`, in order: the end of each prefix of a batch.

    After `a/120` to `a/129`, they end the ranges `a/12*`, `a/1*`, `a/*` and so on.
    """
    shared = os.path.commonprefix([first, reached])  # noqa: RUF071  It need not end at a slash.
    ends = {f"{shared[:size]}~" for size in range(len(shared) + 1)}
    return sorted(end for end in ends if reached < end and (last is None or end < last))
