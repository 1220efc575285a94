"""The tutorial on robot episodes, and then the manual's page on them, which reads its dataset."""

import re
import shlex
import sys

import pytest

from shardwright.pipelines import cli
from tests.support.cloud.workers import REPOSITORY
from tests.support.pages import blocks_of, run_page

PAGES = [REPOSITORY / "docs/tutorials/robots.md", REPOSITORY / "docs/episodes.md"]


def check(printed):
    assert re.search(r"^train: 90 episodes and (\d+) steps.*^\1 steps in 90", printed, re.M | re.S)
    assert "(32, 32, 32, 3) (32, 4, 2)\nFrom the bright room: 16\n" in printed
    assert int(re.search(r"Reached (\d+) of 20 goals", printed)[1]) >= 17


@pytest.mark.slow
def test_the_policy_reaches_its_goals(tmp_path):
    check("".join(run_page(page, tmp_path).stdout for page in PAGES))


def test_the_policy_reaches_its_goals_in_this_process(tmp_path, monkeypatch, capsys):
    """It saves the imports of five processes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {}
    for block in (block for page in PAGES for block in blocks_of(page)):
        if block.file:
            (tmp_path / block.file).write_text(block.code)
        elif block.language == "python":
            exec(block.code, names)
        else:
            for line in block.code.splitlines():
                assert not cli.main(shlex.split(line.removeprefix("shardwright ")))
    del sys.modules["reach"]
    check(capsys.readouterr().out)
    assert names["batch"]["action"].shape[1:] == (8, 2)
