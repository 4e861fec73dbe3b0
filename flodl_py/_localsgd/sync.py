"""One window's sync: what this rank offers, the rounds that carry it, and applying the result."""

from dataclasses import dataclass

import msgspec
import numpy as np

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.connection import BEHIND, noticing_loss, run_round, take_note
from flodl_py._localsgd.local_state import LocalState, Phase
from flodl_py._localsgd.pseudo_gradient import PseudoGradient
from flodl_py._localsgd.ranges import part, positions
from flodl_py._localsgd.replicated import WindowDecision, WindowReport
from flodl_py._protocol.overview import Logged
from flodl_py._protocol.records import MissedRoundsError, Outcome
from flodl_py.errors import FlodlError

_REJECTIONS = 8  # in a row, after which the fault is taken to be this rank's own
_NAMED_SAMPLES = 256

_read_report = msgspec.msgpack.Decoder(WindowReport).decode


@dataclass(frozen=True)
class SyncReason:
    """Why this rank closes its window. The fields mean what they do in a `WindowReport`."""

    reserve: int = 0
    starved: bool = False
    spent: bool = False
    closing: bool = False
    culprit: int = 0


@dataclass
class PendingSync:
    report: WindowReport
    change: PseudoGradient
    steps: int
    grace_s: float
    blocked_s: float = 0.0  # for which it has kept the script waiting
    task: a.Task | None = None  # if the script trains on meanwhile


class WindowSync:
    def __init__(self, local: LocalState) -> None:
        self.pending: PendingSync | None = None
        self.checkpoint_due = False
        self.epochs = 0  # that the script asked for
        self._local = local
        self._cost_s = 0.0  # these three are of the window before
        self._divergence = 0.0
        self._unsent: Logged = {}
        self._rejections = 0
        self._trained = 0

    async def start(self, reason: SyncReason, grace_s: float, *, gave_up: bool) -> None:
        """With a reserve, the rounds begin now, in the background. Otherwise `finish` runs them."""
        local, counter, began = self._local, self._local.counter, self._local.now
        change = await a.Capture(trains_on=reason.reserve > 0)
        # It asks for less only once, since another rank may still train what this one froze.
        reshapes = not local.declared <= change.wanted <= set(local.replicated.shared)
        if not reshapes:
            local.declared = change.wanted
        # A step may follow the loader's end, and a script may change the model after its last.
        stepped = counter.steps or (reason.closing and await a.Inspect("weights have changed"))
        weight = counter.samples**local.options.gamma if counter.samples else float(bool(stepped))
        profile, ledger = counter.profile(), local.replicated.ledger
        (period, metrics), self._unsent = await a.Observe(self._unsent), {}
        report = WindowReport(
            profile,
            local.replicated.digest(await a.ReadDigest()),
            counter.samples,
            counter.batches,
            leaving=local.drain is not None and not (reason.closing or reason.reserve),
            gave_up=gave_up,
            reshapes=reshapes,
            weight=0.0 if reshapes else weight,  # this window will be held again
            moved=change.moved,
            cost_s=self._cost_s,
            divergence=self._divergence,
            period=period,
            run=local.spec.run,
            epoch=ledger.epoch + (ledger.done / ledger.size if ledger.size else 0.0),
            epochs=self.epochs,
            trained=self._trained,
            samples_per_s=1 / profile.pace if profile.pace else 0.0,
            metrics=metrics,
            **vars(reason),
        )
        self.pending = pending = PendingSync(report, change, counter.steps, grace_s)
        local.enter(Phase.SYNCING)
        if reason.reserve:
            pending.task = await a.Spawn(self._exchange_in_background(pending))
        pending.blocked_s = local.now - began

    async def finish(self) -> WindowReport | None:
        """Wait for the rounds. Returns this rank's report, if the window was applied."""
        local, pending, began = self._local, self.pending, self._local.now
        assert pending
        self.pending, report, state = None, pending.report, local.replicated
        try:
            with noticing_loss(local):
                first, last = await (
                    a.Wait(pending.task) if pending.task else self._exchange(pending)
                )
        except BEHIND:
            self._unsent = report.metrics  # a busy rank's are often its only validation loss
            raise
        local.enter(Phase.APPLYING)
        take_note(local, first)
        take_note(local, last)
        reports = {rank: _read_report(note) for rank, note in sorted(first.notes.items())}
        rejected, epoch = local.rank in first.rejected, state.ledger.epoch
        count = (report.culprit or report.samples) if rejected else 0
        suspects = positions(part(local.queue, report.samples - count, count))
        decision = state.settle(local.options.policy, reports, first.rejected, first.members)
        state.recovery_due |= first.knocking or last.knocking
        self._cost_s = 0.0
        if decision.kind == "apply":
            await self._apply(pending, first, reports, rejected)
            self._cost_s = pending.blocked_s + local.now - began if first.mass else 0.0
            self.checkpoint_due = first.checkpoint_due
            await a.SeekSchedule("commit")
        if rejected:
            await local.drop_work()
        local.enter(Phase.TRAINING)
        await self._judge_nan(decision, report, rejected, suspects)
        if decision.kind == "reshape":
            await self._reshape(pending)
        if state.leader == local.rank:
            await a.ShowMetrics([each.metrics for each in reports.values()], epoch)
        return report if decision.kind == "apply" else None

    async def _exchange_in_background(self, pending: PendingSync) -> tuple[Outcome, Outcome]:
        try:
            return await self._exchange(pending)
        except MissedRoundsError:
            await a.SitOut(True)  # the script may not be back for a while
            raise

    async def _exchange(self, pending: PendingSync) -> tuple[Outcome, Outcome]:
        """The window's first round and its last. Integer buffers need a second one."""
        change, report, grace_s = pending.change, pending.report, pending.grace_s
        note, wire = msgspec.msgpack.encode(report), self._local.options.wire
        names = tuple(change.means)
        first = await a.RunRound(
            "average", change.floats(), report.weight, note, grace_s, wire=wire, names=names
        )
        if not (change.maxima and first.mass):
            return first, first
        if not report.weight or self._local.rank in first.rejected:
            change.withdraw_maxima()
        return first, await a.RunRound("max", list(change.maxima.values()), grace_s=grace_s)

    async def _apply(
        self,
        pending: PendingSync,
        outcome: Outcome,
        reports: dict[int, WindowReport],
        rejected: bool,
    ) -> None:
        local, report = self._local, pending.report
        if outcome.mass:
            counted = [reports[rank] for rank in outcome.ranks if reports[rank].weight]
            moved = sum(each.weight * each.moved for each in counted) / outcome.mass
            # Momentum carries a trend on, and what follows the last epoch is none.
            closing = all(each.closing or each.leaving for each in reports.values())
            closing &= any(each.closing for each in reports.values())
            outer = None if closing else local.options.outer
            self._divergence = await a.OuterStep(pending.change, moved, outer, not rejected)
        if not rejected:
            self._trained += report.samples
            local.counter.subtract(report.samples, report.batches, pending.steps)

    async def _reshape(self, pending: PendingSync) -> None:
        """Agree which tensors the windows send, after some rank froze or thawed one."""
        local, wanted = self._local, pending.change.wanted
        names = [name for name, tensor in local.spec.tensors.items() if not tensor.tied_to]
        flags = np.array([name in wanted for name in names], bool)
        await run_round(local, a.RunRound("or", [flags], grace_s=pending.grace_s))
        shared = tuple(name for name, flag in zip(names, flags, strict=True) if flag)
        await a.Share(shared)
        local.replicated.shared, local.declared = shared, wanted

    async def _judge_nan(
        self, decision: WindowDecision, report: WindowReport, rejected: bool, suspects: list[int]
    ) -> None:
        if decision.poisonous:
            raise FlodlError(
                f"The step on samples {await _name(list(decision.poisonous))} of the dataset gave "
                "NaN or infinity every time it was tried. Check those samples, or lower the "
                "learning rate."
            )
        if rejected:
            self._rejections += 1
            await a.Log("warning", "this rank's window gave NaN or infinity, and is dropped")
        elif report.weight:
            self._rejections = 0
        if self._rejections >= _REJECTIONS:
            last = f", the last on samples {await _name(suspects)} of the dataset" * bool(suspects)
            raise FlodlError(
                f"This rank's weights turned to NaN or infinity in {_REJECTIONS} windows in a row"
                f"{last}. Check its data and its device, or lower the learning rate."
            )


async def _name(places: list[int]) -> str:
    indices = await a.NameSamples(places)
    more = f" and {len(indices) - _NAMED_SAMPLES} more" if len(indices) > _NAMED_SAMPLES else ""
    return f"{sorted(indices)[:_NAMED_SAMPLES]}{more}"
