"""Optimizers that step the model beside the one given to `join`, around it, or in its place."""

import contextlib
import itertools
import threading

import pytest
import torch
from torch.optim import SGD, Adam, RMSprop
from torch.utils.data import DataLoader

import flodl_py
from tests.harness.cluster import Cluster, in_background
from tests.training.kit import mlp, regression

BATCHES, EPOCHS = 4, 3
_runs = itertools.count()


class Script:
    """The first layer has the optimizer that joins, and the last layer has the `others`."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.model, self.steps = mlp(), [0]
        self.joined = Adam(self.model[0].parameters(), 0.01)
        self.others = self.make_others()
        self.extra = [self.steps]

    def make_others(self):
        return [Adam([parameter], 0.01) for parameter in self.model[2].parameters()]

    def begin_epoch(self):
        pass

    def step(self):
        for optimizer in (self.joined, *self.others):
            optimizer.step()

    def train(self, stop_at=None, after_step=lambda: None, batches=BATCHES):
        loader = DataLoader(regression(8 * batches), 8)
        options = {"policy": "sync", "outer": "average", "extra_state": self.extra}
        run = flodl_py.join(self.model, self.joined, loader, **options)
        with contextlib.closing(run.epochs(EPOCHS)) as epochs:
            for _ in epochs:
                self.begin_epoch()
                for x, y, _ in run.loader:
                    if self.steps[0] == stop_at:
                        return self
                    self.model.zero_grad()
                    (self.model(x) - y).square().mean().backward()
                    self.step()
                    self.steps[0] += 1
                    after_step()
                if self.steps[0] == stop_at:
                    break
        return self


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.base = Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()


class Wrapping(Script):
    def make_others(self):
        self.joined = Wrapper(self.model.parameters())
        return []


class Replacing(Script):
    def begin_epoch(self):
        self.others = self.make_others()


class ReplacingLate(Script):
    def begin_epoch(self):
        if self.steps[0] == 2 * BATCHES:
            self.others = [Adam([p], 0.01, amsgrad=True) for p in self.model[2].parameters()]


class Decaying(Script):
    def make_others(self):
        return [RMSprop(self.model[2].parameters(), 0.01)]

    def step(self):
        super().step()
        self.others[0].param_groups[0]["lr"] *= 0.9


class TakingTurns(Script):
    def make_others(self):
        return [RMSprop(self.model[2].parameters(), 0.01) for _ in range(2)]


class Unsendable(Script):
    def make_others(self):
        optimizer = SGD(self.model[2].parameters())
        optimizer.state[self.model[2].bias]["projector"] = object()
        return [optimizer]


def in_extra_state(kind):
    def make(seed=0):
        script = kind(seed)
        script.extra.append(script.others)
        return script

    return make


@pytest.fixture(scope="module")
def _storing_daemons(tmp_path_factory):
    with contextlib.closing(Cluster([1], flags=["--state", tmp_path_factory.mktemp("s")])) as made:
        yield made.start()


@pytest.fixture
def resumed(_storing_daemons, monkeypatch):
    """Trains a script to its end in a run of its own, as a new script after each of `stops`."""
    hosts = _storing_daemons
    for name, value in (hosts.env | {"FLODL_RELAY": hosts.relay_addresses[0]}).items():
        monkeypatch.setenv(name, value)

    def train(kind, stops):
        monkeypatch.setenv("FLODL_RUN", f"run {next(_runs)}")
        for seed, stop in enumerate([*stops, None]):
            script = kind(seed).train(stop)
            hosts.controller.wait_for("run ended", len(hosts.controller.events("run formed")))
        return script

    return train


@pytest.mark.parametrize(
    ("kind", "stops"),
    [
        (Script, [4, 6, 6]),  # the last stores a state that it has only held
        (Wrapping, [6]),
        (Replacing, [4, 6, 8]),
        (ReplacingLate, [8]),
        (in_extra_state(Decaying), [6]),
        (in_extra_state(TakingTurns), [6]),
    ],
)
def test_a_resumed_training_ends_as_if_it_had_never_stopped(resumed, capsys, kind, stops):
    whole, broken = (resumed(kind, each).model.state_dict() for each in ([], stops))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    assert "an optimizer" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "count", "words"),
    [
        (Decaying, 1, ["RMSprop of 2.bias", "settings differ", "a list of the optimizers"]),
        (TakingTurns, 2, ["RMSprop of 2.bias", "not copied or stored", "a list of the optimizers"]),
        (Unsendable, 2, ["SGD of 2.bias", "not copied or stored", "2.bias/projector is a object"]),
    ],
)
def test_what_cannot_be_carried_is_named_once_by_each_script(resumed, capsys, kind, count, words):
    assert resumed(kind, [6]).steps == [BATCHES * EPOCHS]
    log = capsys.readouterr().err
    warnings = [line for line in log.splitlines() if "an optimizer" in line]
    assert "resumed from a checkpoint" in log
    assert len(warnings) == count
    assert all(word in line for line in warnings for word in words)


def test_a_late_joiners_other_optimizers_go_on_from_the_donors(world, gate):
    world(1)
    founder, late, begun, behind = Script(), Script(), threading.Event(), []

    def hold_back():
        if founder.steps[0] > 2:
            begun.set()
            gate()

    def compare():
        gate.open()
        behind.extend(late.steps[0] - s["step"] for o in late.others for s in o.state.values())

    founding = in_background(founder.train, after_step=hold_back, batches=30)
    assert begun.wait(60)
    late.train(after_step=compare, batches=30)
    founding.result(60)
    assert behind
    assert not any(behind)


def test_another_optimizer_that_nan_has_reached_is_mended(world):
    class Spoiled(Script):
        draws = itertools.count()

        def step(self):
            if next(self.draws) == 2:
                self.model[2].bias.grad.fill_(torch.nan)
            super().step()

    world(1)
    assert Spoiled().train().model[2].bias.isfinite().all()
