"""A rank that rests gets no epochs, so it cannot see what makes the others' scripts stop."""

import pytest
import torch
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._localsgd.planner import Planner
from tests.harness.cluster import each
from tests.training import plans
from tests.training.kit import assert_identical, fit, mlp, regression

EPOCHS = 5


class Script:
    def __init__(self, stop):
        self.model, self.stop, self.epochs = mlp(), stop, []
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def train(self):
        loader = DataLoader(regression(160), 8)
        run = flodl_py.join(self.model, self.optimizer, loader, policy="auto")
        self.rank = run.rank
        self.loop(run)
        self.is_leader = run.is_leader
        return self

    def loop(self, run):
        for epoch in run.epochs(EPOCHS):
            self.epochs.append(epoch)
            for index, batch in enumerate(run.loader):
                if self.stop == "within a step" and (run.rank, epoch, index) == (0, 2, 7):
                    return
                fit(self.model, self.optimizer, batch)
                if self.stop == "after a step" and (epoch, index) == (2, 7):
                    return
            if self.stop == "after an epoch" and len(self.epochs) == 3:
                return


@pytest.fixture
def trained(world, monkeypatch):
    monkeypatch.setattr(Planner, "_choice", Planner._choice)  # so that it is put back
    plans.follow(("divided", [8, 0], True))
    world(2)
    return lambda stop: sorted(
        each([Script(stop), Script(stop)], Script.train), key=lambda s: s.rank
    )


@pytest.mark.parametrize("stop", ["after an epoch", "after a step"])
def test_it_stops_with_the_rank_that_trains(trained, stop):
    trainer, resting = trained(stop)
    assert (trainer.epochs, resting.epochs) == ([0, 1, 2], [0])
    assert (trainer.is_leader, resting.is_leader) == (True, False)
    assert_identical([trainer.model, resting.model])


def test_it_takes_over_from_one_that_fails_within_a_step(trained):
    _, resting = trained("within a step")
    assert (resting.epochs, resting.is_leader) == ([0, 2, 3, 4], True)
