"""One seeded training: faults strike, ranks that end are started again, and each exit is judged."""

import itertools
from dataclasses import dataclass, replace

import msgspec

from flodl_py._localsgd.outer_step import Nesterov
from flodl_py._localsgd.replicated import WindowReport
from flodl_py._localsgd.spec import TrainingOptions
from flodl_py.errors import FlodlError
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.daemons import SIZING
from tests.simulation.training import faults
from tests.simulation.training.model import assert_counted_once
from tests.simulation.training.rank import TrainingRank
from tests.simulation.training.store import Store

_RECOVERY_LIMIT_S = 300.0
# What a script may be told. Any other error is the product's own fault.
_ERRORS = (
    "The script failed",
    "could take its last checkpoint",
    "The run finished while this rank was out of it",
    "has finished, and is never overwritten",
    "another has taken its place",
)
_ERRORS_OF_A_FIRST_JOIN = ("Connection refused", "closed the connection", "went on without")


@dataclass(frozen=True)
class Job:
    options: TrainingOptions
    size: int
    epochs: int
    accumulation: int
    has_counter: bool
    thaws: bool

    @staticmethod
    def draw(rng):
        policy = rng.choice(("cadence", "cadence", "async", "async", "sync"))
        outer, wire = rng.choice((None, Nesterov())), rng.choice(("f32", "int8"))
        size = rng.randint(8, 30) if policy == "sync" else rng.randint(20, 250)
        habits = rng.choice((1, 1, 3)), rng.random() < 0.3, rng.random() < 0.3
        return Job(TrainingOptions(policy, outer, wire, 1.0), size, rng.randint(1, 3), *habits)


class TrainingWorld(SimulatedCluster):
    # A model is a few chunks. The rounds' own seeds try finer cuts.
    sizing = replace(
        SIZING,
        block_bytes=8192,
        chunk_bytes=8192,
        min_chunk_bytes=8192,
        eager_bytes=2048,
        ring_bytes=1 << 16,
        host_window_bytes=1 << 15,
        total_window_bytes=1 << 16,
        brief_bytes=2048,
    )
    fault_gaps = (1, 3, 9, 27, 60, 150)

    def __init__(self, seed):
        super().__init__(seed, most_hosts=3)
        rng = self.random
        self.gentle, self.max_wait_s = False, None
        self.job = Job.draw(rng)
        self.store = Store(self, keeps_checkpoints=rng.random() < 0.8)
        self.rescued = []  # checkpoints on the ranks' own disks
        self.draw = itertools.count(1.0).__next__
        self._ranks = []  # every process so far
        self._digests = {}  # after each window
        self._results = {}  # the final weights, by lineage
        self._is_over = False  # so no rank is started again
        self._strikes_at_a_save = rng.random() < 0.3
        if rng.random() < 0.25:
            rng.choice(faults.OF_SAVES)(self)
        self.start(faults_from=0.0)
        self._ask_for_checkpoints(rng.choice((0.5, 2.0, 1000.0)))

    def make_rank(self, slot):
        self._take_up_a_rescue()
        if self._is_over:
            return slot.process
        self._ranks.append(TrainingRank(self, slot))
        return self._ranks[-1]

    def strike(self):
        self.random.choice(faults.ALL)(self)

    def on_saving(self):
        """The moments around a last save are few, so faults are aimed at them."""
        if self._strikes_at_a_save:
            self._strikes_at_a_save = False
            self.clock.after(self.random.choice((0.0, 0.1, 0.32)), self.strike)

    def on_window(self, rank):
        window, digest = rank.last_window, rank.local.digest(rank.weights.digest)
        key = (window.run, window.number)
        assert self._digests.setdefault(key, digest) == digest, "two ranks' states differ"
        assert_counted_once(rank.weights.anchors["tally"], rank.local.replicated.ledger)
        if "thawed" in rank.local.replicated.shared:
            self.reach("thawed")
        if rank.local.counter.samples:
            self.reach("trained during a round")

    def on_exit(self, rank):
        ending, state = rank.ending, rank.local.replicated
        if isinstance(ending, BaseException):
            expected = _ERRORS + _ERRORS_OF_A_FIRST_JOIN * (rank.local.rank < 0)
            if not (isinstance(ending, FlodlError) and any(x in str(ending) for x in expected)):
                raise ending
            self.reach("rank raised", str(ending))
            if "finished" in str(ending) and self._has_finished_checkpoint():
                self._is_over = True
        elif ending == "finished":
            self._check_result(rank)
            self._is_over = True
        else:
            self.reach("rank exited", str(ending))
            is_safe = not state.ledger.batches or self._is_saved(state) or self._has_heir(rank)
            assert ending or is_safe, "a rank reported success, and the model is not saved"
        self.on_death(rank)

    def _check_result(self, rank):
        state, weights = rank.local.replicated, rank.model.to_bytes()
        assert (state.ledger.epoch, state.finished) == (self.job.epochs, True)
        assert_counted_once(rank.model.tally, state.ledger)
        assert self._results.setdefault(state.lineage, weights) == weights, "the models differ"
        is_safe = self._is_saved(state) or not self.store.keeps_checkpoints
        assert is_safe, "a rank reported success, and the model is not saved"

    def _checkpoints(self):
        return [each for each in (self.store.newest, *self.rescued) if each]

    def _has_finished_checkpoint(self):
        return any(each.manifest.finished for each in self._checkpoints())

    def _is_saved(self, state):
        return any(
            each.manifest.lineage == state.lineage
            and (each.manifest.finished, each.manifest.step) >= (state.finished, state.windows)
            for each in self._checkpoints()
        )

    def _has_heir(self, rank):
        """Another was in its last round, meant to go on, and has not claimed success since."""
        last, window = rank.last_round, rank.last_window
        notes = window.notes.items() if window else ()
        leaving = {r for r, n in notes if msgspec.msgpack.decode(n, type=WindowReport).leaving}
        return any(
            other.ending != 0
            and last.includes(other.local.rank)
            and other.local.rank not in {rank.local.rank, *leaving}
            and other.last_round.run == last.run
            and other.last_round.number + 1 >= last.number
            for other in self._ranks
            if other.last_round
        )

    def _take_up_a_rescue(self):
        """Once all have left, the operator gives --state the folder that a log has named."""
        if self.rescued and not any(rank.alive for rank in self._ranks):
            best = max(self._checkpoints(), key=lambda c: (c.manifest.finished, c.manifest.step))
            if best is not self.store.newest:
                self.reach("a rank's own save is taken up")
            self.store.newest, self.store.keeps_checkpoints = best, True

    def _ask_for_checkpoints(self, every_s):
        if self.store.keeps_checkpoints and self.clock.now:
            self.controller.machine.ask_for_checkpoint(True)
        self.clock.after(every_s, self._ask_for_checkpoints, every_s)

    def run(self):
        """Until the training has finished, and every rank that took part has ended."""
        while not self._is_over or any(r.alive and not r.local.is_fresh for r in self._ranks):
            self.clock.step()
            assert self.clock.now < self.calm_at + _RECOVERY_LIMIT_S, "progress did not resume"
        return self.reached
