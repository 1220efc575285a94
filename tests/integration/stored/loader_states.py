"""Records the states that a release's loaders save. Run it with that release installed:

ENVIRONMENT/bin/python -m tests.integration.stored.loader_states UNPACKED_DATASETS > FILE
"""

import itertools
import json
import pathlib
import sys

from torch.utils.data import DataLoader

import shardwright

IMAGES = "image_folder-tfrecord/image_folder/tfrecord/1.0.0"
SPEECH = "audio_folder-tfrecord/audio_folder/tfrecord/1.0.0"
ORDERS = "orders/table/tfrecord/1.0.0"


def make(name, folder, **options):
    """Returns a loader of one of the recorded datasets."""
    if name == "images":
        return shardwright.ImageLoader(shardwright.open(folder / IMAGES), 2, 8, 3, **options)
    if name == "evaluation":
        return shardwright.ImageLoader(shardwright.open(folder / IMAGES), 2, shuffle=False)
    if name == "audio":
        return shardwright.AudioLoader(shardwright.open(folder / SPEECH), 1, mono=True, **options)
    orders = shardwright.open(folder / ORDERS, features=["id"])
    if name == "batches":
        return orders.batches(16, shuffle=True, **options)
    return orders.to_torch(seed=5, loader_batch_size=4, **options)


def record(name, folder):
    loader = make(name, folder, rank=0, world_size=2)

    def one_pass():
        if name == "to_torch":
            return loader.track(DataLoader(loader, 4, num_workers=2))
        return iter(loader)

    loader.set_epoch(1)
    after_each_batch = [loader.state_dict() for _ in one_pass()]
    states = {"between": loader.state_dict(), "last": after_each_batch[-1]}
    list(itertools.islice(one_pass(), 1))
    return {**states, "middle": loader.state_dict()}


if __name__ == "__main__":
    names = ("images", "evaluation", "audio", "batches", "to_torch")
    print(json.dumps({name: record(name, pathlib.Path(sys.argv[1])) for name in names}, indent=1))
