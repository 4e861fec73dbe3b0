"""A host whose own sync work takes longer than the others would wait for it unasked."""

import itertools
from dataclasses import replace

import pytest

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.spec import TrainingOptions
from tests.simulation.daemons import DEADLINES
from tests.simulation.training import world as simulated
from tests.simulation.training.rank import TrainingRank


def misses(monkeypatch, slowness, **job):
    """How often a rank falls behind. Rank 0 is delayed by so many graces before those actions."""

    class Slow(TrainingRank):
        delayed = None

        def _handle(self, event):
            action, self.delayed = self.delayed or super()._handle(event), None
            is_slow = self.slot.rank == 0 and action is not getattr(self, "last", None)
            if is_slow and (graces := slowness.get(type(action))):
                self.last = self.delayed = action
                return a.Sleep(graces * DEADLINES.grace_s)
            return action

    options = TrainingOptions("sync", None, "f32", 1.0)
    plain = simulated.Job(options, 120, 1, 1, False, False, 4, 0, False, False, False, False, 1)
    monkeypatch.setattr(simulated.Job, "draw", lambda rng: replace(plain, **job))
    monkeypatch.setattr(simulated, "TrainingRank", Slow)
    worlds = (simulated.TrainingWorld(seed, ("a commit",)) for seed in itertools.count())
    world = next(each for each in worlds if len(each.slots) == 2)
    return sum(count for (event, _), count in world.run().items() if "fell behind" in event)


@pytest.mark.parametrize("action", [a.Capture, a.Subtract, a.OuterStep])
def test_it_is_waited_for_once_it_has_been_late(monkeypatch, action):
    assert misses(monkeypatch, {action: 5}) in (1, 2)


def test_so_it_is_if_catching_up_makes_it_late_again(monkeypatch):
    assert misses(monkeypatch, {a.Capture: 4, a.AdoptWeights: 9}) in (1, 2, 3)
