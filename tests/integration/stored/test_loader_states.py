"""The states that the loaders of 0917ea5 saved still load."""

import json
import pathlib

import pytest

from shardwright import UsageError
from tests.integration.stored import cases, loader_states

STATES = json.loads(pathlib.Path(__file__).with_name("0917ea5-states.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    unpacked = tmp_path_factory.mktemp("release") / "0917ea5"
    cases.unpack("0917ea5", unpacked)
    return unpacked


def one_pass(loader):
    return [repr(item.get("id", item.get("filename"))) for item in loader]


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("moment", ["between", "last", "middle"])
def test_it_resumes_at_the_start_of_an_epoch(folder, name, moment, capsys):
    loader, unbroken = loader_states.make(name, folder), loader_states.make(name, folder)
    loader.load_state_dict(STATES[name][moment])
    assert ("epoch 2. The order has changed" in capsys.readouterr().err) == (moment == "middle")
    if moment == "last":
        assert one_pass(loader) == []
    assert (loader.state_dict()["epoch"], loader.state_dict()["done"]) == (2, 0)
    unbroken.load_state_dict({**loader.state_dict(), "epoch": 0})  # It takes the seed.
    unbroken.set_epoch(2)
    assert one_pass(loader) == one_pass(unbroken) != []


def test_it_fits_only_its_dataset(folder):
    with pytest.raises(UsageError, match="another dataset"):
        loader_states.make("audio", folder).load_state_dict(STATES["images"]["between"])
