"""A rank that goes wrong, and what the guard must then do.

Its faults hit only the `dense` weights, so the tally still shows that each sample counts once.
"""

import msgspec
import numpy as np

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.gradient_sync import GradientNote
from flodl_py._localsgd.move import GradientSizes
from flodl_py._localsgd.report import WindowReport
from flodl_py._localsgd.verdicts import DOUBTED, REJECTED

INNOCENT = "a sound rank is rejected"
LET_IN = "a wrong rank's work is taken, though a sound rank was there to compare with"
UNREPAIRED = "a rank that was rejected steps on with its own optimizer"
_GARBAGE = np.array([1e12, -3e11, 7e10, 9e11] * 3, np.float32)  # of which a wire rounds much away
_SOUND = 1e6  # at most, in any weight or gradient
PATHS = {
    "a window is sent again without a wrong rank": (REJECTED, "as far as the others"),
    "a rank alone is found wrong": (REJECTED, "as far as any rank had"),
    "a wrong gradient is left out of an exact step": (REJECTED, "its gradient"),
    "a wrong exact step is noticed": (REJECTED, "its last step"),
    "a partial window has a wrong rank": ("a wrong rank", "in a partial window"),
    "a wrong rank rests": ("a wrong rank", "rests"),
    "a wrong rank is repaired": ("a wrong rank", "is repaired"),
}


def go_wrong(world):
    """Always on one machine, since the guard lets a third suspect through."""
    world.wrong_slot = world.wrong_slot or world.random.choice(world.slots)
    kind = world.random.choice(("weights", "rate", "gradient"))
    world.wrong_slot.process.health.begin(kind, lasts=world.random.random() < 0.5)


class Health:
    def __init__(self, rank):
        self.was_wrong = self.is_rejected = False
        self._rank, self._world, self._model = rank, rank.world, rank.model
        self._kind, self._lasts = None, False  # through a repair
        self._sample = None

    def begin(self, kind, *, lasts):
        self._kind, self._lasts, self.was_wrong = kind, lasts, True

    def after_backward(self, name):
        if (self._kind, name) == ("gradient", "dense"):
            self._model.gradients[name] += _GARBAGE

    def after_step(self):
        assert not self.is_rejected, UNREPAIRED
        if self._kind in ("weights", "rate"):
            self._model.dense += _GARBAGE
        if self._kind == "weights" and not self._lasts:
            self._kind = None

    def measure(self, action):
        model = self._model
        match action:
            case a.ReadGauges():
                return len(model.trainable), GradientSizes()
            case a.MeasureGradients(names):
                return _length(np.concatenate([model.gradients[n] for n in names] or [[]], None))
        before, self._sample = self._sample, model.dense.astype(float)
        return 0.0 if before is None else _length(self._sample - before)

    def note_log(self, event, fields):
        rank, world = self._rank, self._world
        world.is_spoiled |= event == DOUBTED
        if event == REJECTED and fields["wrong_rank"] == rank.local.rank:
            assert self.was_wrong or world.is_spoiled or world.checks.has_drifted, INNOCENT
            self.is_rejected = True
            if _reports(rank)[rank.local.rank].turn.is_partial:
                world.reach("a wrong rank", "in a partial window")

    def note_roll_call(self, roll):
        """With no other that has the run's state, there is nobody to be repaired from."""
        others = [each for each in self._world.ranks if each is not self._rank and each.alive]
        if not any(x.local.rank in roll.ranks and x.local.is_current for x in others):
            self.is_rejected = False

    def note_optimizer(self):
        if self.is_rejected:
            self._world.reach("a wrong rank", "is repaired")
            self.is_rejected, self._kind = False, self._kind if self._lasts else None

    def check_window(self):
        rank, reports = self._rank, _reports(self._rank)
        if reports[rank.local.rank].rests and rank.local.replicated.guard.rests(rank.local.rank):
            self._world.reach("a wrong rank", "rests")
        if self._is_newly_spoiled(rank.weights.anchors.of("dense")):
            counted = [x for r, x in reports.items() if r not in rank.last_window.rejected]
            moves = sorted((x.move for x in counted if x.move), key=lambda move: move.length)
            assert moves[-1].length > _SOUND, LET_IN  # or it is left over from an earlier window
            assert not any(x.length < _SOUND and x.vouches_for(moves[-1]) for x in moves), LET_IN

    def check_gradients(self):
        """As they are averaged."""
        if self._is_newly_spoiled(self._model.gradients["dense"]):
            notes = self._rank.last_round.notes.values()
            moves = [msgspec.msgpack.decode(note, type=GradientNote).move for note in notes]
            assert sum(bool(move and move.gradients.exact) for move in moves) < 2, LET_IN

    def _is_newly_spoiled(self, values):
        was_spoiled = self._world.is_spoiled
        self._world.is_spoiled |= bool((abs(values) > _SOUND).any())
        return self._world.is_spoiled and not was_spoiled


def _length(values):
    return float(np.linalg.norm(values))


def _reports(rank):
    notes = rank.last_window.notes.items()
    return {r: msgspec.msgpack.decode(note, type=WindowReport) for r, note in notes}
