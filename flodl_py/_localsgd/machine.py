"""A training rank without I/O: which epoch and batch come next, and when it syncs.

Windows close inside the script's requests for an epoch or a batch.
"""

import contextlib
import sys
from typing import Any, Literal

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import evaluation
from flodl_py._localsgd import events as e
from flodl_py._localsgd.connection import BEHIND, disconnect, fall_behind
from flodl_py._localsgd.evaluation_part import Part, Span
from flodl_py._localsgd.gradient_sync import GradientSync
from flodl_py._localsgd.leaving import leave_drained, leave_loop, others_carry_on
from flodl_py._localsgd.local_state import Drain, LocalState, Phase, Saving
from flodl_py._localsgd.meter import SpeedMeter
from flodl_py._localsgd.procedure import Action, Done, Failed, Procedure, Return, resume
from flodl_py._localsgd.ranges import Ranges, length, part
from flodl_py._localsgd.recovery import recover
from flodl_py._localsgd.resuming import note_length
from flodl_py._localsgd.saving import Saver
from flodl_py._localsgd.sync import PendingSync, SyncReason, WindowSync
from flodl_py._localsgd.timer import WindowTimer
from flodl_py.errors import ConfigError, FlodlError


class TrainingMachine:
    timer: WindowTimer  # of the open window, once the rank has joined

    def __init__(self, local: LocalState) -> None:
        self.local = local
        self.gradients = GradientSync(local)
        self._meter = SpeedMeter(local)
        self.sync = WindowSync(local, self.gradients, self._meter)
        self._saver = Saver(local)
        self._procedures: list[Procedure[Any]] = []  # a dataset may call `busy()`, so they nest
        self._loader: Literal["unused", "open", "used up"] = "unused"  # in the script's epoch
        self._gave_up: e.GaveUp | None = None
        self._busy_since: list[float] = []  # of each block that the script is in
        self._counts_steps = False
        self._is_step_void = False  # an evaluation within it has cost the rank its batch
        self._held: tuple[int, int, Ranges] = (0, 0, ())  # samples, batches and their positions
        self._evaluating_since = 0.0
        self._exit_code = 0
        self._has_raised = False

    def handle(self, event: e.Event | Done | Failed, now: float) -> Action[Any] | Return:
        """Gives the next action, which must be answered, until the event has its `Return`.

        Raises what the script should see.
        """
        self.local.now = now
        if isinstance(event, Done | Failed):
            procedure = self._procedures.pop()
        else:
            procedure, event = self._serve(event), Done()
        action = resume(procedure, event)
        if not isinstance(action, Return):
            self._procedures.append(procedure)
        return action

    @property
    def samples_ahead(self) -> float:
        """An estimate of all ranks' uncommitted samples."""
        counter = self.local.counter
        if self.local.share:
            return counter.batches * counter.batch
        return counter.samples * self.timer.crowd

    @property
    def samples_left(self) -> int:
        """In this rank's queue."""
        return length(self.local.queue) - self.local.counter.samples

    def batches_done(self, in_hand: int) -> float:
        """By all ranks in this epoch, by estimate. `in_hand` of its own are not trained yet."""
        ledger, counter = self.local.replicated.ledger, self.local.counter
        assert ledger.size is not None
        ahead = (counter.batches - in_hand) * (1 if self.local.share else self.timer.crowd)
        own_to_come = in_hand + self.local.batches_left
        return min(
            ledger.done / counter.batch + ahead, -(-ledger.size // counter.batch) - own_to_come
        )

    def validate(self) -> None:
        """What holds whenever the script has control. The simulator checks it."""
        local, ledger = self.local, self.local.replicated.ledger
        assert local.phase in (Phase.TRAINING, Phase.SYNCING, Phase.FINISHING, Phase.LEFT)
        assert not self._procedures
        ledger.validate()
        if local.phase in (Phase.TRAINING, Phase.SYNCING):
            assert (self.sync.pending is not None) == (local.phase is Phase.SYNCING)
            assert local.last_round and not local.replicated.finished
            if local.rank in ledger.workers and ledger.size is not None:
                assert self.samples_left >= 0, "it has trained on samples that are not its own"

    async def _serve(self, event: e.Event) -> object:
        local = self.local
        try:
            match event:
                case e.BatchWanted(epoch):
                    return await self._next_batch(epoch)
                case e.Stepped():
                    local.counter.step()
                    self.gradients.step()
                case e.GradientsReady(count):
                    await self.gradients.send(count, self.timer.slack_s)
                case e.BackwardEnded(is_stale):
                    began = local.now
                    await self.gradients.finish(self.timer.slack_s, is_stale=is_stale)
                    local.counter.excuse(local.now - began)
                case e.JoinWanted():
                    await self._catch_up(local.deadlines.grace_s)
                case e.EpochWanted(count):
                    if not self._counts_steps:
                        await self._begin_epochs(count)
                    return await self._next_epoch(count)
                case e.StepsWanted(count):
                    await self._begin_steps(count)
                case e.LoaderOpened():
                    return await self._open_loader()
                case e.EvaluationWanted():
                    return await self._begin_evaluation()
                case e.Evaluated(result):
                    return await self._end_evaluation(result)
                case e.StopWanted():
                    local.stops = True
                case e.Busy(begins):
                    await (self._begin_busy() if begins else self._end_busy())
                case e.Signalled():
                    local.drain = Drain.SIGNAL
                case e.GaveUp():
                    self._gave_up = event
                case e.LoopLeft():
                    await self._finish_if_stopped()
                    await self._stop_resting_ranks()
                    await leave_loop(local, self._saver)
        except a.Interrupted:
            self._exit_code = await leave_drained(local, self._saver)
            await a.Exit(self._exit_code)
        except GeneratorExit:
            raise
        except BaseException:
            self._has_raised = True
            raise
        return None

    # Epochs

    async def _begin_epochs(self, count: int) -> None:
        if self.local.replicated.steps:
            raise _other_loop("run.epochs", "run.steps")
        await note_length(self.local, "epochs", count)

    async def _begin_steps(self, count: int) -> None:
        local, self._counts_steps, self.sync.epochs = self.local, True, 1
        if (
            local.replicated.windows
            and local.replicated.ledger.batches
            and not local.replicated.steps
        ):
            raise _other_loop("run.steps", "run.epochs")
        await note_length(local, "steps", count)
        while not local.replicated.finished:
            if (loop := local.replicated.steps) and loop.count == count:
                return
            if await self._attend_to_duties():
                continue
            await self._close_window(SyncReason(steps=count))
            state = local.replicated
            if state.steps and state.steps.count != count and not state.recovery_due:
                raise ConfigError(
                    f"This rank asks for {count} steps, but the run has {state.steps.count}. "
                    "Start every rank with one script."
                )

    async def _finish_if_stopped(self) -> None:
        """For a script that follows `run.stop()` with a `break`."""
        local = self.local
        is_sound = local.phase in (Phase.TRAINING, Phase.SYNCING) and not self._has_raised
        if is_sound and (local.stops or local.replicated.stopped):
            await self._next_epoch(self.sync.epochs)

    async def _next_epoch(self, count: int) -> int | None:
        local, self.sync.epochs = self.local, min(count, sys.maxsize)
        if local.phase is Phase.LEFT:  # the script has caught the first one
            await a.Exit(self._exit_code)
        if local.epoch is not None:
            # After a `break`, what the script has done since is no part of that batch.
            local.counter.end_batch(None)
            await self.gradients.end_batch(self.timer.slack_s)
            while await self._is_in_epoch():  # the script left the loader early
                await self._close_window(SyncReason(spent=True))
            local.epoch = None
        if self._gave_up and self._gave_up.ends_epochs:
            count = 0
        while not local.replicated.finished:
            if self.sync.is_broken_off:
                await a.Log("warning", "all ranks that trained have left the loop; so does this")
                return None
            await a.SeekSchedule("epoch")
            if await self._attend_to_duties():
                continue
            if local.stops and not local.replicated.stopped:
                await self._close_window(SyncReason())
            elif local.replicated.stopped or local.replicated.ledger.epoch >= count:
                if await self._close_last_window():
                    return None
            elif await self._get_ready_for_epoch():
                local.epoch, self._loader = local.replicated.ledger.epoch, "unused"
                local.data = 0
                local.counter.rest()
                return local.epoch
        await a.SeekSchedule("epoch")
        return None

    async def _get_ready_for_epoch(self) -> bool:
        """Returns whether it has a batch in it, since scripts divide by their count of those."""
        local, ledger = self.local, self.local.replicated.ledger
        if not self._must_check_in() and (ledger.size is None or local.batches_left > 0):
            return True
        epoch, needs_it = ledger.epoch, await a.Inspect("the scheduler needs every epoch")
        if await self._close_window(SyncReason(awaits_epoch=needs_it)) and ledger.epoch > epoch:
            local.lacks_schedule |= needs_it
            await a.SeekSchedule("skipped epoch")
        return False

    def _must_check_in(self) -> bool:
        """As an epoch or its loader begins. A round of gradients would show it as soon."""
        return self.timer.restart(self.local.now) and not self.gradients.is_on

    async def _close_last_window(self) -> bool:
        """One more window takes in what followed the last. True if other ranks train on."""
        local = self.local
        if not await self._close_window(SyncReason(closing=True)):
            return False
        if local.replicated.finished:
            local.enter(Phase.FINISHING)
            await self._saver.save_together(script_ends=False)
            await self._catch_up(0.0)
        return not local.replicated.finished and local.rank not in local.replicated.ledger.workers

    async def _stop_resting_ranks(self) -> None:
        """They get no epochs, so never come to the script's `break`. After a fault they go on."""
        local = self.local
        is_sound = local.phase in (Phase.TRAINING, Phase.SYNCING) and not self._has_raised
        is_between_steps = not (local.counter.unstepped or local.drain or local.rests)
        if is_sound and is_between_steps and local.others_rest:
            with contextlib.suppress(FlodlError, a.Interrupted):
                await self._end_batch(None)
                if self.sync.pending:
                    await self._finish_window()
                if local.phase is Phase.TRAINING:  # else it has caught up with the run's end
                    await self._close_window(SyncReason(breaks_off=True))

    async def _is_in_epoch(self) -> bool:
        """Does all that is owed before the next batch, unless the epoch is over."""
        while True:
            state = self.local.replicated
            is_over = state.finished or state.stopped or self.sync.is_broken_off
            if is_over or state.ledger.epoch != self.local.epoch:
                return False
            if self.sync.pending or not await self._attend_to_duties():
                return True

    async def _attend_to_duties(self) -> bool:
        """Not straight after an epoch's last window, so that the state includes the epoch's end.

        Returns whether the state may have been replaced.
        """
        local, state = self.local, self.local.replicated
        is_due, self.sync.checkpoint_due = self.sync.checkpoint_due, False
        if is_due and state.saver == local.rank:
            await self._saver.save_in_background()
        if state.recovery_due:
            await self._catch_up(self.timer.grace_s(local.now))
            return True
        return False

    # Batches

    async def _open_loader(self) -> int:
        if self.local.epoch is None:
            raise ConfigError("Iterate over run.loader inside `for epoch in run.epochs(N)`.")
        if self._loader == "used up":
            raise ConfigError(
                "run.loader gives each sample once an epoch, and this epoch's are used up. "
                "For another pass, iterate over your own loader."
            )
        await self._end_batch(None)
        return self.local.epoch

    async def _follow_the_loader(self) -> None:
        """The script may have changed its dataset, sampler or batch size since the last epoch."""
        local = self.local
        size, profile, local.data = await a.ReadLoader()
        is_rebatched = profile.batch != local.counter.batch
        local.counter.take_up(profile)
        while size is not None and await self._is_in_epoch():
            ledger = local.replicated.ledger
            if size == ledger.size and not is_rebatched:
                return
            is_rebatched = False
            await self._close_window(SyncReason(size=size))
            ledger, is_unsure = local.replicated.ledger, local.replicated.recovery_due
            if ledger.size != size and ledger.epoch == local.epoch and not is_unsure:
                raise ConfigError(
                    f"This rank's loader has {size} samples in epoch {local.epoch}, but the run's "
                    f"has {ledger.size}. Change the dataset or sampler alike on all ranks, and by "
                    "the epoch's number: a rank that joins late or resumes does not run every one."
                )

    async def _end_batch(self, at: float | None) -> None:
        await self.gradients.end_batch(self.timer.slack_s)
        if self.local.counter.end_batch(at):
            await a.SeekSchedule("batch's end")
        if self._is_step_void:
            self._is_step_void = False
            await a.DropWork()
            self.local.counter.reset()
            self.local.lacks_optimizer |= self.local.replicated.is_exact

    async def _next_batch(self, epoch: int) -> bool:
        local, counter = self.local, self.local.counter
        await self._end_batch(local.now)
        if local.epoch != epoch:
            return False
        if self._loader == "unused":
            self._loader = "open"
            if not self._counts_steps:
                await self._follow_the_loader()
            await a.SeekSchedule("loader")
            self.timer.must_check_in = self._must_check_in()
            # Before any work, which would be on each rank's own first values.
            if await a.Inspect("the model has other tensors") and await self._is_in_epoch():
                await self._close_window(SyncReason())
            self.gradients.open_loader()
            self._meter.start()
        while await self._is_in_epoch():
            if self.sync.pending:
                if await self._must_finish(self.sync.pending):
                    await self._finish_window()
                    continue
            elif reason := await self._reason_to_close():
                await self._close_window(reason)
                continue
            asked_at = local.now
            if (samples := await a.TakeBatch(local.cursor)) is not None:
                await a.SeekSchedule("batch")
                counter.begin_batch(samples, asked_at)
                if self.gradients.is_on:
                    self.gradients.begin_batch()
                return True
            if self.sync.pending:
                await self._finish_window()
            elif local.replicated.ledger.size is None:
                await self._close_window(SyncReason(spent=True))
            else:
                starved = bool(counter.samples) and not await self._is_between_steps(dry=True)
                await self._close_window(SyncReason(starved=starved))
        self._loader = "used up"
        return False

    async def _is_between_steps(self, *, dry: bool = False) -> bool:
        counter = self.local.counter
        if not (counter.unstepped and counter.samples):
            return True
        overdue = dry or 0 < counter.accumulation <= counter.unstepped
        if overdue and await a.Inspect("gradients hold no work"):
            counter.rest()
            return True
        return False

    # Windows

    async def _must_finish(self, pending: PendingSync) -> bool:
        if self.local.counter.samples >= pending.report.samples + pending.report.reserve:
            return True
        return bool(self.local.drain or self.local.stops or await a.Poll(pending.task)) and (
            await self._is_between_steps()
        )

    async def _reason_to_close(self) -> SyncReason | None:
        local, state, counter = self.local, self.local.replicated, self.local.counter
        if self.gradients.is_on:  # so every rank must come to the same answer
            taken = self.gradients.taken
            taken.must_close |= await a.Inspect("a weight has thawed") or local.stops
            is_due = taken.must_close or self.timer.is_due(counter, local.now)
            return SyncReason() if is_due and self.gradients.is_between_steps else None
        if local.drain and not (counter.samples or counter.steps) and others_carry_on(local):
            raise a.Interrupted
        stepped = counter.samples and not counter.unstepped
        if state.wary and stepped and not await a.Inspect("weights are finite"):
            return SyncReason(culprit=min(counter.last_step_samples, counter.samples))
        is_urgent = local.drain is not None or local.stops or self.timer.must_check_in
        is_urgent |= self._counts_steps and state.ledger.lacks_lease(local.rank)
        is_due = is_urgent or self.timer.is_due(counter, local.now)
        if not (is_due and await self._is_between_steps()):
            return None
        if is_urgent or state.wary or not local.strategy.overlaps:
            return SyncReason()
        if local.share and state.planner:
            batches = state.planner.batches_after(state.ledger, local.rank, counter.batches)
            return SyncReason(reserve=sum((local.cursor.slices or ())[:batches]))
        reserve = self.timer.quota
        if state.ledger.size is not None:
            reserve = min(reserve, self.samples_left)
        return SyncReason(reserve=reserve - reserve % counter.profile().stride)

    async def _close_window(self, reason: SyncReason) -> bool:
        """Returns whether the window is over and applied."""
        local = self.local
        if self.sync.pending:
            await self._finish_window()
            return False
        if self._gave_up and local.last_round and local.last_round.absent:
            await a.Sleep(local.deadlines.heartbeat_s)  # it has nothing to do but ask again
        self.timer.must_check_in = False
        await self._saver.note_window()
        # Every rank is on its way to these, though perhaps after long work of its own.
        is_patient = reason.evaluates or reason.steps is not None
        grace_s = self._grace_s(is_patient=is_patient)
        await self.sync.start(reason, grace_s, gave_up=bool(self._gave_up))
        return not reason.trains_on and await self._finish_window()

    def _grace_s(self, *, is_patient: bool) -> float | None:
        """A rank that rests cannot tell how long the others take, and none can of a first step."""
        is_blind = self.local.rests or self.local.replicated.awaits_first_step
        return None if is_blind or is_patient else self.timer.grace_s(self.local.now)

    async def _finish_window(self) -> bool:
        try:
            report, decision = await self.sync.finish()
            if self.sync.spans and not (report.evaluates or report.leaving):
                await a.Overhear(await evaluation.gather(self.local, self.sync.spans, b""))
        except BEHIND as error:
            await fall_behind(self.local, error)
            await self._catch_up(0.0)
            return False
        if decision.kind == "apply" and report.leaving:
            raise a.Interrupted
        has_new_plan = decision.kind == "carry on" and self.local.options.is_planned
        if decision.kind in ("apply", "calibrate", "drop") or has_new_plan:
            await self._open_window()
        return decision.kind == "apply"

    async def _open_window(self) -> None:
        local = self.local
        if local.replicated.steps:
            local.counter.take_up(local.replicated.fitted(local.counter.profile()))
        window, profile = local.replicated.window(local.options.policy), local.counter.profile()
        self.timer = WindowTimer(window, local.rank, profile, local.deadlines.grace_s, local.now)
        local.take_up(window)
        self.gradients.open_window()
        await self._meter.announce()

    async def _catch_up(self, grace_s: float) -> None:
        local = self.local
        await recover(local, grace_s)
        await self._open_window()
        if local.epoch in (None, local.replicated.ledger.epoch):
            await a.SeekSchedule("epoch")
        if local.phase is Phase.FINISHING:
            if local.saving is Saving.UNTRIED:
                await self._saver.save_last(script_ends=False)
            await disconnect(local)
            await self._meter.sum_up()
            if local.saving is Saving.FAILED:
                raise FlodlError(
                    "The training has finished, but neither the controller nor any rank's own disk "
                    "could take its last checkpoint. The log says why. This process's model has "
                    "the final weights, so a script that catches this error can still save them."
                )

    # Evaluating, and other work of the script's own

    async def _begin_evaluation(self) -> Span:
        local, counter = self.local, self.local.counter
        self.sync.spans = {}
        if self._busy_since or local.phase not in (Phase.TRAINING, Phase.SYNCING):
            return 0.0, 1.0
        self._evaluating_since = local.now
        await self.gradients.end_batch(self.timer.slack_s)
        samples, batches = counter.give_back()
        self._held = samples, batches, part(local.queue, counter.samples, samples)
        self.gradients.forget_gradients()
        if self.sync.pending:
            await self._finish_window()
        while local.phase is Phase.TRAINING and local.rank not in self.sync.spans:
            if not await self._attend_to_duties():
                reserve = samples * self._still_holds()
                await self._close_window(SyncReason(reserve=reserve, evaluates=True))
        return self.sync.spans.get(local.rank, (0.0, 1.0))

    async def _end_evaluation(self, result: bytes) -> list[Part]:
        local, spans = self.local, self.sync.spans
        if local.rank not in spans:
            return [Part((0.0, 1.0), result)]
        parts = [Part(s, result * (r == local.rank)) for r, s in spans.items()]
        try:
            parts = await evaluation.gather(local, spans, result)
        except BEHIND as error:
            await fall_behind(local, error)
            await self._catch_up(0.0)
        self.sync.spans = {}
        if local.phase is Phase.TRAINING:
            await self._open_window()
            self._take_again()
        local.counter.excuse(local.now - self._evaluating_since)
        return parts

    def _still_holds(self) -> bool:
        local, (samples, _, places) = self.local, self._held
        ledger = local.replicated.ledger
        is_in_epoch = ledger.epoch == local.epoch and local.rank in ledger.workers
        return is_in_epoch and part(local.queue, local.counter.samples, samples) == places

    def _take_again(self) -> None:
        """The batches that the script held as it began to evaluate, if they are still its own."""
        local, (samples, batches, _) = self.local, self._held
        if not batches:
            return
        if not self._still_holds():
            self._is_step_void = True
            return
        local.counter.take_again(samples, batches)
        if self.gradients.is_on:
            self.gradients.take_again(batches)

    async def _begin_busy(self) -> None:
        if self.sync.pending:  # the connection is the task's until it is over
            with contextlib.suppress(FlodlError):  # finishing the window raises it again
                await a.Wait(self.sync.pending.task)
        self._busy_since.append(self.local.now)
        if not self.gradients.is_on:  # where to miss a step costs more than a short wait
            await a.SitOut(True)

    async def _end_busy(self) -> None:
        began = self._busy_since.pop()
        if not self._busy_since:
            await a.SitOut(False)
            self.local.counter.excuse(self.local.now - began)


def _other_loop(ours: str, theirs: str) -> ConfigError:
    return ConfigError(
        f"This rank calls {ours}, but the run counts by {theirs}. Run the same script as the other "
        "ranks and as before, or start another run from this one with --from."
    )
