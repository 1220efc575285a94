import json
import pathlib

import pytest

from tests.support import samples

ROOT = pathlib.Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("place", "count"),
    [
        ("local", 8),
        ("gcs", 3),
        pytest.param("local", 150, marks=pytest.mark.soak),
        pytest.param("gcs", 50, marks=pytest.mark.soak),
    ],
)
def test_a_killed_build_shows_the_old_dataset_or_the_new_and_resumes(place, count, gcs, tmp_path):
    arguments = ["-m", "tests.integration.faults.killing", tmp_path, count, count, place]
    outcomes = json.loads(samples.run("python", *arguments, cwd=ROOT, timeout=3000).stdout)
    print(outcomes)
    assert sum(outcomes.values()) == count
    assert count < 50 or outcomes.keys() == {"before it", "in the commit", "new"}
