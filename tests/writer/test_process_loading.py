"""An `examples` that is declared stateless gives the same dataset in several processes."""

import os
import pathlib
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BadInputError, BuildError
from shardwright.util import forking
from tests.support import samples


class Tokens(shardwright.Builder):
    FEATURES = {"text": tfds.features.Text(), "ids": tfds.features.Sequence(np.int64)}
    PROCESSES = True

    def items(self, root):
        return shardwright.find_files(root)

    @staticmethod
    def setup():
        with open(os.environ["SETUP_LOG"], "a") as log:
            print(os.getpid(), file=log)
        return threading.Lock()  # It cannot be pickled.

    @staticmethod
    def examples(item, files, lock):
        for line in files[0].lines():
            if line == "die":
                os._exit(1)
            with lock:
                ids = [ord(letter) * 99 for letter in line * 300]
            yield BadInputError("it is bad") if line == "bad" else {"text": line, "ids": ids}


@pytest.fixture(params=["forked", "new interpreters"])
def texts(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SETUP_LOG", str(tmp_path / "setups"))
    threaded = set() if request.param == "forked" else {"numpy"}
    monkeypatch.setattr(forking, "_THREADED_LIBRARIES", threaded)
    files = {f"{n}.txt": f"line {n}\nagain\n".encode() for n in range(20)}
    return samples.write_files(tmp_path / "in", files | {"7.txt": b"good\nbad\n"})


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_processes_give_the_bytes_of_one_thread(name, texts, tmp_path):
    options = {"config": name, "on_error": "skip", "num_shards": 2}
    one, three = (
        samples.build(texts, tmp_path / str(n), Tokens, workers=n, **options) for n in (1, 3)
    )
    assert samples.contents(one.path) == samples.contents(three.path)
    assert three.skipped[0].source == "7.txt"
    processes = pathlib.Path(tmp_path / "setups").read_text().split()
    assert len(processes) == len(set(processes)) >= 3


@pytest.mark.parametrize(
    ("line", "message"), [("bad", "7.txt: it is bad"), ("die", "died while it was reading .*7.txt")]
)
def test_a_failure_in_a_process_names_its_input(line, message, texts, tmp_path):
    (texts / "7.txt").write_text(line)
    with pytest.raises(BuildError, match=message):
        samples.build(texts, tmp_path / "out", Tokens, workers=2)
