"""Rounds of build, read and training in one process leave memory, threads and handles flat."""

import json

import pytest

from tests.support import samples

PROGRAM = """
import gc, json, shutil, sys, threading
import keras, psutil, shardwright
from shardwright.builders.image_folder import ImageFolder
from shardwright.builders.table import Table

pets, rounds = sys.argv[1], int(sys.argv[2])
open("t.csv", "w").write("x,y\\n" + "".join(f"{n}.5,{n % 2}\\n" for n in range(500)))
layers = [keras.Input((16, 16, 3)), keras.layers.Flatten(), keras.layers.Dense(3)]
model = keras.Sequential(layers)
model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
process = psutil.Process()
for number in range(rounds):
    name = ("tfrecord", "avro")[number % 2]
    path = ImageFolder(data_dir="out", config=name, num_shards=3).build(pets, progress=False).path
    table = Table(data_dir="out", config="avro").build("t.csv", progress=False).path
    with shardwright.open(path) as dataset, shardwright.ImageLoader(dataset, 8, 16) as loader:
        assert len(list(dataset)) == 60
        next(iter(loader))  # Dropped halfway.
        batches = ((batch["image"] / 255, batch["label"]) for batch in loader)
        model.fit(batches, steps_per_epoch=4, shuffle=False, verbose=0)
        assert sum(1 for _ in dataset.to_tf()) == 60
    assert len(list(shardwright.make_avro_record_dataset(table, batch_size=100, num_epochs=1))) == 5
    shutil.rmtree("out")
    del batches
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("shardwright"):
            thread.join(60)  # They have been told to end, and nothing waits for them.
    ours = sum(thread.name.startswith("shardwright") for thread in threading.enumerate())
    megabytes = process.memory_info().rss / 1e6
    print(json.dumps([megabytes, process.num_threads(), process.num_fds(), ours]))
"""


@pytest.mark.parametrize(
    "rounds", [pytest.param(6, marks=pytest.mark.slow), pytest.param(100, marks=pytest.mark.soak)]
)
def test_nothing_grows(rounds, pets, tmp_path):
    done = samples.run("python", "-c", PROGRAM, pets, rounds, cwd=tmp_path, timeout=3000)
    figures = list(map(json.loads, done.stdout.splitlines()))
    early, last = figures[max(3, rounds // 5)], figures[-1]
    print("MB, threads, handles and our threads, after the warm-up and at the end:", early, last)
    assert len(figures) == rounds
    assert last[0] < 1.05 * early[0]
    assert last[1] <= early[1] + 2
    assert last[2] <= early[2]
    assert last[3] == 0
