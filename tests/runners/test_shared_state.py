import itertools
import random
import sys
import types

import numpy as np
import pytest

import shardwright
from shardwright.runners import shared_state
from shardwright.runners.user_code import UserCode
from tests.support import samples

IDS, RANDOM, TOTALS, CACHE, count = itertools.count(), np.random.default_rng(0), {"n": 0}, {}, 0


def counter(item, files):
    yield {"n": next(IDS)}


def number(item, files):
    global count
    count += 1


def entry(item, files):
    TOTALS["n"] += 1


def generator(item, files):
    return [RANDOM.random() for _ in files]


def through_a_helper(item, files):
    return generator(item, files)


def of_python(item, files):
    return random.choice(files), random.random()


def of_numpy(item, files):
    return np.random.rand()


def stateless(item, files):
    count = CACHE.setdefault(item.key, random.Random(item.key).random())
    count += np.random.default_rng(list(item.key.encode())).random()
    print(count, file=sys.stderr)


@pytest.mark.parametrize(
    ("examples", "name"),
    [
        (number, "count"),
        (entry, "TOTALS['n']"),
        (generator, "RANDOM"),
        (through_a_helper, "RANDOM"),
        (of_python, "random.choice, random.random"),
        (of_numpy, "np.random.rand"),
        (stateless, None),
    ],
)
def test_shared_state_is_named(examples, name):
    found = shared_state.warnings(types.SimpleNamespace(load=examples), UserCode())
    assert [f"({name})" in each for each in found] == [True] * bool(name)


def test_a_build_warns_of_it(tmp_path):
    class Counting(shardwright.Builder, skip_registration=True):
        FEATURES = {"n": np.int64}
        items, examples = staticmethod(shardwright.find_files), staticmethod(counter)

    result = samples.build(samples.write_files(tmp_path / "in", {"a": b""}), tmp_path, Counting)
    assert "(IDS)" in result.notes[0]
    assert "item.key" in result.notes[0]
