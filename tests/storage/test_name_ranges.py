import bisect
import statistics
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.storage import objects
from shardwright.storage.base import Entry
from shardwright.util import concurrency


def listed(names, batch_size):
    def list_after(after):
        return map(Entry, names[bisect.bisect_right(names, after) if after else 0 :])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects, "_LISTING_BATCH", batch_size)
        return sorted(entry.path for entry in objects.list_in_parallel(list_after, 8))


@given(st.sets(st.text("a0/~é", max_size=5), max_size=80).map(sorted), st.integers(2, 9))
def test_every_name_is_listed_once(names, batch_size):
    assert listed(names, batch_size) == names


@pytest.mark.parametrize("pattern", ["{:06}.jpg", "train/n{0[0]}{0[1]}/image_{0}.jpg"])
def test_a_long_listing_is_parallel_and_adds_few_requests(pattern, monkeypatch):
    numbers = range(20_000) if ":06" in pattern else map(str, range(10_000, 30_000))
    names, waiting = sorted(map(pattern.format, numbers)), [0]

    def submit(pool, function, *arguments):
        """Counts the requests that have been made, and whose answers have not been taken."""
        waiting.append(waiting[-1] + 1)
        return types.SimpleNamespace(
            result=lambda: waiting.append(waiting[-1] - 1) or function(*arguments)
        )

    monkeypatch.setattr(concurrency.Pool, "submit", submit)
    assert listed(names, 40) == names
    assert statistics.median(waiting) >= 6
    assert len(waiting) / 2 < 1.5 * len(names) / 40
