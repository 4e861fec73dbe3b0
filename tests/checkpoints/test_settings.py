"""A resume whose settings differ says which ones win, and what it says is what happens."""

import shutil
from functools import partial

import pytest
from torch.optim import Adam
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, MultiStepLR, OneCycleLR, StepLR

from tests.checkpoints.kit import Script
from tests.release.learners import Learner
from tests.release.processes import SAMPLES
from tests.training.kit import mlp

CHECKPOINT_WINS = "the checkpoint's settings win over this script's"
SCRIPT_WINS = "this script's settings win over the checkpoint's"


def losing(runs):
    (event, fields), *others = runs.warnings().items()
    assert (event, others) == (CHECKPOINT_WINS, [])
    assert "--from" in fields.pop("advice")
    return fields


@pytest.mark.parametrize(
    "scheduler",
    [None, partial(CosineAnnealingLR, T_max=12), partial(OneCycleLR, max_lr=1, total_steps=12)],
    ids=["by hand", "cosine", "one cycle"],
)
def test_the_same_script_is_told_nothing_though_its_rate_has_moved(runs, scheduler):
    for stop_at in (1, 2, None):
        runs.next("first")
        script = Script(scheduler=scheduler)

        def decay(epoch, group=script.optimizer.param_groups[0]):
            group["lr"] *= 1 if scheduler else 0.5

        script.train(3, stop_at, decay)
        assert len(script.epochs) == 1
        assert runs.warnings() == {}


def test_the_checkpoints_group_settings_win_at_every_resume(runs):
    Script().train(4, stop_at=1)
    for stop_at in (2, 3):
        runs.next("first")
        script = Script(optimizer=partial(Adam, lr=0.5, betas=(0.8, 0.999))).train(4, stop_at)
        assert losing(runs) == {"lr": "0.001, not 0.5", "betas": "0.9, 0.999, not 0.8, 0.999"}
        assert script.rates == [0.001] * 4
        assert script.optimizer.param_groups[0]["betas"] == (0.9, 0.999)
    runs.next("first")
    Script().train(4)
    assert runs.warnings() == {}


@pytest.mark.parametrize(
    ("kind", "name", "old", "new", "told"),
    [
        (CosineAnnealingLR, "T_max", 8, 80, "8, not 80"),
        (LinearLR, "total_iters", 8, 6, "8, not 6"),
        (MultiStepLR, "milestones", [2, 6], [2, 7], "2, 6, not 2, 7"),
    ],
)
def test_the_checkpoints_scheduler_wins(runs, kind, name, old, new, told):
    whole = Script(scheduler=partial(kind, **{name: old})).train()
    runs.next("second")
    Script(scheduler=partial(kind, **{name: old})).train(stop_at=1)
    runs.next("second")
    resumed = Script(scheduler=partial(kind, **{name: new})).train()
    assert losing(runs) == {f"scheduler.{name}": told}
    assert resumed.rates == whole.rates[4:]


def test_the_scripts_epochs_and_options_win(runs):
    Script().train(2, stop_at=1)
    runs.next("first")
    resumed = Script(policy="cadence", wire="f32", gamma=0.5).train(3)
    told = {"policy": "cadence, not sync", "gamma": "0.5, not 1.0", "epochs": "3, not 2"}
    assert runs.warnings() == {SCRIPT_WINS: told}
    assert resumed.epochs == [1, 2]


def test_the_scripts_schedule_wins_with_a_loader_of_another_length(runs):
    def smaller_batches():
        cosine = partial(CosineAnnealingLR, T_max=24)
        return Script(optimizer=partial(Adam, lr=0.5), scheduler=cosine, batch=4)

    Script(scheduler=partial(CosineAnnealingLR, T_max=12)).train(3, stop_at=1)
    runs.next("first")
    rates = smaller_batches().train(3, stop_at=2).rates
    told = {"lr": "0.5, not 0.001", "scheduler.T_max": "24, not 12", "batches": "8, not 4"}
    assert runs.warnings() == {SCRIPT_WINS: told}
    runs.next("first")
    rates += smaller_batches().train(3).rates
    assert runs.warnings() == {}
    runs.next("whole")
    assert rates == pytest.approx(smaller_batches().train(3).rates[8:])


def test_in_a_loop_of_steps_the_scripts_count_and_the_checkpoints_scheduler_win(runs):
    def script(steps):
        return Script(scheduler=partial(LinearLR, total_iters=steps))

    whole = script(12).count(16)
    runs.next("second")
    rates = script(12).count(12, stop_at=4).rates
    runs.next("second")
    rates += script(12).count(12, stop_at=8).rates
    assert runs.warnings() == {}
    runs.next("second")
    rates += script(16).count(16).rates
    told = runs.warnings()
    assert told[SCRIPT_WINS] == {"steps": "16, not 12"}
    assert told[CHECKPOINT_WINS]["scheduler.total_iters"] == "12, not 16"
    assert rates == pytest.approx(whole.rates)


def test_the_checkpoints_rate_wins_under_a_scheduler_that_join_was_not_given(runs):
    for lr, stop_at in [(0.001, 1), (0.5, None)]:
        runs.next("first")
        script = Script(optimizer=partial(Adam, lr=lr))
        CosineAnnealingLR(script.optimizer, 8)
        script.train(stop_at=stop_at)
    assert losing(runs) == {"lr": "0.001, not 0.5"}
    assert script.rates == [0.001] * 4


@pytest.mark.slow
def test_the_scripts_rate_wins_under_lightning_which_replays_its_scheduler(runs):
    import lightning

    from flodl_py.lightning import FlodlCallback

    class Module(lightning.LightningModule):
        def __init__(self, lr, fails_in):
            super().__init__()
            self.net, self.lr, self.fails_in, self.rates = mlp(), lr, fails_in, []

        def training_step(self, batch, _):
            if self.current_epoch == self.fails_in:
                raise InterruptedError
            self.rates.append(self.optimizers().param_groups[0]["lr"])
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            optimizer = Adam(self.parameters(), self.lr)
            return [optimizer], [StepLR(optimizer, 1, 0.5)]

    def rates(module):
        callbacks = [FlodlCallback(policy="sync")]
        options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        lightning.Trainer(max_epochs=2, callbacks=callbacks, **options).fit(module, Script().loader)
        return module.rates

    with pytest.raises(InterruptedError):
        rates(Module(0.001, fails_in=1))
    runs.next("first")
    assert rates(Module(0.5, fails_in=None)) == [0.25] * 4
    assert runs.warnings() == {SCRIPT_WINS: {"lr": "0.5, not 0.001"}}


def test_the_rate_of_a_checkpoint_of_version_1_is_compared(runs):
    folder = runs.folder("default") / "checkpoint-000001"
    shutil.copytree(SAMPLES / "checkpoint_version_1", folder)
    runs.next("default")
    changed = Learner()
    changed.optimizer.param_groups[0]["initial_lr"] = 0.5
    changed.train()
    assert losing(runs) == {"lr": "0.01, not 0.5"}
