"""What must hold after each window, and whenever a rank ends."""

import msgspec
import numpy as np

from flodl_py._localsgd.lazy_array import whole
from flodl_py._localsgd.local_state import Phase
from flodl_py._localsgd.report import WindowReport
from flodl_py._localsgd.roll_call import ReplicaStatus
from flodl_py._localsgd.snapshot import MODEL
from flodl_py.errors import DeadlineError, FlodlError
from tests.simulation.training.histories import check_kept
from tests.simulation.training.model import assert_counted_once, is_counted
from tests.simulation.training.unsent import UnsentRows

UNSAVED = "a rank reported success, and the model is not saved"
STATES_DIFFER = "two ranks' states differ"
OUT_OF_STEP = "two ranks took an exact step with different"
STALE = "a rank that has rested steps with a stale optimizer"
STALE_SAVE = "a rank that has rested saves a stale optimizer"
RATES_DIFFER = "two ranks' schedulers differ"
UNFINISHED_SCHEDULE = "a scheduler ends short of its last step"
DISPLACED = "ranks that rest went on without one that trains"
UNAGREED = "two ranks shared an evaluation of different weights"
UNSENT = "a rank that no fault has touched drops work that it has yet to send"
APART_AT_THE_END = "a rank's weights are not the agreed ones as an epoch ends"
MISREPLAYED = "a newcomer's outer step gives a state that the run never had"
STILL_BEHIND = "a newcomer that has its donor's whole log lacks a window"
SENT_TWICE = "a sample's change has reached the anchors twice"
_NO_DISK = "could take its last checkpoint"
# What a script may be told. Any other error is the product's own fault.
_ERRORS = (
    _NO_DISK,
    "The run finished while this rank was out of it",
    "has finished, and is never overwritten",
    "gave NaN or infinity every time",
)
_ERRORS_OF_A_FIRST_JOIN = ("Connection refused", "closed the connection", "went on without")


def _reports(window):
    return {r: msgspec.msgpack.decode(note, type=WindowReport) for r, note in window.notes.items()}


class Checks:
    def __init__(self, world):
        self.skips_samples = False  # a script has left an epoch early
        self.skips_batches = self.drops_steps = self.has_drifted = False
        self._steps_apart = False  # scripts have come to step after different batches
        self._rows_apart = set()  # which may reach one rank's weights a window before another's
        self._pins_with_gaps = set()  # by donor and number, since it has had to catch up itself
        self.left_out = []  # rows of a batch or a step that a script skipped
        self.unsent = UnsentRows(world)
        self._world = world
        self._steps = {}  # the exact ones, by their last round
        self._rates = {}  # in each window, and at the end
        self._phases = {}  # of the scripts' accumulation, at each exact batch
        self._digests = {}  # after each window
        self._results = {}  # the final weights, by history

    def check_reports(self, rank, window):
        reports = _reports(window).values()
        # Ranks mend a difference by themselves, which would hide its cause.
        assert len({each.digest for each in reports}) == 1 or self.has_drifted, STATES_DIFFER
        if all(each.rests and not each.leaving for each in reports) and not self._has_signals():
            # A newcomer may have the number of one that has died since the last plan.
            takers = rank.local.strategy.shares.keys() & rank.local.replicated.ledger.workers.keys()
            assert takers.isdisjoint(window.absent), DISPLACED

    def _has_signals(self):
        return any(rank.local.drain for rank in self._world.ranks)

    def check_checkpoint(self, rank, tally, state):
        self.check_tally(tally, state)
        if rank.local.phase is Phase.TRAINING and state.saver == rank.local.rank:
            assert state.finished or self.has_drifted or not rank.optimizer.is_stale, STALE_SAVE

    def note_backward(self, rank, phase):
        """Before its gradients are averaged. A script counts its own batches towards a step."""
        local = rank.local
        key = (local.replicated.digest(0), local.counter.batches)
        self._steps_apart |= self._phases.setdefault(key, phase) != phase
        if self._steps_apart:
            self._rows_apart.update(*(each.unstepped_rows for each in self._world.ranks))

    def check_step(self, rank):
        """Before the optimizer takes it."""
        assert not rank.optimizer.is_stale or self.has_drifted, STALE
        job = self._world.job
        if job.has_plateau:
            self._check_rate(rank, rank.local.replicated.digest(0))
        if not rank.averaged_in:
            return
        model, key = rank.model, (rank.averaged_in.run, rank.averaged_in.number)
        ours = {
            "gradients": [gradient.tobytes() for gradient in model.gradients.values()],
            "weights": model.tally.tobytes(),
            "optimizers": rank.optimizer.history,
        }
        if not (self._steps_apart or rank.machine.gradients.taken.missed_one):
            for what, theirs in self._steps.setdefault(key, ours).items():
                assert ours[what] == theirs, f"{OUT_OF_STEP} {what}"
            # From skipped batches a rank guesses a period of its own.
            if not (self.skips_batches or rank.replica.cannot_make_up_steps):
                self._check_rate(rank, (*key, "step"))
        parts = model.gradients["tally"][:, 0]
        is_one_batch = job.accumulation == job.backwards == 1 and not self.skips_batches
        if is_one_batch and parts.any():
            assert np.allclose(parts[parts > 0], parts.max()), "a batch's samples weigh differently"

    def _check_rate(self, rank, moment):
        steps = rank.scheduler.last_epoch
        assert self._rates.setdefault(moment, steps) == steps, RATES_DIFFER

    def check_exact_window(self, rank, tally):
        """`tally` is from before it. Whoever died, it keeps every step that this rank took."""
        window, number = rank.last_window, rank.local.rank
        is_whole = _reports(window)[number].weight and number not in window.rejected
        if is_whole and not self._steps_apart:
            assert np.allclose(rank.model.tally, tally), "an exact window has moved the weights"

    def note_roll_call(self, rank, roll):
        """If the ranks that trained are gone, the optimizer of one that rested is the best left."""
        called = [
            each for each in self._world.ranks if each.alive and each.local.rank in roll.ranks
        ]
        most = max(each.local.replicated.ledger.samples for each in called)
        present = [
            other
            for other in called
            if other.local.is_current and other.local.replicated.ledger.samples == most
        ]
        if not present:
            self.unsent.note_older_state()
        if all(other.optimizer.is_stale or other.local.lacks_optimizer for other in present):
            rank.optimizer.is_stale = False
        last = rank.parted_after
        if last and (last.run, last.number + 1) == (roll.run, roll.number):
            self._check_newcomer(rank, roll, present)

    def _check_newcomer(self, rank, roll, present):
        """It has taken its donor's log to the end, so no weights are left to wait for."""
        notes = {r: msgspec.msgpack.decode(n, type=ReplicaStatus) for r, n in roll.notes.items()}
        own, shared = notes[rank.local.rank], rank.local.replicated.shared
        # A frozen weight is not pinned, so it may have been sent after a thaw had changed it.
        has_thawed = "thawed" not in shared and any(
            other.model.items["thawed"].is_trainable or "thawed" in other.local.replicated.shared
            for other in self._world.ranks  # its donor may be gone
        )
        assert own.pin or self._pins_with_gaps or self.has_drifted or has_thawed, MISREPLAYED
        if own.pin and not (own.has_given_up or self.has_drifted):
            for other in present:
                theirs = notes[other.local.rank]
                is_its_donor = other.local.rank in rank.pair and theirs.pin == own.pin
                has_gap = (other, own.pin) in self._pins_with_gaps
                if is_its_donor and not has_gap and other.local.replicated.shared == shared:
                    assert theirs.anchors == own.anchors, STILL_BEHIND
                    self._world.reach("a newcomer came in with the weights")

    def check_window(self, rank):
        window, digest = rank.last_window, rank.local.replicated.digest(rank.weights.anchors.digest)
        key, reports = (window.run, window.number), _reports(window)
        if len({report.digest for report in reports.values()}) > 1:
            return  # it is dropped
        if reports[rank.local.rank].rests and any(each.samples for each in reports.values()):
            rank.optimizer.is_stale = True
        workers = rank.local.replicated.ledger.workers
        staying = [each for r, each in reports.items() if r in workers] or reports.values()
        if all(each.lacks_optimizer for each in staying):
            rank.optimizer.is_stale = False  # it is the best that is left
        assert self._digests.setdefault(key, digest) == digest, STATES_DIFFER
        self.unsent.check_window(rank, reports[rank.local.rank])
        self.check_tally(rank.weights.anchors.of("tally"), rank.local.replicated)

    def check_outer_step(self, rank, before):
        """A change that is sent twice keeps its ratios, unlike a sample that is taken twice."""
        if self._world.job.options.outer is None:
            is_in = is_counted(before)
            is_in[list(self._rows_apart)] = False
            is_in = is_in.repeat(3)
            after = rank.weights.anchors.of("tally")
            assert (abs(after - before)[is_in] <= 1e-6 * before[is_in]).all(), SENT_TWICE

    def check_snapshot(self, rank, arrays):
        """That the rank takes up, whose state it holds already."""
        if pin := rank.machine.windows.donor.pinned:
            self._pins_with_gaps.add((rank, pin))
        if not self.has_drifted:
            self.check_tally(whole(arrays[MODEL + "tally"]), rank.local.replicated)

    def check_replay(self, rank, step):
        """A later transfer would mend a wrong one, and hide it."""
        digest = rank.local.replicated.digest(rank.weights.anchors.digest)
        assert digest in self._digests.values() or self.has_drifted, MISREPLAYED
        turn = step.mean.turn
        self._world.reach("replayed an outer step", "partial" if turn.is_partial else "whole")

    def check_end_of_epoch(self, rank):
        """Where scripts validate and save. A stop may come between two of its windows."""
        local = rank.local
        if local.replicated.stopped:  # and inside a step, which is then never taken
            self.left_out += rank.unstepped_rows
        if local.replicated.ledger.epoch > local.epoch and not self.has_drifted:
            assert not rank.weights.has_changed(), APART_AT_THE_END

    def note_dropped_work(self, rank):
        """What it had not sent is lost, which only a fault may cause."""
        local = rank.local
        if self.unsent.is_owed_by(rank):
            is_current = local.phase in (Phase.TRAINING, Phase.APPLYING)
            is_rejected = local.rank in rank.last_window.rejected or rank.health.was_wrong
            gives_way = local.replicated.branches != rank.state_before.branches
            assert is_rejected or gives_way or self.has_drifted or not is_current, UNSENT
            self._world.reach("unsent work was lost")
        self.unsent.note_dropped_work(rank)

    def check_tally(self, tally, state):
        if self._steps_apart and self.drops_steps:  # of which another rank had taken a part
            return
        if state.awaits_first_step:  # so the ledger is not in samples yet
            assert state.ledger.epoch or not tally.any()
            return
        whole_epochs = not (self.skips_samples or self._world.job.drops_last)
        left_out = [*self.left_out, *self.unsent.may_lack(state)]
        if self._world.job.counts_on:  # so gradients may wait for a step, or never get one
            left_out = slice(None)
        assert_counted_once(tally, state.ledger, left_out, whole_epochs=whole_epochs)

    def check_exit(self, rank):
        ending, world = rank.ending, self._world
        if isinstance(ending, DeadlineError) and world.store.was_away:
            world.reach("saved without a controller")
            if not rank.local.is_fresh:  # else it has only a copy, and its donor is judged
                check_kept(rank)
        elif isinstance(ending, BaseException):
            expected = _ERRORS + _ERRORS_OF_A_FIRST_JOIN * (rank.local.rank < 0)
            expected += ("went wrong again after a repair",) * rank.health.was_wrong
            if not (isinstance(ending, FlodlError) and any(x in str(ending) for x in expected)):
                raise ending
        world.reach("rank ended", str(ending))
        if ending in (0, "finished") and not (rank.is_in_a_round or self.has_drifted):
            assert not self.unsent.is_owed_by(rank), UNSENT
        if ending == 1 or _NO_DISK in str(ending):
            assert rank.has_failed_to_save, "a rank gave up on saving before it had tried"
        elif ending == "finished":
            self._check_result(rank)
        elif ending in (0, "left its loop"):
            assert self._is_safe(rank) or self._has_heir(rank), UNSAVED

    def _check_result(self, rank):
        state, weights = rank.local.replicated, rank.model.to_bytes()
        assert state.finished
        assert state.ledger.epoch == self._world.job.epochs or self.skips_samples
        self.check_tally(rank.model.tally, state)
        # Two runs that never hear of each other may both finish.
        history = state.lineage, state.branches * self._world.has_two_runs
        assert self._results.setdefault(history, weights) == weights, "the models differ"
        job, scheduler = self._world.job, rank.scheduler
        if job.has_plateau and not self.skips_samples:
            self._check_rate(rank, (rank.last_round.run, rank.last_round.number))
        elif job.accumulation == 1 and not (self.skips_samples or self.skips_batches):
            is_finished = scheduler.last_epoch == scheduler.total_steps
            assert is_finished or self._is_too_short_for_a_period(), UNFINISHED_SCHEDULE
        assert self._is_safe(rank), UNSAVED

    def _is_too_short_for_a_period(self):
        """In a loop of steps, it takes two on one rank to show that each steps the scheduler."""
        counters = [each.local.counter for each in self._world.ranks]
        return self._world.job.counts_steps and all(x.all_steps - x.steps < 2 for x in counters)

    def _is_safe(self, rank):
        """Its state is on a disk, or its script has it and was promised no more."""
        state = rank.local.replicated
        has_script = rank.ending != 0 and not rank.saw_checkpoints_kept
        was_told = rank.ending == "left its loop" and rank.has_failed_to_save
        # Ranks that resume just before another's last save have only windows with no work to add.
        has_trained = state.branches[-1][1] < state.ledger.samples if state.branches else True
        place = (True, 0) if state.finished and not has_trained else (state.finished, state.windows)
        return (
            has_script
            or was_told
            or not state.ledger.batches
            or any(
                each.manifest.lineage == state.lineage
                and (each.manifest.finished, each.manifest.step) >= place
                and (has_trained or each.manifest.samples >= state.ledger.samples)
                for each in (*self._world.checkpoints(), *self._world.store.lost)
            )
        )

    def _has_heir(self, rank):
        """Another was in its last round and meant to go on, and has not left the model unsaved."""
        last, window = rank.known_round, rank.last_window
        reports, workers = _reports(window) if window else {}, rank.local.replicated.ledger.workers
        # A rank stays if the window in which it asked to leave was not applied.
        leaving = {r for r, report in reports.items() if report.leaving and r not in workers}
        return any(
            other.ending != 0
            and (other.ending != "left its loop" or self._is_safe(other))
            and last.includes(other.local.rank)
            and other.local.rank not in {rank.local.rank, *leaving}
            and other.last_round.run == last.run
            and other.last_round.number + 1 >= last.number
            for other in self._world.ranks
            if other.last_round
        )
