"""What the ranks run. Each takes a `say` for the test to wait on, and returns what it saw."""

import os
import runpy
import time
from pathlib import Path
from unittest import mock

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.utils import parameters_to_vector
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Sampler

from flodl_py import Run
from flodl_py._localsgd.gradient_sync import GradientSync
from flodl_py.lightning import FlodlCallback
from tests.harness.processes import wait_until
from tests.lightning.mistakes import refusals
from tests.training.kit import Gate, Tally, mlp, regression
from tests.training.plans import follow, strategy_of

__all__ = ["divide", "example", "refusals", "regress", "tally"]

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Pace(lightning.Callback):
    """Slows a rank down, and says when a window with work of its own has been committed."""

    def __init__(self, say, pause_s, gated):
        self.say, self.pause_s, self.gate = say, pause_s, Gate("gate") if gated else lambda: None
        self.epochs, self.batches, self.in_window = [], 0, 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs.append(trainer.current_epoch)
        self.say(f"epoch {trainer.current_epoch}")

    def on_train_batch_end(self, trainer, *_):
        self.batches += 1
        if run := getattr(trainer.strategy, "_run", None):
            before, self.in_window = self.in_window, run._driver.local.counter.batches
            if self.in_window <= before:
                self.say("window")
        self.gate()
        time.sleep(self.pause_s)


class Tallying(lightning.LightningModule):
    def __init__(self, size, epochs):
        super().__init__()
        self.size, self.tally = size, Tally(size * epochs)

    def training_step(self, indices):
        return self.tally(indices + self.current_epoch * self.size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Backwards(Sampler):
    def __init__(self, size):
        self._size = size

    def __len__(self):
        return self._size

    def __iter__(self):
        return reversed(range(self._size))


def tally(
    say,
    size,
    epochs,
    pause_s=0.0,
    gated=False,
    policy="cadence",
    workers=0,
    plan=(),
    sampled=None,
    **options,
):
    follow(*plan)
    module, pace = Tallying(size, epochs), Pace(say, pause_s, gated)
    trainer = lightning.Trainer(
        callbacks=[FlodlCallback(outer="average", policy=policy), pace],
        **QUIET | {"max_epochs": epochs, "logger": False, "enable_checkpointing": False} | options,
    )
    sampling = {
        None: {"batch_size": 4, "shuffle": True},
        "sampler": {"batch_size": 4, "sampler": Backwards(size)},
        "batch_sampler": {
            "batch_sampler": [list(range(i, min(i + 4, size))) for i in range(0, size, 4)]
        },
    }
    trainer.fit(module, DataLoader(range(size), num_workers=workers, **sampling[sampled]))
    return {"sums": module.tally.sums.tolist(), "epochs": pace.epochs, "batches": pace.batches}


class Data(lightning.LightningDataModule):
    def prepare_data(self):
        os.close(os.open("download", os.O_CREAT | os.O_EXCL))  # fails if two ranks are at it
        time.sleep(0.05)
        Path("download").unlink()

    def train_dataloader(self):
        return DataLoader(regression(402), 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(regression(64, seed=1), 64)


class Regressor(lightning.LightningModule):
    def __init__(self, schedule, stalls):
        super().__init__()
        self.net, self.schedule, self.stalls = mlp(), schedule, stalls
        self.rates, self.validations = [], []

    def loss(self, batch):
        return (self.net(batch[0]) - batch[0].sum(1, keepdim=True)).square().mean()

    def training_step(self, batch):
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.rates.append([self.global_step, rate])
        self.log("loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch):
        if self.stalls and not self.trainer.sanity_checking:
            wait_until(Path("gate").exists, "the test lets this validation end")
        self.log_dict({"val_loss": (loss := self.loss(batch)), "flat": 1.0})
        self.validations.append([self.global_step, loss.item()])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        if self.schedule == "plateau":
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "flat"}]
        if self.schedule == "epoch":
            return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.8)]
        cosine = lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


def regress(
    say,
    schedule="step",
    pause_s=0.0,
    gated=False,
    patience=None,
    saver=None,
    stalls=False,
    **options,
):
    logged, log = set(), Run.log
    Run.log = lambda run, **metrics: (logged.update(metrics), log(run, **metrics))
    module, pace = Regressor(schedule, stalls), Pace(say, pause_s, gated)
    saver = ModelCheckpoint("saved", **saver or {})
    stoppers = [EarlyStopping("flat", patience=patience)] if patience else []
    callbacks = [FlodlCallback(), pace, saver, *stoppers]
    trainer = lightning.Trainer(callbacks=callbacks, **QUIET | {"logger": False} | options)
    trainer.fit(module, Data())
    trainer.save_checkpoint(f"final-{os.getenv('RANK')}.ckpt")
    best = torch.load(saver.best_model_path)["state_dict"] if saver.best_model_path else {}
    return {
        "weights": [tensor.tolist() for tensor in module.state_dict().values()],
        "best": [tensor.tolist() for tensor in best.values()],
        "rates": module.rates,
        "validations": module.validations,
        "epochs": pace.epochs,
        "batches": pace.batches,
        "ended_at": [trainer.current_epoch, trainer.global_step],
        "logged": sorted(logged),
    }


class Divisible(Regressor):
    def __init__(self, schedule, skips):
        super().__init__(schedule, stalls=False)
        self.skips, self.strategies = skips, []

    def training_step(self, batch):
        if run := getattr(self.trainer.strategy, "_run", None):
            self.strategies.append(strategy_of(run))
        loss = super().training_step(batch)
        if self.skips is None:
            return loss
        # Rank 1's part adds nothing, as a zero or by giving no loss, once the shares are settled.
        is_left_out = run.rank == 1 and self.current_epoch == 2 and self.global_step % 2
        return loss if not is_left_out else None if self.skips else 0 * loss


def divide(
    say,
    flodl,
    plan=(),
    size=203,
    batch=12,
    schedule="step",
    skips=None,
    patience=None,
    stalls=False,
    scales=False,
    **options,
):
    """In the dataset's order and from the same weights, so that it compares with one process."""
    follow(*plan)
    torch.manual_seed(0)
    module, saver = Divisible(schedule, skips), ModelCheckpoint(f"saved-{os.getpid()}")
    module.stalls, start = stalls, parameters_to_vector(module.parameters()).detach()
    stoppers = [EarlyStopping("flat", patience=patience)] if patience else []
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))] if scales else []
    trainer = lightning.Trainer(
        callbacks=[FlodlCallback(**flodl), saver, *stoppers],
        plugins=plugins,
        **QUIET | {"logger": False, "max_epochs": 3, "gradient_clip_val": 0.5} | options,
    )
    loaders = DataLoader(regression(size), batch), DataLoader(regression(64, seed=1), 64)
    finish = GradientSync.finish
    with mock.patch.object(GradientSync, "finish", autospec=True, side_effect=finish) as syncs:
        trainer.fit(module, *loaders)
    best = torch.load(saver.best_model_path)["state_dict"]
    run = getattr(trainer.strategy, "_run", None)
    return {
        "move": (parameters_to_vector(module.parameters()) - start).tolist(),
        "best": (parameters_to_vector(best.values()) - start).tolist(),
        "best_name": Path(saver.best_model_path).name,
        "rates": module.rates,
        "validations": module.validations,
        "strategies": module.strategies,
        "syncs": syncs.call_count,
        "outer": run and str(run._driver.local.options.outer),
        "ended_at": [trainer.current_epoch, trainer.global_step],
    }


def example(say, path):
    module = runpy.run_path(path, run_name="__main__")["model"]
    return [tensor.tolist() for tensor in module.state_dict().values()]
