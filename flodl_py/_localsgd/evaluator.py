"""A rank whose script evaluates, perhaps with a batch in hand that it has yet to train on."""

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.connection import BEHIND, fall_behind
from flodl_py._localsgd.evaluation import gather
from flodl_py._localsgd.evaluation_part import Part, Span
from flodl_py._localsgd.local_state import Phase
from flodl_py._localsgd.ranges import Ranges, part
from flodl_py._localsgd.sync import SyncReason
from flodl_py._localsgd.windows import Windows

_ALL: Span = (0.0, 1.0)


class Evaluator:
    def __init__(self, windows: Windows) -> None:
        self.is_step_void = False  # the batch in hand is no longer this rank's
        self._local = windows.local
        self._windows = windows
        self._held: tuple[int, int, Ranges] = (0, 0, ())  # samples, batches and their positions
        self._gradients_since: int | None = None  # the rank's count of drops, if those have any
        self._began = 0.0

    async def begin(self, key: int, *, is_busy: bool) -> Span:
        local, windows, counter = self._local, self._windows, self._local.counter
        windows.sync.spans = {}
        if is_busy or local.phase not in (Phase.TRAINING, Phase.SYNCING):
            return _ALL
        self._began = local.now
        await windows.gradients.end_batch(windows.timer.slack_s)
        await self._drop_a_void_step()
        await a.SeekSchedule("pause")
        samples, batches = counter.give_back()
        self._held = samples, batches, part(local.queue, counter.samples, samples)
        has_gradients = batches and not await a.Inspect("gradients hold no work")
        self._gradients_since = local.drops if has_gradients else None
        if not windows.gradients.is_step_spoiled:  # else it may be yet to come, and be left out
            windows.gradients.forget_gradients()
        if windows.sync.pending:
            await windows.finish()
        while await self._is_ready() and local.rank not in windows.sync.spans:
            reserve = samples * (self._still_holds() and not local.rests)
            await windows.close(SyncReason(reserve=reserve, evaluates=key))
        return windows.sync.spans.get(local.rank, _ALL)

    async def end(self, result: bytes) -> list[Part]:
        local, windows, spans = self._local, self._windows, self._windows.sync.spans
        if local.rank not in spans:
            return [Part(_ALL, result)]
        spans = {rank: span for rank, span in spans.items() if rank in windows.sync.partners}
        parts = [Part(span, result * (rank == local.rank)) for rank, span in spans.items()]
        windows.sync.spans = {}
        try:
            parts = await gather(local, spans, result)
        except BEHIND as error:
            await fall_behind(local, error)
            await windows.catch_up(0.0)
        # With a batch in hand its next round is of gradients, so a recovery cannot wait.
        if await self._is_ready() if self._held[1] else local.phase is Phase.TRAINING:
            await windows.open()
            await self._take_again()
            if local.takes_some_steps and local.counter.is_in_batch:
                local.leads = local.leads or "evaluation"
        local.counter.excuse(local.now - self._began)
        return parts

    async def end_batch(self) -> None:
        await self._drop_a_void_step()
        self.is_step_void = False

    async def _drop_a_void_step(self) -> None:
        if self.is_step_void:
            await a.DropWork()
            self._local.counter.reset()
            await self._windows.take_up_the_schedule()

    async def _is_ready(self) -> bool:
        """No checkpoint is made here, since the script has yet to act on its result."""
        local, windows = self._local, self._windows
        while local.replicated.recovery_due and local.phase is Phase.TRAINING:
            if local.rank in windows.sync.spans:
                break
            await windows.catch_up(windows.timer.grace_s(local.now))
        # A step would spoil the final weights.
        self.is_step_void |= local.phase is Phase.FINISHING and bool(self._held[1])
        return local.phase is Phase.TRAINING

    def _still_holds(self) -> bool:
        local, (samples, _, places) = self._local, self._held
        ledger = local.replicated.ledger
        if not (samples and ledger.epoch == local.epoch and local.rank in ledger.workers):
            return False
        if self._gradients_since not in (None, local.drops):
            return False
        cursor = local.cursor
        if cursor.slices is not None:
            front = cursor.slices[: self._held[1]]
            if (sum(front), len(front)) != self._held[:2]:
                return False
        return part(cursor.queue, cursor.skip, samples) == places

    async def _take_again(self) -> None:
        local, gradients, (samples, batches, _) = self._local, self._windows.gradients, self._held
        if local.counter.is_in_batch:
            await a.SeekSchedule("batch")
        self.is_step_void |= bool(batches) and not self._still_holds()
        if batches and not self.is_step_void:
            local.counter.take_again(samples, batches)
            if gradients.is_on:
                gradients.take_again(batches)
