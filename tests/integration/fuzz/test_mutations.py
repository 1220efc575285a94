import random
import re

import pytest

from tests.integration.fuzz.targets import TARGETS

TOKENS = [b"-1", b"0", b"1e999", b"9" * 30, b"null", b"[]", b"{}", b'""', b'"x"', b"true", b"[[1]]"]


def mutated(data, chance):
    """Flips, cuts and repeats bytes, or swaps a value of JSON or CSV for one of another type."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        start = chance.randrange(len(data) + 1)
        stop = start + chance.choice([1, 1, 4, 50])
        values = list(re.finditer(rb'(?<=: )("[^"]*"|[\w.]+)|\d+', bytes(data)))
        if values and chance.random() < 0.4:
            start, stop = chance.choice(values).span()
            data[start:stop] = chance.choice(TOKENS)
        else:
            part = data[start:stop]
            data[start:stop] = chance.choice(
                [chance.randbytes(len(part)), b"\xff" * len(part), b"", part * 2]
            )
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_gives_a_result_or_one_of_our_errors(name):
    run, seeds = TARGETS[name]
    run.__wrapped__(seeds[-1])
    chance = random.Random(name)
    for _ in range(400):
        run(mutated(chance.choice(seeds), chance))
