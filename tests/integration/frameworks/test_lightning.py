"""Lightning resumes each kind of loader from each kind of checkpoint, as if unbroken."""

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shardwright
from shardwright.schema.field import Field
from tests.integration.frameworks import ranks
from tests.support import rows

pytestmark = pytest.mark.frameworks

LOADERS = {
    "itself": lambda ds: ds.batches(4, shuffle=True, seed=1),
    "TorchLoader": lambda ds: shardwright.TorchLoader(ds.to_torch(), batch_size=4, num_workers=2),
    "DataLoader": lambda ds: torch.utils.data.DataLoader(ds.to_torch(), 4),
    "workers": lambda ds: torch.utils.data.DataLoader(
        ds.to_torch(loader_batch_size=4), 4, num_workers=2, persistent_workers=True
    ),
    "of batches": lambda ds: torch.utils.data.DataLoader(ds.batches(4, shuffle=True, seed=1), None),
    "stateful": lambda ds: StatefulDataLoader(ds.to_torch(), 4),
}
# The options of the trainer and of its ModelCheckpoint. An epoch has 4 steps.
SAVING = {
    "after an epoch": ({}, {}),
    "after a step": ({}, {"every_n_train_steps": 2}),
    "after validation": ({"val_check_interval": 2}, {}),
}
ON_TWO_RANKS = """
import lightning, shardwright, torch

ds = shardwright.open("rows")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen.append(batch["n"].tolist())
        return self.weight.sum()

    def validation_step(self, batch):
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


module, train = Module(), shardwright.TorchLoader(ds.batches(1, shuffle=True, seed=0))
validation = torch.utils.data.DataLoader(ds.batches(1), None)
trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=2, limit_train_batches=3)
trainer.fit(module, train, validation)
expected = []
for epoch in range(2):
    train.set_epoch(epoch)
    expected += [batch["n"].tolist() for batch in train][:3]
assert module.seen == expected
"""


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return rows.store(tmp_path_factory.mktemp("rows"), [Field("n", "int")], numbered(14))


def numbered(count):
    return [{"n": number} for number in range(count)]


def fit(loader, folder, checkpoint=None, saving=None, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch):
            self.seen.append(batch["n"].tolist())
            return self.weight.sum()

        def validation_step(self, batch):
            return None

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, **saving or {}
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer, module = lightning.Trainer("cpu", callbacks=saver, **quiet, **options), Module()
    trainer.fit(module, loader, [0], ckpt_path=checkpoint)
    return module.seen


@pytest.mark.parametrize("when", SAVING)
@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_has_the_order_of_an_unbroken_run(kind, when, dataset, tmp_path):
    options, saving = SAVING[when]
    unbroken = fit(LOADERS[kind](dataset), tmp_path, saving=saving, max_epochs=4, **options)
    assert len({str(unbroken[start : start + 4]) for start in range(0, 16, 4)}) == 4
    for step in [8] if when == "after an epoch" else [6, 8]:
        checkpoint, loader = tmp_path / f"step={step}.ckpt", LOADERS[kind](dataset)
        resumed = fit(loader, tmp_path / "again", checkpoint, max_epochs=4, **options)
        # torchdata restores its ended pass there, so Lightning spends an epoch on no batch.
        is_short = (kind, when, step) == ("stateful", "after a step", 8)
        assert resumed == unbroken[step : 12 if is_short else 16], step


@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_that_max_steps_ended_goes_on(kind, dataset, tmp_path):
    unbroken = fit(LOADERS[kind](dataset), tmp_path / "whole", max_steps=14)
    for step in (6, 8):
        fit(LOADERS[kind](dataset), tmp_path, max_steps=step)
        checkpoint = tmp_path / f"step={step}.ckpt"
        resumed = fit(LOADERS[kind](dataset), tmp_path / "again", checkpoint, max_steps=14)
        assert resumed == unbroken[step:], step


def test_a_resume_stops_if_workers_have_cut_the_batches(dataset, tmp_path):
    def loader():
        return torch.utils.data.DataLoader(dataset.to_torch(), 4, num_workers=2)

    fit(loader(), tmp_path, saving={"every_n_train_steps": 1}, max_epochs=1)
    with pytest.raises(shardwright.UsageError, match="loader_batch_size=4"):
        fit(loader(), tmp_path / "again", tmp_path / "step=1.ckpt", max_epochs=1)


def test_two_ranks_may_leave_passes_unfinished(tmp_path):
    """The sanity check does so with the validation data, and `limit_train_batches` in training."""
    (tmp_path / "rows").mkdir()
    rows.store(tmp_path / "rows", [Field("n", "int")], numbered(14))
    (tmp_path / "train.py").write_text(ON_TWO_RANKS)
    ranks.run(tmp_path, "train.py", 2)
