"""Runs the programs of docs/frameworks.md on two ranks, with crashes and resumes."""

import itertools
import json
import zlib

import pytest

import shardwright
from tests.integration.frameworks import ranks
from tests.support import pages, samples
from tests.support.cloud.workers import REPOSITORY

CRASHED = 17
# 49 examples leave one for the last step of 16, which must borrow so that no rank waits for ever.
WATCH = f"""
import json, zlib

ds, _forward, _steps = ds[:49], Classifier.forward, []


def _watched(self, image, label):
    if len(_steps) == int(os.environ["CRASH_AFTER"]):
        torch.distributed.barrier()
        os._exit({CRASHED})
    _steps.append([zlib.crc32(each.numpy().tobytes()) for each in image])
    with open(f"steps-{{os.environ['RANK']}}.json", "w") as file:
        json.dump(_steps, file)
    return _forward(self, image, label)


Classifier.forward = _watched
"""
PREPARED = """
import accelerate, torch, transformers
from task import Classifier, ds, shardwright


class Wrapper(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ds.to_torch())


def refusal(function):
    try:
        function()
    except shardwright.UsageError as error:
        return str(error)


arguments = transformers.TrainingArguments("out", per_device_train_batch_size=2)
trainer = transformers.Trainer(Classifier(), arguments, train_dataset=ds.to_torch())
assert "get_train_dataloader" in refusal(trainer.train)
accelerator, images = trainer.accelerator, shardwright.ImageLoader(ds, 2, 8)
for dispatches, dataset, options in [
    (None, ds.to_torch(), {"batch_size": 2}),
    (None, images, {"batch_size": None}),
    (False, ds.to_torch(), {"batch_size": 2, "num_workers": 1}),
    (False, Wrapper(), {"batch_size": 2, "num_workers": 1}),
]:
    accelerator.dataloader_config.dispatch_batches = dispatches
    prepared = accelerator.prepare(torch.utils.data.DataLoader(dataset, **options))
    assert "TorchLoader" in refusal(lambda: [batch for batch in prepared])

# These two are divided once: the first by us, and the second by Accelerate.
labels = shardwright.open(ds.path, features=["label"])
whole = torch.utils.data.DataLoader(labels.to_torch(rank=0, world_size=1), 2)
for loader in (shardwright.TorchLoader(labels.batches(2)), whole):
    assert sum(len(batch["label"]) for batch in accelerator.prepare(loader)) == 30
accelerator.end_training()
"""


@pytest.fixture
def folder(pets, tmp_path):
    samples.build(pets, tmp_path / "data")
    for block in pages.blocks_of(REPOSITORY / "docs/frameworks.md"):
        (tmp_path / block.file).write_text(block.code + WATCH * (block.file == "task.py"))
    return tmp_path


def train(folder, program, world_size, crash_after=-1):
    """Returns a checksum of each image, for each step of all ranks together."""
    status = CRASHED if crash_after >= 0 else 0
    ranks.run(folder, program, world_size, status, CRASH_AFTER=str(crash_after))
    logs = [json.loads((folder / f"steps-{n}.json").read_text()) for n in range(world_size)]
    return [sorted(itertools.chain(*batches)) for batches in zip(*logs, strict=True)]


def unbroken_run(folder, world_size):
    dataset = shardwright.open(folder / "data/image_folder/tfrecord/1.0.0")[:49]
    options = {"mean": 0.45, "std": 0.25, "world_size": world_size}
    loaders = [
        shardwright.ImageLoader(dataset, 16 // world_size, 32, rank=rank, **options)
        for rank in range(world_size)
    ]
    steps = []
    for _ in range(4):
        epoch = list(zip(*loaders, strict=True))
        names = [name for step in epoch for batch in step for name in batch["filename"]]
        assert sorted(names) == sorted(example["filename"] for example in dataset)
        for step in epoch:
            steps.append(sorted(zlib.crc32(x.tobytes()) for each in step for x in each["image"]))
    return steps


def test_ddp_resumes_in_mid_epoch(folder):
    expected = unbroken_run(folder, 2)
    assert train(folder, "with_ddp.py", 2, crash_after=8) == expected[:8]
    assert train(folder, "with_ddp.py", 2) == expected[6:]


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["ddp", "accelerate", "trainer", "lightning"])
def test_a_run_resumes_in_mid_epoch_and_then_after_an_epoch_on_fewer_ranks(name, folder):
    """An epoch has 4 steps, and every third step is saved."""
    expected, program = unbroken_run(folder, 2), f"with_{name}.py"
    assert train(folder, program, 2, crash_after=8) == expected[:8]
    assert train(folder, program, 2, crash_after=7) == expected[6:13]
    assert train(folder, program, 1) == unbroken_run(folder, 1)[12:]


@pytest.mark.frameworks
def test_every_rank_stops_before_accelerate_divides_the_data_again(folder):
    (folder / "prepared.py").write_text(PREPARED)
    ranks.run(folder, "prepared.py", 2, CRASH_AFTER="-1")
