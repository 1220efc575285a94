import pathlib
import re

from tests.support import samples

PAGE = pathlib.Path(__file__).parents[2] / "docs/training.md"

CHECKS = """
import sys
assert state["epoch"] == 2 and state["done"] == 32
assert stream.state_dict()["epoch"] == 4
assert batch.shape == (60 % 16,)
assert "tensorflow" not in sys.modules
assert images.shape == (60 % 32, 3, 64, 64) and loss.isfinite() and model[1].weight.grad.any()
assert torch.allclose(targets.sum(1), torch.ones(1))
picture = np.random.default_rng(0).integers(50, 200, (32, 32, 3), np.uint8)
assert len({each(Image.fromarray(picture), 0.3).tobytes() for each in OPERATIONS}) == 14
"""


def test_the_training_pages_examples_run(pets, tmp_path):
    samples.build(pets, tmp_path / "datasets")
    program = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    samples.run("python", "-c", program + CHECKS, cwd=tmp_path)
