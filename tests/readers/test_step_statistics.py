"""The statistics of RLDS episodes, in Python and in `inspect`."""

import json

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import UsageError
from shardwright.pipelines import cli
from shardwright.readers import step_statistics
from tests.support.tfds_builders import F, builder_class, by_stock_tfds, make

LENGTHS = (7, 1, 0, 40, 3)


def features():
    observation = {
        "image": F.Image(shape=(4, 4, 3)),
        "state": F.Tensor(shape=(2, 3), dtype=np.float64, encoding="bytes"),
        "embedding": F.Tensor(shape=(300,), dtype=np.float32),
    }
    step = {
        "observation": observation,
        "action": F.Tensor(shape=(3,), dtype=np.float32),
        "gripper": np.bool_,
        "is_first": np.bool_,
        "note": F.Text(),
    }
    return {"steps": F.Dataset(step), "number": np.int64}


def steps_of(number):
    random = np.random.default_rng(number)
    return [
        {
            "observation": {
                "image": np.zeros((4, 4, 3), np.uint8),
                "state": random.normal(1e6, 1e-3, (2, 3)),
                "embedding": random.random(300, np.float32),
            },
            "action": np.array([random.normal(), np.inf if step == 2 else step, np.nan], "f4"),
            "gripper": step % 3 == 0,
            "is_first": step == 0,
            "note": "go",
        }
        for step in range(LENGTHS[number])
    ]


def splits(self, dl_manager):
    episodes = [(n, {"steps": steps_of(n), "number": n}) for n in range(len(LENGTHS))]
    return {"train": episodes, "test": episodes[:2]}


@pytest.fixture(scope="module", params=["ours", "stock"])
def path(request, tmp_path_factory):
    kind, folder = builder_class(features, splits), tmp_path_factory.mktemp("episodes")
    if request.param == "stock":
        return by_stock_tfds(kind, folder).data_dir
    return shardwright.build(make(kind, folder), progress=False, num_shards=2).path


def assert_like_numpy(found, values):
    values = np.array(values, np.float64)
    expected = {
        "mean": values.mean(0),
        "std": values.std(0),
        "min": values.min(0),
        "max": values.max(0),
        "p1": np.percentile(values, 1, 0),
        "p99": np.percentile(values, 99, 0),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(found, name), value, rtol=1e-9, strict=True)


@pytest.mark.parametrize("choose", [slice(None), slice(1, None, 2)])
@pytest.mark.parametrize("copies", [1, 2])
def test_they_are_numpy_s_for_any_selection(path, choose, copies, monkeypatch):
    monkeypatch.setattr(step_statistics, "_BLOCK_VALUES", 100)
    ds = shardwright.open([path] * copies, "train")[choose]
    numbers = [episode["number"] for episode in ds]
    steps = [step for number in numbers for step in steps_of(number)]
    found = ds.step_statistics()
    assert found.lengths.tolist() == [LENGTHS[number] for number in numbers]
    assert (found.episodes, found.steps) == (len(numbers), len(steps))
    assert found.features.keys() == {"observation/state", "action", "gripper"}
    assert_like_numpy(found.features["gripper"], [step["gripper"] for step in steps])
    states = [step["observation"]["state"] for step in steps]
    assert_like_numpy(found.features["observation/state"], states)


def test_values_that_are_not_finite_are_counted_and_left_out(path):
    action = shardwright.open(path).step_statistics(["action"]).features["action"]
    assert action.not_finite.tolist() == [0, 3, sum(LENGTHS)]
    np.testing.assert_equal(action.max[1:], [39, np.nan])


def test_named_features_may_be_large_and_must_be_numbers(path):
    ds = shardwright.open(path)
    assert ds.step_statistics(["observation"]).features["observation/embedding"].std.shape == (300,)
    with pytest.raises(UsageError, match=r"no numbers of a fixed shape in 'note'.*action"):
        ds.step_statistics(["note"])
    with pytest.raises(UsageError, match="no RLDS episodes"):
        shardwright.open(path, features=["number"]).step_statistics()
    assert shardwright.open(path, features=["steps/note"]).step_statistics().steps == sum(LENGTHS)


def test_the_episodes_are_read_once(path, monkeypatch):
    first = shardwright.open(path, "test").step_statistics()
    monkeypatch.delattr(step_statistics, "_compute")
    assert shardwright.open(path, "test").step_statistics().steps == first.steps == 8


def test_a_stock_dataset_that_is_replaced_by_one_of_the_same_size_is_read_again(tmp_path):
    for reward in (1.0, 2.0):
        episodes = [(0, {"steps": [{"reward": reward}]})]
        steps = {"steps": F.Dataset({"reward": np.float32})}
        kind = builder_class(steps, lambda *_, its=episodes: {"train": its}, name="rewards")
        mode = tfds.download.GenerateMode.REUSE_CACHE_IF_EXISTS
        ds = shardwright.open(by_stock_tfds(kind, tmp_path, download_mode=mode).data_dir)
        assert ds.step_statistics().features["reward"].mean == reward


def test_inspect_and_its_page_show_them(path, tmp_path, capsys):
    assert cli.main(["inspect", path, "--json"]) == 0
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["episodes"]["train"]
    assert (found["steps"], found["lengths"]["max"]) == (51, 40)
    assert found["features"]["action"]["max"][1:] == [39, None]
    assert cli.main(["inspect", path, "--html", str(tmp_path / "page.html")]) == 0
    text = capsys.readouterr().out
    assert "train: 5 episodes and 51 steps" in text
    for report in (text, (tmp_path / "page.html").read_text()):
        assert "observation/state[1, 2]" in report
