"""One seeded training: faults strike, ranks that end are started again, and each exit is judged."""

import contextlib
import itertools
from dataclasses import dataclass, replace
from unittest import mock

from flodl_py._localsgd import flat_buffer, recovery, roll_call, transfer
from flodl_py._localsgd.outer_step import Automatic, Nesterov
from flodl_py._localsgd.spec import TrainingOptions
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.daemons import SIZING
from tests.simulation.training import faults
from tests.simulation.training.checks import Checks
from tests.simulation.training.planning import choosing_at_random
from tests.simulation.training.rank import TrainingRank
from tests.simulation.training.store import Store

_RECOVERY_LIMIT_S = 300.0


@dataclass(frozen=True)
class Job:
    options: TrainingOptions
    size: int
    epochs: int
    accumulation: int
    has_counter: bool
    thaws: bool
    batch: int | None  # None if each rank has its own
    least: int  # of a divided batch
    drops_last: bool
    has_scaler: bool  # which leaves out a step on NaN
    has_plateau: bool  # a scheduler that only the script can step, after each epoch; else OneCycle
    counts_on: bool  # towards a step, across epochs, so an epoch may end between two steps
    backwards: int  # for each batch
    counts_steps: bool = False  # in one epoch of whole batches
    evaluates_every: int = 0  # batches, before it trains on one, and after each epoch
    is_large: bool = False  # as far as the machine can tell

    @staticmethod
    def draw(rng):
        policy = rng.choice(
            ("cadence", "cadence", "async", "async", "sync", *("exact", "auto", "auto") * 2)
        )
        outer = rng.choice((None, Nesterov(), Automatic.OUTER))
        wire = rng.choice(
            ("f32", "f32", "int8", "int8", "sparse", *[None, None] * (policy == "auto"))
        )
        options = TrainingOptions(policy, outer, wire, 1.0)
        divides = policy == "exact" or (policy == "auto" and rng.random() < 0.9)
        counts_on = rng.random() < 0.15
        job = Job(
            options,
            size=rng.randint(*{"sync": (8, 30), "exact": (8, 100)}.get(policy, (20, 250))),
            epochs=rng.randint(1, 3),
            accumulation=rng.choice((1, 1, 3)),
            has_counter=rng.random() < 0.3,
            thaws=rng.random() < 0.3 and not counts_on,  # a thaw inside a step is not exact
            batch=rng.choice((4, 7, 12)) if divides else None,
            least=rng.choice((1, 1, 2)) if divides else 0,
            drops_last=divides and rng.random() < 0.15,
            has_scaler=rng.random() < 0.2,
            has_plateau=rng.random() < 0.4,
            counts_on=counts_on,
            backwards=2 if rng.random() < 0.1 else 1,
        )
        job = replace(job, evaluates_every=rng.choice((0, 0, 0, 0, 5, 1000)))
        job = replace(job, is_large=rng.random() < 0.4)
        if rng.random() < 0.2:
            batch = job.batch or 3
            job = replace(
                job, counts_steps=True, size=job.size // batch * batch + batch, batch=batch
            )
            job = replace(job, epochs=1, accumulation=1, drops_last=False, counts_on=False)
        return job


@contextlib.contextmanager
def _as_if_large():
    """The model then takes several rounds, and newcomers catch up while the others train."""
    with (
        mock.patch.object(flat_buffer, "FRAGMENT_VALUES", 256),
        mock.patch.object(recovery, "PROBE_BYTES", 8),
        mock.patch.object(roll_call, "LONGEST_PAUSE_S", 0.02),
        mock.patch.multiple(transfer, FIRST_PIECE_BYTES=256, PIECE_BYTES=2048),
    ):
        yield


class TrainingWorld(SimulatedCluster):
    # A model is a few chunks. The rounds' own seeds try finer cuts.
    sizing = replace(
        SIZING,
        block_bytes=8192,
        chunk_bytes=8192,
        min_chunk_bytes=8192,
        eager_bytes=2048,
        ring_bytes=1 << 16,
        lead_bytes=1 << 16,
        host_window_bytes=1 << 15,
        total_window_bytes=1 << 16,
        brief_bytes=2048,
    )
    fault_gaps = (1, 3, 9, 27, 60, 150)

    def __init__(self, seed, aim=None):
        """`aim` is a moment and the faults to strike with at it, in place of all others."""
        super().__init__(seed, most_hosts=3)
        rng = self.random
        self.gentle, self.max_wait_s = False, None
        self.job = Job.draw(rng)
        self._planning = contextlib.nullcontext()
        if self.job.options.is_planned:
            self.fault_gaps = (*self.fault_gaps, 400)  # they take more rounds
            if rng.random() < 0.75:
                self._planning = choosing_at_random(seed)
        self._as_if_large = _as_if_large() if self.job.is_large else contextlib.nullcontext()
        self.store = Store(self, keeps_checkpoints=rng.random() < 0.8)
        self.rescued = []  # checkpoints on the ranks' own disks
        self.draw = itertools.count(1.0).__next__
        self.ranks = []  # every process so far
        self.checks = Checks(self)
        self.wrong_slot, self.is_spoiled = None, False  # by a fault that the guard could not see
        self.has_two_runs = False  # a controller was replaced, or finished ranks were evicted
        self._is_over = False  # so no rank is started again
        self._aims = {
            at: kinds for at, (odds, _, kinds) in faults.AIMED.items() if rng.random() < odds
        }
        self.target = None  # the rank whose moment it was
        if rng.random() < 0.25:
            rng.choice(faults.OF_SAVES)(self)
        self.start(faults_from=0.0)
        if aim:
            self._aims, self.faults_left = {aim[0]: aim[1:]}, 0
        self._ask_for_checkpoints(rng.choice((0.5, 2.0, 1000.0)))

    def make_rank(self, slot):
        self._take_up_a_rescue()
        if self._is_over:
            return slot.process
        self.ranks.append(TrainingRank(self, slot))
        return self.ranks[-1]

    def strike(self):
        self.random.choice(faults.ALL)(self)

    def on_moment(self, moment, rank):
        if kinds := self._aims.pop(moment, None):
            self.target, delays_s = rank, faults.AIMED[moment][1]
            self.clock.after(self.random.choice(delays_s), self.random.choice(kinds), self)

    def on_exit(self, rank):
        self.checks.check_exit(rank)
        self._is_over |= rank.ending == "finished" or (
            "finished" in str(rank.ending)
            and any(each.manifest.finished for each in self.checkpoints())
        )
        self.on_death(rank)

    def checkpoints(self):
        return [each for each in (self.store.newest, *self.store.displaced, *self.rescued) if each]

    def _take_up_a_rescue(self):
        """Once all have left, the operator gives --state the folder that a log has named."""
        if self.rescued and not any(rank.alive for rank in self.ranks):
            best = max(
                self.checkpoints(),
                key=lambda c: (c.manifest.finished, c.manifest.samples, c.manifest.step),
            )
            if best is not self.store.newest:
                self.reach("a rank's own save is taken up")
            self.store.newest, self.store.keeps_checkpoints = best, True

    def _ask_for_checkpoints(self, every_s):
        if self.store.keeps_checkpoints and self.clock.now:
            self.controller.machine.ask_for_checkpoint(True)
        self.clock.after(every_s, self._ask_for_checkpoints, every_s)

    def run(self):
        """Until the training has finished, and every rank that took part has ended."""
        with self._planning, self._as_if_large:
            while not self._is_over or any(r.alive and not r.local.is_fresh for r in self.ranks):
                self.clock.step()
                assert self.clock.now < self.calm_at + _RECOVERY_LIMIT_S, "progress did not resume"
        return self.reached
