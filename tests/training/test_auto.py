"""`policy="auto"` and the automatic outer step, with real scripts on a cluster in virtual time."""

import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import flodl_py
from benchmarks.speedup.script import FIXED, Machine
from benchmarks.speedup.virtual import VirtualCluster
from flodl_py._localsgd.link import relative_bytes
from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.strategy import Strategy
from flodl_py._training import user_objects
from tests.training.kit import assert_identical, fit, mlp, regression

BATCH, STEPS = 16, 200


class Script:
    def __init__(self, steps=STEPS):
        torch.manual_seed(0)
        self.model = self.make_model()
        self.optimizer = self.make_optimizer()
        self.loader = DataLoader(regression(steps * BATCH), BATCH)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1.0, 0.0, steps)
        self.sizes, self.settings = [], []

    def make_model(self):
        return mlp(nn.Tanh(), nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 0.01)

    def train_on(self, batches, after_step=lambda script: None):
        for batch in batches:
            fit(self.model, self.optimizer, batch)
            self.settings.append(dict(self.optimizer.param_groups[0], params=None))
            self.scheduler.step()
            self.sizes.append(len(batch[0]))
            after_step(self)
        return self

    def loss(self):
        x, y, _ = regression(1000, seed=1).tensors
        return (self.model.eval()(x) - y).square().mean().item()


class Trial:
    def __init__(self, speeds, sync, *, fixed=FIXED, kind=Script, after_step=None, **options):
        self.scripts = [kind() for _ in speeds]
        values = sum(weight.numel() for weight in self.scripts[0].model.parameters())
        self.cluster = VirtualCluster(len(speeds), sync, values)
        self.machines = [Machine(self.cluster.spend, speed, fixed) for speed in speeds]
        self._options, self._after_step = {"policy": "auto"} | options, after_step
        for machine, script in zip(self.machines, self.scripts, strict=True):
            machine.pace(script.model, BATCH)
        self.time = self.cluster.run([lambda s=script: self._train(s) for script in self.scripts])
        assert_identical([script.model for script in self.scripts])
        assert sum(sum(script.sizes) for script in self.scripts) == len(
            self.scripts[0].loader.dataset
        )

    def _train(self, script):
        given = (script.model, script.optimizer, script.loader, script.scheduler)
        run = flodl_py.join(*given, **self._options)
        for _ in run.epochs(1):
            script.train_on(run.loader, lambda _: self._after_step and self._after_step(self))

    def logged(self, event):
        return [log.fields for log in self.cluster.logs if log.event == event]

    @property
    def choices(self):
        return [fields["strategy"] for fields in self.logged("strategy chosen")]


def alone(kind=Script, steps=STEPS):
    script = kind(round(steps))
    return script.train_on(script.loader)


def test_a_fast_link_gets_exact_steps_on_shares_by_speed():
    trial = Trial((1, 0.5, 0.5), 0.03)
    assert trial.choices == ["exact, on 3 ranks"]
    assert [script.sizes[-1] for script in trial.scripts] == [8, 4, 4]
    assert trial.scripts[0].loss() < alone(steps=1.25 * trial.time).loss()
    assert trial.time < STEPS / 1.5


def test_a_slower_link_gets_windows_that_overlap_their_rounds_and_the_script_sees_no_scaling():
    trial, one = Trial((1, 0.5, 0.5), 2), alone()
    (chosen,) = trial.logged("strategy chosen")
    assert chosen["strategy"].startswith("divided batches on 3 ranks, in overlapped windows")
    why = re.fullmatch(r"a step takes .* and 57.5 ms divided, and a sync (.+) ms", chosen["why"])
    assert float(why[1]) == pytest.approx(2 + 198 * relative_bytes(chosen["wire"]), rel=0.3)
    assert all(script.settings == one.settings for script in trial.scripts)
    assert trial.scripts[0].loss() < alone(steps=1.25 * trial.time).loss()
    assert trial.time < STEPS / 1.5


def test_a_machine_that_would_slow_the_run_rests():
    trial = Trial((0.05, 1), 0.1)
    assert trial.choices == ["rank 1 alone"]
    assert len(trial.scripts[0].sizes) <= 3
    assert trial.time < STEPS + 20


def test_a_step_that_takes_as_long_on_less_is_not_divided():
    trial = Trial((1, 1, 1), 0.1, fixed=1)
    assert trial.choices[-1].startswith(("whole batches", "rank 0 alone"))
    assert trial.scripts[0].sizes[-1] == BATCH


def test_it_chooses_again_when_a_machine_slows_down():
    def slow_down(trial):
        if len(trial.scripts[1].sizes) == 40:
            trial.machines[1].speed = 0.02

    trial = Trial((1, 1), 0.03, after_step=slow_down)
    assert trial.choices == ["exact, on 2 ranks", "rank 0 alone"]
    assert len(trial.scripts[1].sizes) < 70


class NearTheEdge(Script):
    """Plain SGD, at a rate that is good alone and diverges on a slice or at a shorter momentum."""

    def make_model(self):
        return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)


@pytest.mark.parametrize(
    ("speeds", "sync", "policy"),
    [((1, 0.5, 0.5), 1, "auto"), ((1, 1, 1, 1), 10, "auto"), ((1, 0.15), 1, "cadence")],
)
def test_plain_sgd_is_given_nothing_that_it_may_not_stand(speeds, sync, policy):
    trial = Trial(speeds, sync, kind=NearTheEdge, policy=policy)
    assert trial.scripts[0].loss() < alone(NearTheEdge, STEPS / 8).loss()


class QuickToConverge(Script):
    """Each rank reaches the optimum within a window, so all of them agree on the way there."""

    def make_model(self):
        return nn.Linear(4, 1)

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.2)


def test_the_outer_step_does_not_overshoot_where_the_ranks_agree(monkeypatch):
    sizes, plan = [], Strategy("divided", dict.fromkeys(range(4), 4), 20, "f32")
    monkeypatch.setattr(Planner, "_choice", lambda *_: plan)
    monkeypatch.setattr(user_objects, "_stabiliser", lambda _: "batch norm")

    def watch(trial):
        sizes.append(trial.scripts[0].model.weight.abs().max().item())

    trial = Trial((1,) * 4, 0.03, kind=QuickToConverge, after_step=watch)
    assert max(sizes) < 1
    assert trial.scripts[0].loss() == pytest.approx(alone(QuickToConverge).loss(), rel=0.02)


class WithAverage(Script):
    """With a frozen weight for the script to write to, as it would a running mean."""

    def make_model(self):
        model = mlp()
        model.average = nn.Parameter(torch.zeros(1), requires_grad=False)
        return model


def test_the_final_frozen_weights_are_those_of_a_rank_that_trained():
    def update(trial):
        for script in trial.scripts:
            script.model.average.fill_(len(script.sizes))

    trial = Trial((0.05, 1), 0.1, kind=WithAverage, after_step=update)
    assert trial.choices == ["rank 1 alone"]
    assert trial.scripts[0].model.average == STEPS


def test_exact_ranks_are_told_once_if_their_rates_differ():
    class ByHand(Script):
        def __init__(self):
            super().__init__(steps=20)
            self.scheduler = None

        def train_on(self, batches, after_step):
            for batch in batches:
                self.sizes.append(len(batch[0]))
                loss = fit(self.model, self.optimizer, batch)
                self.optimizer.param_groups[0]["lr"] = 0.01 * loss.item()

    logs = Trial((1, 1), 0.03, kind=ByHand, policy="exact").cluster.logs
    assert ["rates differ" in log.event for log in logs if log.level == "warning"] == [True]
