import pathlib
import re

from tests.support import samples

PAGE = pathlib.Path(__file__).parents[2] / "docs/training.md"

CHECKS = """
import sys
assert state["epoch"] == 2 and sum(state["done"]) == 32
assert stream.state_dict()["epoch"] == 4
assert batch.shape == (60 % 16,)
assert "tensorflow" not in sys.modules
"""


def test_the_training_pages_examples_run(pets, tmp_path):
    samples.build(pets, tmp_path / "datasets")
    program = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    samples.run("python", "-c", program + CHECKS, cwd=tmp_path)
