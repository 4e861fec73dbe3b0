"""One window's sync: what this rank offers, the rounds that carry it, and applying the result."""

from dataclasses import dataclass

import msgspec

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import evaluation, reshaping, verdicts
from flodl_py._localsgd.connection import BEHIND, noticing_loss, take_note
from flodl_py._localsgd.differences import Differences
from flodl_py._localsgd.donor import Donor
from flodl_py._localsgd.estimates import breadth
from flodl_py._localsgd.evaluation_part import Span
from flodl_py._localsgd.gains import retained
from flodl_py._localsgd.gradient_sync import GradientSync
from flodl_py._localsgd.local_state import LocalState, Phase
from flodl_py._localsgd.meter import SpeedMeter
from flodl_py._localsgd.outer_step import Automatic
from flodl_py._localsgd.pseudo_gradient import PseudoGradient
from flodl_py._localsgd.ranges import part, positions
from flodl_py._localsgd.replicated import WindowDecision
from flodl_py._localsgd.report import SyncTimes, WindowReport
from flodl_py._localsgd.window_rounds import PendingSync, exchange, exchange_in_background
from flodl_py._protocol.overview import Logged
from flodl_py._protocol.records import Outcome
from flodl_py.errors import FlodlError

_REJECTIONS = 8  # in a row, after which the fault is taken to be this rank's own
_NAMED_SAMPLES = 256
_NOISE_STEPS = 64  # over which the ranks' agreement is averaged
_LEAST_BREADTH = 1.2  # below which one rank's change is all but the mean, whatever the noise


@dataclass(frozen=True)
class SyncReason:
    """Why this rank closes its window. The fields mean what they do in a `WindowReport`."""

    reserve: int = 0
    starved: bool = False
    spent: bool = False
    closing: bool = False
    culprit: int = 0
    awaits_epoch: bool = False
    breaks_off: bool = False
    evaluates: int = 0
    size: int | None = None
    steps: int | None = None
    asks_agreement: bool = False

    @property
    def trains_on(self) -> bool:
        """During the round. A rank that evaluates only holds on to its batch."""
        return self.reserve > 0 and not (self.evaluates or self.asks_agreement)


class WindowSync:
    def __init__(
        self, local: LocalState, gradients: GradientSync, meter: SpeedMeter, donor: Donor
    ) -> None:
        self.pending: PendingSync | None = None
        self.checkpoint_due = False
        self.epochs = 0  # that the script asked for
        self.is_abandoned = False  # this rank rested, and all that trained have given up
        self.is_broken_off = False  # or they have all left the loop
        self.spans: dict[int, Span] = {}  # of an evaluation after the last window
        self.partners: set[int] = set()  # of this rank in it
        self.work_s = 0.0  # that a whole window would take this rank, going by the last
        self._given_up: set[int] = set()
        self.differences = Differences(local)
        self._local = local
        self._gradients = gradients
        self._meter = meter
        self._donor = donor
        self._cost_s = 0.0  # these four are of the window before
        self._times = SyncTimes()
        self._divergence = 0.0
        self._unsent: Logged = {}
        self._lacks_a_write = False  # that another script made before these exact steps
        self._rejections = 0
        self._trained = 0

    async def start(self, reason: SyncReason, grace_s: float | None, *, gave_up: bool) -> None:
        """With a reserve, the rounds begin now, in the background. Otherwise `finish` runs them."""
        local, counter, began = self._local, self._local.counter, self._local.now
        planner, change, turn, part = local.replicated.planner, None, local.turn, local.turn.part
        amends = await a.Inspect("the model has other tensors")
        if planner and planner.defers_commit:
            part = planner.probed_part
        else:
            is_idle = not (counter.steps or local.unsent.carried_by(turn, counter.samples))
            change = await a.Capture(turn, reason.trains_on, is_idle)
            await a.SeekSchedule("capture")
            if part < 1:  # a small model's fragments are far from equal
                part = sum(each.fragment.size for each in change) / max(local.shared_values, 1)
        report = await self._report(reason, change, gave_up=gave_up, amends=amends)
        wire = local.strategy.window_wire(is_partial=turn.is_partial)
        self.pending = pending = PendingSync(
            report,
            change,
            counter.steps,
            grace_s,
            "f32" if change and change.needs_f32 else wire,
            part,
            local.shared_values,
            local.outer,
            retained(local.strategy)
            * (reason.trains_on and local.options.outer is Automatic.OUTER),
            has_unsent=local.replicated.rotation.has_unsent,
            owes_a_last_window=local.owes_a_last_window,
            trains_on=reason.trains_on,
            is_logged=local.replicated.rotation.newcomer_rate > 0,
            guard=local.replicated.guard,
            wire_era=local.replicated.wire_era,
            leader=local.replicated.leader,
            effort=local.effort.total,
        )
        local.enter(Phase.SYNCING)
        if reason.trains_on:
            pending.task = await a.Spawn(exchange_in_background(pending, local.rank))
        pending.work_s = local.now - began

    async def _report(
        self, reason: SyncReason, change: PseudoGradient | None, *, gave_up: bool, amends: bool
    ) -> WindowReport:
        local, counter, state = self._local, self._local.counter, self._local.replicated
        # It asks for less only once, since another rank may still train what this one froze.
        reshapes = bool(change and not local.declared <= change.wanted <= local.selection)
        has_written = bool(change) and await a.Inspect("weights were written between epochs")
        reshapes |= has_written  # so that ranks whose scripts have not can hold their work back
        if change and not reshapes:
            local.declared = change.wanted
        is_settling = reason.closing or bool(reason.evaluates)
        # A step may follow the loader's end, and a script may change the model after its last.
        stepped = counter.steps or (is_settling and await a.Inspect("weights have changed"))
        samples = local.unsent.carried_by(local.turn, counter.samples)
        acts = not local.turn.is_partial
        weight = samples**local.options.gamma if samples else float(bool(stepped))
        weight *= not self._lacks_a_write
        profile, ledger = counter.profile(), state.ledger
        (period, metrics), self._unsent = await a.Observe(self._unsent), {}
        tells_rates = (local.others_rest or state.is_exact) and not local.rests
        outside, first_input = await a.ReadHabits()
        return WindowReport(
            profile,
            state.digest(await a.ReadDigest()),
            counter.samples,
            counter.batches,
            await a.ReadStream(counter.batches),
            leaving=acts
            and local.drain is not None
            and not (reason.closing or reason.reserve or reason.evaluates),
            gave_up=gave_up,
            reshapes=reshapes,
            amends=amends,
            outside=outside,
            first_input=first_input,
            leads=local.leads if acts else None,
            replaces=change.buffers.replaced if change and change.buffers else b"",
            weight=weight if change and not reshapes else 0.0,  # else it will be held again
            move=await verdicts.own_move(local, change, has_written) if change else None,
            cost_s=self._cost_s,
            divergence=self._divergence,
            period=period,
            times=self._times,
            noise=local.noise,
            run=local.spec.run,
            epoch=ledger.epoch + (ledger.done / ledger.size if ledger.size else 0.0),
            epochs=self.epochs,
            trained=self._trained,
            samples_per_s=1 / profile.pace if profile.pace else 0.0,
            metrics=metrics,
            speed=self._meter.speed,
            progress=self._meter.progress,
            rests=local.rests,
            lacks_optimizer=local.lacks_optimizer or local.rests,
            lacks_schedule=local.lacks_schedule,
            has_written=has_written,
            rates=await a.ReadRates() if tells_rates else (),
            gpu=local.gpu,
            data=local.data,
            shape=await a.ReadStepShape() if state.awaits_first_step and counter.samples else None,
            stops=local.stops and acts,
            turn=local.turn,
            newcomer_rate=await self._donor.slowest_link(),
            **vars(reason),
        )

    async def finish(self) -> tuple[WindowReport, WindowDecision]:
        """Wait for the rounds. Returns this rank's report, and what has become of the window."""
        local, pending, began = self._local, self.pending, self._local.now
        assert pending
        self.pending, state, strategy = None, local.replicated, local.strategy
        local.lacks_optimizer |= local.rests
        try:
            with noticing_loss(local):
                if state.is_exact:
                    await self._gradients.wait_for_the_rest(pending.grace_s)
                    pending.report = self._gradients.amended(pending.report)
                first, last, reports, round_s, contributors, step, faults, doubts = await (
                    a.Wait(pending.task) if pending.task else exchange(pending, local.rank)
                )
        except BEHIND:
            self._unsent = pending.report.metrics  # a busy rank's are often its only validation
            raise
        local.enter(Phase.APPLYING)
        arrived_at, report, taken = local.now, pending.report, self._gradients.taken
        take_note(local, first)
        take_note(local, last)
        self._hear_of_stops(reports, rests=report.rests)
        rejected, epoch = local.rank in first.rejected, state.ledger.epoch
        count = (report.culprit or report.samples) if rejected else report.culprit
        suspects = positions(part(local.queue, report.samples + taken.dropped - count, count))
        policy, was_exact = local.options.policy, state.is_exact
        is_wrong = local.rank in faults or bool(report.fault)
        if faults:
            decision = state.turn_away(reports, faults)
        # Ranks that took the same steps can stand in for each other.
        elif len(contributors) > 1 and not (was_exact and all(contributors)):
            await a.Log(
                "info", "a rank was lost between two fragments, so the window is sent again"
            )
            decision = state.hold(reports)
            state.recovery_due |= bool(first.rejected)  # for its optimizer
        else:
            decision = state.settle(policy, reports, first.rejected, first.members, taken.samples)
        if is_held := was_exact and decision.kind == "reshape":
            # The exact steps stay in hand. A newcomer would lack them, and the other ranks' weights
            # hold a faulty rank's samples, so it keeps its count until the next window judges it.
            rejected = is_wrong = False
        else:
            state.recovery_due |= first.knocking or last.knocking
        self._cost_s = 0.0
        is_lost = was_exact and decision.kind == "apply" and not first.mass and report.batches > 0
        self._lacks_a_write &= decision.kind == "reshape"
        if decision.kind == "apply":
            await self._apply(pending, first, reports, step, rejected or is_lost or is_wrong)
            if first.mass:
                self._cost_s = pending.work_s + local.now - began
            self.checkpoint_due = local.checkpoint_was_due = first.checkpoint_due
            if not is_lost and (was_exact or not rejected):  # the others keep its exact steps
                await a.SeekSchedule("commit")
        self._times = self._timed(pending, first, round_s, local.now - arrived_at)
        local.lacks_optimizer |= is_wrong
        if rejected or is_lost or is_wrong or decision.kind == "drop":
            await local.drop_work()
            await a.SeekSchedule("commit")
        local.enter(Phase.TRAINING)
        if decision.kind == "apply":
            faults = {rank: each.fault for rank, each in reports.items() if each.fault}
        await verdicts.announce(local, self._meter, faults, doubts)
        if not is_held:
            await self._judge_nan(decision, report, rejected or (was_exact and count > 0), suspects)
        if decision.kind == "reshape":
            assert pending.change
            if any(each.has_written for each in reports.values()) and not report.has_written:
                await self._give_way()
            wanted = pending.change.wanted
            await reshaping.select(local, wanted, pending.grace_s, follows=pending.follows)
        elif decision.kind == "apply" and first.mass:
            await self._meter.add_window(reports, strategy)
        if len(outside := {x.outside for x in reports.values() if x.samples}) == 1 and all(outside):
            await a.ShareOutside(outside.pop())
        if decision.kind == "apply" and (leading := [r for r, x in reports.items() if x.leads]):
            local.leads, local.lacks_schedule = None, local.rank != leading[0] and len(reports) > 1
        proposers = [r for r, each in reports.items() if each.amends and r not in first.rejected]
        if proposers and decision.kind in ("apply", "calibrate"):
            await reshaping.amend(local, proposers[0], pending.grace_s, follows=pending.follows)
        rates = [each.rates for each in reports.values() if each.rates and not each.fault]
        if report.rests and rates and decision.kind == "apply":  # so the guard has passed them
            await a.AdoptRates(rates[0])
        self.spans = evaluation.spans_of(reports) if decision.kind == "apply" else {}
        self.partners = {r for r, each in reports.items() if each.evaluates == report.evaluates}
        await self.differences.compare(reports, was_exact=was_exact)
        if state.finished or (state.ledger.epoch > epoch and local.epoch is not None):
            await self.differences.note_tensors()
        if local.is_leader:
            await a.ShowMetrics([each.metrics for each in reports.values()], epoch)
        return report, decision

    async def _give_way(self) -> None:
        """Its work is on weights that another script has replaced, and a mean would blend them."""
        local = self._local
        if local.replicated.is_exact:  # whose samples are in the others' weights too
            self._lacks_a_write = True
        elif local.counter.batches:
            await local.drop_work()
            await a.SeekSchedule("commit")

    def _hear_of_stops(self, reports: dict[int, WindowReport], *, rests: bool) -> None:
        takers = self._local.strategy.shares.keys()
        given_up = {rank for rank, each in reports.items() if each.gave_up}
        if rests and given_up - self._given_up:
            self.is_abandoned |= takers <= given_up
        self._given_up = given_up
        if rests and (left := {rank for rank, each in reports.items() if each.breaks_off}):
            self.is_broken_off |= takers <= left

    def _timed(
        self, pending: PendingSync, outcome: Outcome, round_s: float, applying_s: float
    ) -> SyncTimes:
        taken = self._gradients.taken
        if not (outcome.mass and pending.part):
            return SyncTimes(latency_s=round_s, values=pending.values)
        work_s = pending.work_s + applying_s if pending.change else 0.0
        stall_s = sum(taken.stalls_s) / max(pending.steps, 1)
        self.work_s = work_s / pending.part or self.work_s
        times = round_s, work_s, stall_s, taken.latency_s
        return SyncTimes(pending.wire, pending.part, *times, pending.values, not pending.change)

    async def _apply(
        self,
        pending: PendingSync,
        outcome: Outcome,
        reports: dict[int, WindowReport],
        step: a.OuterStep | None,
        is_dropped: bool,
    ) -> None:
        local, report, change = self._local, pending.report, pending.change
        assert change
        if step:
            counted = [reports[rank] for rank in outcome.ranks if reports[rank].weight]
            is_apart = len(counted) > 1 and local.strategy.mode != "exact"
            if len(counted) > 1 and change.buffers and change.turn.fragments == 1:
                await self.differences.note_counters(change.buffers, report.batches)
            await self._donor.log(step, pending.wire)
            spread = await msgspec.structs.replace(step, writes_model=not is_dropped)
            self._divergence = spread.divergence
            ranks = breadth([each.weight for each in counted])
            # Ranks pick other values for the sparse wire, however well they agree.
            if is_apart and spread.gain and ranks > _LEAST_BREADTH and pending.wire != "sparse":
                noise = min(max((spread.gain - 1) / (ranks - 1), 0.0), 1.0)
                local.noise += (noise - local.noise) * min(local.strategy.steps / _NOISE_STEPS, 0.5)
        if not is_dropped:
            self._trained += report.samples
            local.unsent.commit(change.turn, report.samples or int(pending.steps > 0))
            verdicts.note_commit(local, pending, reports.values())
            samples = report.samples + self._gradients.taken.dropped
            local.counter.subtract(samples, report.batches, pending.steps)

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
            self._meter.note_rejection("it gave NaN or infinity")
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
