import importlib.util
import json
import re

import pytest

import shardwright
from tests.support import page_inputs, samples
from tests.support.cloud.workers import REPOSITORY
from tests.support.pages import run_page

TUTORIALS = REPOSITORY / "docs/tutorials"


def accuracy(printed):
    return float(re.search(r"^Test accuracy: (.*)", printed, re.MULTILINE)[1])


def test_the_avro_notebook_learns_the_rule_behind_its_sample(tmp_path):
    printed = run_page(TUTORIALS / "avro.ipynb", tmp_path).stdout
    assert accuracy(printed) > 0.9
    assert "Products that sell: [0, 1, 2]" in printed
    for key in ("minutes", "bought", "age"):
        avro, tfrecord = re.findall(rf"^{key} \[.*", printed, re.MULTILINE)
        assert avro == tfrecord
    avro, tfrecord = re.findall(r"^\[\[.*?\]\]", printed, re.MULTILINE | re.DOTALL)
    assert avro == tfrecord
    assert re.search(r"^age:null .*True", printed, re.MULTILINE)


def test_the_notebooks_saved_output_has_no_error_and_no_path():
    cells = json.loads((TUTORIALS / "avro.ipynb").read_text())["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    assert {output.get("name") for output in outputs} == {"stdout"}
    assert not re.search(r"""[\s"']/\w+/""", json.dumps(outputs))


def test_the_image_classifier_learns(tmp_path):
    printed = run_page(TUTORIALS / "images.md", tmp_path).stdout
    assert accuracy(printed) > 0.9
    assert "dots/cut.jpg" in printed
    assert len(shardwright.open(tmp_path / "datasets/image_folder/tfrecord/1.0.0", "all")) == 600


@pytest.mark.slow
def test_the_speech_builder_gives_the_same_bytes_on_dataflow(dataflow, gcs, tmp_path):
    env = page_inputs.dataflow_variables(dataflow)
    printed = run_page(TUTORIALS / "speech.md", tmp_path, env).stdout
    assert "1 passed" in printed
    assert "The same examples: True" in printed
    (job,) = dataflow.jobs
    assert (job.state, job.counters["examples"]) == ("JOB_STATE_DONE", 24)
    assert gcs.contents("datasets") == samples.contents(tmp_path / "datasets")


@pytest.mark.skipif(not importlib.util.find_spec("nvidia"), reason="DALI runs on Linux only")
def test_videos_reach_dali_in_order_and_with_their_labels(tmp_path):
    printed = run_page(TUTORIALS / "video.md", tmp_path).stdout
    stored, first, second = re.split(r"Epoch \d\n", printed)
    assert first != second
    for text, frames, count in ((stored, 4, 4), (first, 6, 12), (second, 6, 12)):
        assert f"Batch of (4, {frames}, 48, 64, 3)" in text
        clips = re.findall(r"steps \[(.*)\], label (\d), moves (\w+)", text)
        assert len(clips) == count
        for steps, label, motion in clips:
            start, *rest = map(int, steps.split())
            assert rest == list(range(start + 1, start + frames))
            assert motion == ("left", "right")[int(label)]
