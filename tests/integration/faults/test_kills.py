import json
import pathlib

import pytest

from tests.support import samples

ROOT = pathlib.Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("place", "kind", "count"),
    [
        ("local", "build", 4),
        pytest.param("local", "build", 8, marks=pytest.mark.slow),
        ("local", "update", 2),
        pytest.param("local", "keys", 4, marks=pytest.mark.slow),
        pytest.param("gcs", "build", 3, marks=pytest.mark.slow),
        pytest.param("local", "keys", 50, marks=pytest.mark.soak),
        *(
            pytest.param(place, kind, count, marks=pytest.mark.soak)
            for place, count in (("local", 150), ("gcs", 50))
            for kind in ("build", "update")
        ),
    ],
)
def test_a_killed_build_shows_the_old_dataset_or_the_new_and_resumes(
    place, kind, count, gcs, tmp_path
):
    arguments = ["-m", "tests.integration.faults.killing", tmp_path, count, count, place, kind]
    outcomes = json.loads(samples.run("python", *arguments, cwd=ROOT, timeout=3000).stdout)
    print(outcomes)
    assert sum(outcomes.values()) == count
    assert count < 50 or outcomes.keys() == {"before it", "in the commit", "new"}
