"""The manual's loops learn, on made-up scenes with the features of TFDS's own COCO builder."""

import pathlib
import re

import torch

from tests.support import coco_scenes
from tests.support.pages import blocks_of

PAGE = pathlib.Path(__file__).parents[2] / "docs/boxes.md"


def test_the_detector_and_the_segmenter_learn(tmp_path, monkeypatch, capsys):
    coco_scenes.build(tmp_path / "datasets")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec("".join(block.code for block in blocks_of(PAGE)), {})
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"Detection loss: (.*)", printed)]
    assert losses[-1] < losses[0] / 3
    assert float(re.findall(r"Pixel accuracy: (.*)", printed)[-1]) > 0.8
