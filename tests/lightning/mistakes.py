"""Scripts that a run cannot honour, by the words with which each is to be refused."""

import lightning
import torch
from lightning.pytorch import callbacks
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils import data

from flodl_py import ConfigError
from flodl_py.lightning import FlodlCallback

ROWS = torch.ones(8, 1)
WHOLE = data.DataLoader(ROWS, 2)


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Several(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], lr=0.1) for parameter in self.parameters()]


class Idle(Plain):
    def configure_optimizers(self):
        return None


class Searching(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class Fetching(Plain):
    def training_step(self, dataloader_iter):
        return self.layer(next(dataloader_iter)[0]).sum()


class Plateauing(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = {"scheduler": ReduceLROnPlateau(optimizer), "monitor": "x", "interval": "step"}
        return [optimizer], [plateau]


class Skipping(Plain):
    def on_train_batch_start(self, *_):
        return -1


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def fit(module=Plain, loader=WHOLE, also=(), ckpt_path=None, flodl=None, times=1, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        enable_model_summary=False,
        callbacks=[FlodlCallback(**flodl or {}), *also],
        **quiet | options,
    )
    for _ in range(times):
        trainer.fit(module(), loader, ckpt_path=ckpt_path)


def sampled(sampler):
    return data.DataLoader(ROWS, 2, sampler=sampler)


MISTAKES = {
    "DDPStrategy": {"devices": 2},
    "ckpt_path": {"ckpt_path": "earlier.ckpt"},
    "several optimizers": {"module": Several},
    "no optimizer": {"module": Idle},
    "dataloader_iter": {"module": Fetching},
    "ReduceLROnPlateau": {"module": Plateauing},
    "2 train loaders": {"loader": [data.DataLoader(ROWS), data.DataLoader(ROWS)]},
    "must be a torch.utils.data.DataLoader": {"loader": iter(ROWS)},
    "IterableDataset": {"loader": data.DataLoader(Stream())},
    "DistributedSampler": {"loader": sampled(data.DistributedSampler(ROWS, 2, 0))},
    "reload_dataloaders_every_n_epochs": {"reload_dataloaders_every_n_epochs": 1},
    "StochasticWeightAveraging": {"also": [callbacks.StochasticWeightAveraging(0.1)]},
    "LearningRateFinder": {"also": [callbacks.LearningRateFinder()]},
    "one FlodlCallback": {"also": [FlodlCallback()]},
    "policy": {"flodl": {"policy": "fast"}},
    "min_batch": {"flodl": {"min_batch": 0}},
    "LBFGS": {"module": Searching, "flodl": {"policy": "exact"}},
    "extra_state": {"flodl": {"extra_state": 3}},
    "returns -1": {"module": Skipping},
    "fit() once": {"times": 2},
}


def refusals(say):
    earlier = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, barebones=True)
    earlier.fit(Plain(), WHOLE)
    earlier.save_checkpoint("earlier.ckpt")
    messages = {}
    for words, options in MISTAKES.items():
        try:
            fit(**options)
            messages[words] = "It trained."
        except ConfigError as error:
            messages[words] = str(error)
    return messages
