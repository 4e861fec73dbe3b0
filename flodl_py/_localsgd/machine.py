"""A training rank without I/O: which epoch and batch come next, and when it syncs.

Windows close inside the script's requests for an epoch or a batch.
"""

import contextlib
import sys
from typing import Any, Literal

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import events as e
from flodl_py._localsgd import opening
from flodl_py._localsgd.connection import note_failure
from flodl_py._localsgd.evaluator import Evaluator
from flodl_py._localsgd.leaving import leave_drained, leave_loop
from flodl_py._localsgd.local_state import Drain, LocalState, Phase
from flodl_py._localsgd.procedure import Action, Done, Failed, Procedure, Return, resume
from flodl_py._localsgd.sync import SyncReason
from flodl_py._localsgd.timer import WindowTimer
from flodl_py._localsgd.windows import Windows
from flodl_py.errors import ConfigError, FlodlError


class TrainingMachine:
    def __init__(self, local: LocalState) -> None:
        self.local = local
        self.windows = Windows(local)
        self.gradients = self.windows.gradients
        self.sync = self.windows.sync
        self.evaluator = Evaluator(self.windows)
        self._procedures: list[Procedure[Any]] = []  # a dataset may call `busy()`, so they nest
        self._loader: Literal["unused", "open", "used up"] = "unused"  # in the script's epoch
        self._busy_since: list[float] = []  # of each block that the script is in
        self._counts_steps = False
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
    def timer(self) -> WindowTimer:
        return self.windows.timer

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
                assert local.samples_left >= 0, "it has trained on samples that are not its own"

    async def _serve(self, event: e.Event) -> object:
        local = self.local
        try:
            match event:
                case e.BatchWanted(epoch):
                    return await self._next_batch(epoch)
                case e.Stepped(rate):
                    local.effort.step(rate)
                    local.counter.step(is_cut_short=self._is_step_cut_short())
                    self.gradients.step()
                case e.GradientsReady(count):
                    await self.gradients.send(count, self.timer.slack_s)
                case e.BackwardEnded(is_stale):
                    await a.AwaitDevice()
                    began = local.now
                    await self.gradients.finish(self.timer.slack_s, is_stale=is_stale)
                    local.counter.excuse(local.now - began)
                case e.JoinWanted():
                    await self.windows.catch_up(local.deadlines.grace_s)
                case e.EpochWanted(count):
                    if not self._counts_steps:
                        await opening.begin_epochs(local, count)
                    return await self._next_epoch(count)
                case e.StepsWanted(count):
                    self._counts_steps = True
                    await opening.begin_steps(self.windows, count)
                case e.LoaderOpened():
                    return await self._open_loader()
                case e.EvaluationWanted(key):
                    return await self.evaluator.begin(key, is_busy=bool(self._busy_since))
                case e.Evaluated(result):
                    return await self.evaluator.end(result)
                case e.ScriptLed():
                    local.leads = "milestone"
                case e.StopWanted():
                    local.stops = True
                case e.Busy(begins):
                    await (self._begin_busy() if begins else self._end_busy())
                case e.Signalled():
                    local.drain = Drain.SIGNAL
                case e.GaveUp():
                    self.windows.gave_up = event
                case e.LoopLeft():
                    await self._finish_if_stopped()
                    try:
                        await self._stop_resting_ranks()
                    except a.Interrupted:  # no rank counts on it, nor it on one that leaves too
                        await leave_drained(local, self.windows.saver)
                    else:
                        await leave_loop(local, self.windows.saver)
        except a.Interrupted:
            self._exit_code = await leave_drained(local, self.windows.saver)
            await a.Exit(self._exit_code)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._has_raised = True
            note_failure(local, error)
            raise
        return None

    # Epochs

    async def _finish_if_stopped(self) -> None:
        """For a script that follows `run.stop()` with a `break`."""
        local = self.local
        is_sound = local.phase in (Phase.TRAINING, Phase.SYNCING) and not self._has_raised
        if is_sound and (local.stops or local.replicated.stopped) and not local.has_signed_off:
            await self._next_epoch(self.sync.epochs)

    async def _next_epoch(self, count: int) -> int | None:
        local, self.sync.epochs = self.local, min(count, sys.maxsize)
        if local.phase is Phase.LEFT:  # the script has caught the first one
            await a.Exit(self._exit_code)
        if local.epoch is not None:
            # After a `break`, what the script has done since is no part of that batch.
            local.counter.end_batch(None)
            await self._end_batch(None)
            local.has_left_epoch = True
            if self._loader == "unused" and local.counter.steps:
                await self.sync.differences.note_unused_loader()
            while await self.windows.is_in_epoch():  # the script left the loader early
                await self.windows.close(SyncReason(spent=True))
            local.epoch, local.has_left_epoch = None, False
        if self.windows.gave_up and self.windows.gave_up.ends_epochs:
            count = 0
        while not local.replicated.finished:
            if self.sync.is_broken_off:
                await a.Log("warning", "all ranks that trained have left the loop; so does this")
                return None
            await self._bring_the_schedule_up_to_date()
            if await self.windows.attend_to_duties():
                continue
            if local.stops and not local.replicated.stopped:
                await self.windows.close(SyncReason())
            elif local.replicated.stopped or local.replicated.ledger.epoch >= count:
                if await self._close_last_window():
                    return None
            elif await self._get_ready_for_epoch():
                local.epoch, self._loader = local.replicated.ledger.epoch, "unused"
                local.scheduled_epochs, local.data = local.epoch + 1, 0
                local.counter.rest()
                return local.epoch
        await self._bring_the_schedule_up_to_date()
        return None

    async def _bring_the_schedule_up_to_date(self) -> None:
        """Between epochs, of which the script may not have been given every one."""
        local = self.local
        while local.scheduled_epochs < local.replicated.ledger.epoch:
            local.scheduled_epochs += 1
            local.lacks_schedule |= await a.Inspect("the scheduler needs every epoch")
            await a.SeekSchedule("skipped epoch")
        await a.SeekSchedule("epoch")

    async def _get_ready_for_epoch(self) -> bool:
        """Returns whether it has a batch in it, since scripts divide by their count of those."""
        local, ledger = self.local, self.local.replicated.ledger
        if not self._must_check_in() and (ledger.size is None or local.batches_left > 0):
            return True
        needs_it = await a.Inspect("the scheduler needs every epoch")
        await self.windows.close(SyncReason(awaits_epoch=needs_it))
        return False

    def _must_check_in(self) -> bool:
        """As an epoch or its loader begins."""
        # A round of gradients shows a long absence as soon, but not that a scheduler is behind.
        is_stale = self.timer.restart(self.local.now) and not self.gradients.is_on
        return is_stale or self.local.lacks_schedule

    async def _close_last_window(self) -> bool:
        """One more window takes in what followed the last. True if other ranks train on."""
        local = self.local
        if not await self.windows.close(SyncReason(closing=True)):
            return False
        if local.replicated.finished:
            local.enter(Phase.FINISHING)
            await self.windows.saver.save_together(script_ends=False)
            await self.windows.catch_up(0.0)
        return not local.replicated.finished and local.has_signed_off

    async def _stop_resting_ranks(self) -> None:
        """They get no epochs, so never come to the script's `break`. After a fault they go on."""
        local = self.local
        is_sound = local.phase in (Phase.TRAINING, Phase.SYNCING) and not self._has_raised
        is_between_steps = not (local.counter.unstepped or local.drain or local.rests)
        if is_sound and is_between_steps and local.others_rest and not local.has_signed_off:
            with contextlib.suppress(FlodlError):
                await self._end_batch(None)
                if self.sync.pending:
                    await self.windows.finish()
                for _ in range(1 + local.turn.is_partial):  # the first asks for a whole one
                    while local.replicated.recovery_due and local.phase is Phase.TRAINING:
                        await self.windows.attend_to_duties()
                    if local.phase is Phase.TRAINING:  # else it has caught up with the run's end
                        await self.windows.close(SyncReason(breaks_off=True))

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

    def _is_step_cut_short(self) -> bool:
        local, ledger = self.local, self.local.replicated.ledger
        has_queue = ledger.size is not None and local.rank in ledger.workers
        is_short = local.counter.unstepped < local.counter.accumulation
        return is_short and has_queue and local.batches_left <= 0

    async def _end_batch(self, at: float | None) -> None:
        await self.gradients.end_batch(self.timer.slack_s)
        if self.local.counter.end_batch(at):
            await a.SeekSchedule("batch's end")
        await self.evaluator.end_batch()

    async def _next_batch(self, epoch: int) -> bool:
        local, counter = self.local, self.local.counter
        await self._end_batch(local.now)
        await self.windows.donor.note_batch()
        if local.epoch != epoch:
            return False
        if self._loader == "unused":
            self._loader = "open"
            if not self._counts_steps:
                await opening.follow_the_loader(self.windows)
            if local.replicated.ledger.done:
                await opening.undo_repeated_writes(local)
            await a.SeekSchedule("loader")
            self.timer.must_check_in = self._must_check_in()
            # Before any work, which would be on each rank's own first values.
            if await a.Inspect("the model has other tensors") and await self.windows.is_in_epoch():
                await self.windows.close(SyncReason())
            await self.gradients.open_loader()
            self.windows.meter.start()
        while await self.windows.is_in_epoch():
            if self.sync.pending:
                if await self.windows.must_finish(self.sync.pending):
                    await self.windows.finish()
                    continue
            elif reason := await self.windows.reason_to_close():
                await self.windows.close(reason)
                continue
            asked_at = local.now
            if (samples := await a.TakeBatch(local.cursor)) is not None:
                await a.SeekSchedule("batch")
                counter.begin_batch(samples, asked_at)
                if self.gradients.is_on:
                    self.gradients.begin_batch()
                return True
            if self.sync.pending:
                await self.windows.finish()
            elif local.replicated.ledger.size is None:
                await self.windows.close(SyncReason(spent=True))
            else:
                starved = bool(counter.samples) and not await self.windows.is_between_steps(
                    dry=True
                )
                await self.windows.close(SyncReason(starved=starved))
        self._loader = "used up"
        return False

    # Work of the script's own

    async def _begin_busy(self) -> None:
        if self.sync.pending:  # the connection is the task's until it is over
            with contextlib.suppress(FlodlError):  # finishing the window raises it again
                await a.Wait(self.sync.pending.task)
        self._busy_since.append(self.local.now)
        # To miss a step, or to drop committed work, costs more than a short wait.
        if not (self.gradients.is_on or self.local.unsent):
            await a.SitOut(True)

    async def _end_busy(self) -> None:
        began = self._busy_since.pop()
        if not self._busy_since:
            await a.SitOut(False)
            self.local.counter.excuse(self.local.now - began)
