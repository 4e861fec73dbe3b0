"""What a simulated rank's driver does to the model, the optimizer, the scheduler and the loader."""

import numpy as np

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.ranges import positions
from flodl_py._localsgd.snapshot import Header, TrainingSnapshot
from flodl_py._localsgd.step_loop import StepShape
from flodl_py._training.schedule import Schedule, seek
from tests.simulation.training.histories import check_adoption


class Replica:
    def __init__(self, rank, batches):
        self.batch = ()  # the positions of the one that the script was given
        self._rank, self._world, self._local = rank, rank.world, rank.local
        self._model, self._weights = rank.model, rank.weights
        self._schedule = Schedule(rank.scheduler, rank.optimizer, rank.batch_size, batches)
        self._profile = rank.local.counter.profile()
        self._buckets = {}  # the arrays of their rounds

    @property
    def cannot_make_up_steps(self):
        """That its scheduler missed in a loop of steps, since no rank has told it the period."""
        state, counter = self._local.replicated, self._local.counter
        is_behind = self._schedule.position < state.ledger.done // counter.batch + counter.steps
        return is_behind and bool(state.steps) and not (self._schedule.period or state.period)

    def drop_gradients(self):
        self._model.zero_gradients()
        self._rank.unstepped_rows, self._rank.averaged_in = [], None

    def perform_on_weights(self, action):
        rank, checks = self._rank, self._world.checks
        match action:
            case a.Capture(turn) if turn.is_partial and self._local.is_current:
                checks.unsent.note_offer(rank)
            case a.OuterStep() if not self._local.is_current:
                spread = self._weights.perform(action)
                checks.check_replay(rank, action)
                return spread
            case a.OuterStep() if self._local.strategy.mode == "exact":
                before, spread = self._model.tally.copy(), self._weights.perform(action)
                checks.check_exact_window(rank, before)
                return spread
            case a.OuterStep():
                before = self._weights.anchors.of("tally").copy()
                spread = self._weights.perform(action)
                checks.check_outer_step(rank, before)
                return spread
            case a.AdoptWeights(arrays):
                check_adoption(rank, arrays, rank.state_before)
                checks.note_dropped_work(rank)
                checks.check_snapshot(rank, arrays)
        return self._weights.perform(action)

    def perform(self, action):
        rank, world, local, schedule = self._rank, self._world, self._local, self._schedule
        match action:
            case a.SeekSchedule(moment):
                seek(schedule, moment, rank.machine, local.replicated.period)
                if moment == "commit":
                    self._note_window()
                elif moment == "skipped epoch" and world.job.has_plateau:
                    world.reach("a scheduler missed an epoch")
            case a.Inspect(question):
                return self._inspect(question)
            case a.TakeBatch(cursor):
                return self._take(cursor)
            case a.ShowMetrics() | a.ReadStream() | a.UnpackFinal() | a.FindOddTensors():
                pass
            case a.ReadHabits():
                return "", 0
            case a.SampleExtraState():
                return {}
            case a.ReadRates():
                return ()
            case a.Observe():
                return schedule.period, {}
            case a.ReadGradients(names):
                self._buckets[names] = [self._model.gradients[name].copy() for name in names]
                return self._buckets[names]
            case a.WriteGradients(buckets, is_spoiled):
                rank.averaged_in = rank.last_round
                for names in buckets:
                    for name, mean in zip(names, self._buckets[names], strict=True):
                        self._model.gradients[name][...] = np.nan if is_spoiled else mean
                rank.health.check_gradients()
            case a.ReadGauges() | a.MeasureGradients() | a.MeasureStep():
                return rank.health.measure(action)
            case a.ReadLoader():
                return world.job.size, self._profile, 0
            case a.ReadStepShape():
                world.reach("took a first step")
                return StepShape(rank.batch_size, world.job.least)
            case a.Overhear():
                world.reach("overheard an evaluation")
            case a.NameSamples(places):
                return places
            case a.DropWork():
                world.checks.note_dropped_work(rank)
                self._weights.drop_work()
                schedule.drop_work(local.replicated.period)
                self.drop_gradients()
            case a.ScrubOptimizer():
                return False
            case a.Pack(with_optimizer):
                ledger, period = local.replicated.ledger, local.replicated.period
                state = schedule.state(ledger, period, is_spent=local.is_spent)
                header = Header(
                    local.spec, local.replicated, None, state, None, with_optimizer or None
                )
                optimizer = rank.optimizer.arrays() if with_optimizer else {}
                return TrainingSnapshot(header, self._weights.anchors.arrays() | optimizer)
            case a.Unpack(snapshot, with_optimizer):
                if snapshot.header.replicated.windows:
                    schedule.load_later(snapshot.header.schedule)
                if with_optimizer:
                    self._load_optimizer(snapshot.arrays)
            case _:
                raise AssertionError(f"no driver performs {action}")
        return None

    def _take(self, cursor):
        self._weights.watch_for_thaws()
        if (places := cursor.batch(0, self._local.counter.batch)) is None:
            return None
        is_first = self._local.replicated.awaits_first_step
        self.batch = range(self._rank.batch_size) if is_first else positions(places)
        return len(positions(places))

    def _inspect(self, question):
        match question:
            case "the model has other tensors" | "weights were written between epochs":
                return False
            case "weights are finite":
                return bool(np.isfinite(self._model.dense).all())
            case "weights have changed":
                return self._weights.has_changed()
            case "gradients hold no work":
                if not self._model.has_finite_gradients:  # taken for a step that a scaler skipped
                    self._world.checks.left_out += self._rank.unstepped_rows
                return not (self._rank.unstepped_rows and self._model.has_finite_gradients)
            case "a weight has thawed":
                return self._weights.watch_for_thaws()
            case "the scheduler needs every epoch":
                return self._schedule.needs_every_epoch
        raise AssertionError(f"no driver knows whether {question}")

    def _load_optimizer(self, arrays):
        if self._rank.optimizer.is_stale:
            self._world.reach("a rank that rested got an optimizer")
        if self._world.checks.unsent.is_owed_by(self._rank):
            self._world.reach("a rank with unsent work got an optimizer")
        self._rank.optimizer.load(arrays)
        self._rank.health.note_optimizer()

    def _note_window(self):
        self._rank.has_failed_to_save = False
        self._rank.health.check_window()
        self._world.checks.check_window(self._rank)
        if self._local.replicated.ledger.samples:
            self._world.on_moment("a commit", self._rank)
        if "thawed" in self._local.replicated.shared:
            self._world.reach("thawed")
        if self._local.counter.samples:
            self._world.reach("trained during a round")
