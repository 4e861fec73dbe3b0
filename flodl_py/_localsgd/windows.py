"""When a rank closes its window, and what follows: the next one, or catching up."""

from dataclasses import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import evaluation
from flodl_py._localsgd import events as e
from flodl_py._localsgd.connection import BEHIND, disconnect, fall_behind
from flodl_py._localsgd.donor import Donor
from flodl_py._localsgd.gradient_sync import GradientSync
from flodl_py._localsgd.leaving import others_carry_on
from flodl_py._localsgd.local_state import LocalState, Phase, Saving
from flodl_py._localsgd.meter import SpeedMeter
from flodl_py._localsgd.recovery import recover
from flodl_py._localsgd.saving import Saver
from flodl_py._localsgd.sync import SyncReason, WindowSync
from flodl_py._localsgd.timer import WindowTimer
from flodl_py._localsgd.window_rounds import PendingSync
from flodl_py.errors import FlodlError

_SAVE_S = 5e-8  # a value, with its optimizer's state, on a slow disk


class Windows:
    timer: WindowTimer  # of the open one, once the rank has joined

    def __init__(self, local: LocalState) -> None:
        self.local = local
        self.gradients = GradientSync(local)
        self.meter = SpeedMeter(local)
        self.donor = Donor(local)
        self.sync = WindowSync(local, self.gradients, self.meter, self.donor)
        self.saver = Saver(local)
        self.gave_up: e.GaveUp | None = None
        self._save_s = 0.0  # for which a checkpoint holds this rank up

    async def is_in_epoch(self) -> bool:
        """Does all that is owed before the next batch, unless the epoch is over."""
        while True:
            state = self.local.replicated
            is_over = state.finished or state.stopped or self.sync.is_broken_off
            if is_over or state.ledger.epoch != self.local.epoch:
                return False
            if self.sync.pending or not await self.attend_to_duties():
                return True

    async def attend_to_duties(self) -> bool:
        """Not straight after an epoch's last window, so that the state includes the epoch's end.

        Returns whether the state may have been replaced.
        """
        local, state = self.local, self.local.replicated
        is_due, self.sync.checkpoint_due = self.sync.checkpoint_due, False
        if is_due and state.saver == local.rank and not state.rotation.must_agree:
            began = local.now
            await self.saver.save_in_background()
            self._save_s = max(local.now - began, self._save_s / 2)
        if state.recovery_due:
            await self.catch_up(self.timer.grace_s(local.now))
            return True
        return False

    async def is_between_steps(self, *, dry: bool = False) -> bool:
        counter = self.local.counter
        if not (counter.unstepped and counter.samples):
            return True
        overdue = dry or 0 < counter.accumulation <= counter.unstepped
        if overdue and await a.Inspect("gradients hold no work"):
            counter.rest()
            return True
        return False

    async def must_finish(self, pending: PendingSync) -> bool:
        if self.local.counter.samples >= pending.report.samples + pending.report.reserve:
            return True
        return bool(
            self.local.drain or self.local.stops or self.local.leads or await a.Poll(pending.task)
        ) and (await self.is_between_steps())

    async def reason_to_close(self) -> SyncReason | None:
        local, state, counter = self.local, self.local.replicated, self.local.counter
        if self.gradients.is_on:  # so every rank must come to the same answer
            taken = self.gradients.taken
            taken.must_close |= await a.Inspect("a weight has thawed") or local.stops
            is_due = taken.must_close or self.timer.is_due(counter, local.now)
            return SyncReason() if is_due and self.gradients.is_between_steps else None
        has_work = counter.samples or counter.steps or state.rotation.has_unsent
        if local.drain and not has_work and others_carry_on(local):
            raise a.Interrupted
        stepped = counter.samples and not counter.unstepped
        if state.wary and stepped and not await a.Inspect("weights are finite"):
            return SyncReason(culprit=min(counter.last_step_samples, counter.samples))
        is_urgent = local.drain is not None or local.stops or self.timer.must_check_in
        is_urgent |= local.leads is not None or (state.rotation.must_agree and not state.planner)
        is_urgent |= state.ledger.lacks_lease(local.rank)
        is_due = is_urgent or self.timer.is_due(counter, local.now)
        if not (is_due and await self.is_between_steps()):
            return None
        if is_urgent or state.wary or state.rotation.must_agree or not local.strategy.overlaps:
            return SyncReason()
        if local.share and state.planner:
            batches = state.planner.batches_after(state.ledger, local.rank, counter.batches)
            return SyncReason(reserve=sum((local.cursor.slices or ())[:batches]))
        reserve = self.timer.quota
        if state.ledger.size is not None:
            reserve = min(reserve, local.samples_left)
        return SyncReason(reserve=reserve - reserve % counter.profile().stride)

    async def close(self, reason: SyncReason) -> bool:
        """Returns whether the window is over and applied."""
        local = self.local
        if self.sync.pending:
            await self.finish()
            return False
        if self.gave_up and local.last_round and local.last_round.absent:
            await a.Sleep(local.deadlines.heartbeat_s)  # it has nothing to do but ask again
        self.timer.must_check_in = False
        await a.AwaitDevice()
        await self.saver.note_window()
        # Every rank is on its way to these, though perhaps after long work of its own.
        is_patient = bool(reason.evaluates) or reason.steps is not None
        grace_s = self._grace_s(is_patient=is_patient)
        is_final = reason.closing or reason.evaluates or reason.breaks_off
        if local.turn.is_partial and (is_final or local.drain or local.stops or local.leads):
            # All ranks must send the same fragments, so it asks that the next window be whole.
            reason = replace(reason, closing=False, evaluates=0, breaks_off=False)
            reason = replace(reason, asks_agreement=True)
        self._note_sync_work()
        await self.sync.start(reason, grace_s, gave_up=bool(self.gave_up))
        return not reason.trains_on and await self.finish() and not reason.asks_agreement

    async def finish(self) -> bool:
        await a.AwaitDevice()
        try:
            report, decision = await self.sync.finish()
            if self.sync.spans and not (report.evaluates or report.leaving):
                await a.Overhear(await evaluation.gather(self.local, self.sync.spans, b""))
        except BEHIND as error:
            await fall_behind(self.local, error)
            await self.catch_up(0.0)
            return False
        if decision.kind == "apply" and report.leaving:
            raise a.Interrupted
        self.timer.must_check_in |= decision.kind == "reshape"  # even with its work dropped
        has_new_plan = decision.kind == "carry on" and self.local.options.is_planned
        if decision.kind in ("apply", "calibrate", "drop") or has_new_plan:
            await self.open()
        # The rank that evaluated will have its result's effects copied, after its step.
        self.timer.must_check_in |= (
            bool(self.sync.spans) and self.local.takes_some_steps and not report.evaluates
        )
        return decision.kind == "apply"

    async def open(self) -> None:
        local = self.local
        if local.replicated.steps:
            local.counter.take_up(local.replicated.fitted(local.counter.profile()))
        window, profile = local.replicated.window(local.options.policy), local.counter.profile()
        self.timer = WindowTimer(window, local.rank, profile, local.deadlines.grace_s, local.now)
        local.take_up(window)
        await self.gradients.open_window()
        await self.meter.announce()

    async def catch_up(self, grace_s: float) -> None:
        local = self.local
        self._note_sync_work()
        await recover(local, self.donor, grace_s)
        await self.open()
        await self.take_up_the_schedule()
        if local.phase is Phase.FINISHING:
            if local.saving is Saving.UNTRIED:
                await self.saver.save_last(script_ends=False)
            await disconnect(local)
            await self.meter.sum_up()
            if local.saving is Saving.FAILED:
                raise FlodlError(
                    "The training has finished, but neither the controller nor any rank's own disk "
                    "could take its last checkpoint. The log says why. This process's model has "
                    "the final weights, so a script that catches this error can still save them."
                )

    async def take_up_the_schedule(self) -> None:
        """Not while the script has yet to make its step for an epoch that is over."""
        if self.local.epoch in (None, self.local.replicated.ledger.epoch):
            await a.SeekSchedule("epoch")

    def _note_sync_work(self) -> None:
        """For the others to allow for. Until this rank has saved, that time is a guess."""
        save_s = self._save_s or self.local.shared_values * _SAVE_S
        self.local.counter.sync_s = self.sync.work_s + save_s

    def _grace_s(self, *, is_patient: bool) -> float | None:
        """A rank that rests cannot tell how long the others take, and none can of a first step."""
        is_blind = self.local.rests or self.local.replicated.awaits_first_step
        return None if is_blind or is_patient else self.timer.grace_s(self.local.now)
