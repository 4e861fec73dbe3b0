"""One window's sync: what this rank offers, the rounds that carry it, and applying the result."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec
import numpy as np

from flodl_py._base.logs import get_logger
from flodl_py._client.session import MissedRoundsError
from flodl_py._localsgd.ranges import part, positions
from flodl_py._localsgd.replicated import WindowDecision, WindowReport
from flodl_py._protocol.records import Outcome
from flodl_py._training.link import BEHIND, Link
from flodl_py._training.metrics import Metrics
from flodl_py._training.replica import Capture
from flodl_py._training.state import State
from flodl_py.errors import FlodlError

_REJECTIONS = 8  # in a row, after which the fault is taken to be this rank's own
_NAMED_SAMPLES = 256


@dataclass(frozen=True)
class Intent:
    """Why this rank closes its window. The fields mean what they do in a `WindowReport`."""

    reserve: int = 0
    starved: bool = False
    spent: bool = False
    leaving: bool = False
    closing: bool = False
    gave_up: bool = False
    culprit: int = 0


@dataclass
class Flight:
    report: WindowReport
    capture: Capture
    steps: int
    grace_s: float
    outcomes: Future[tuple[Outcome, Outcome]] = field(default_factory=Future)  # first and last


class Windows:
    def __init__(self, link: Link, state: State, metrics: Metrics) -> None:
        self.checkpoint_due = False
        self.epochs = 0  # that the script asked for
        self._link = link
        self._state = state
        self._metrics = metrics
        self._log = get_logger("training")
        self._blocked_s = 0.0  # by this window's sync, so far
        self._cost_s = 0.0  # these two are of the window before
        self._divergence = 0.0
        self._rejections = 0
        self._trained = 0

    def launch(self, intent: Intent, grace_s: float) -> Flight:
        """With a reserve, the rounds run in the background. Otherwise they are over on return."""
        began = time.monotonic()
        state, meter = self._state, self._state.meter
        capture = state.replica.capture(trains_on=intent.reserve > 0)
        # It asks for less only once, since another rank may still train what this one froze.
        reshapes = not state.declared <= capture.wanted <= set(state.progress.shared)
        if not reshapes:
            state.declared = capture.wanted
        # A step may follow the loader's end, and a script may change the model after its last.
        stepped = meter.steps or (intent.closing and state.replica.has_changed())
        weight = meter.samples**state.options.gamma if meter.samples else float(bool(stepped))
        profile, ledger = meter.profile(), state.progress.ledger
        report = WindowReport(
            profile,
            state.digest(),
            meter.samples,
            meter.batches,
            reshapes=reshapes,
            weight=0.0 if reshapes else weight,  # this window will be held again
            moved=capture.moved,
            cost_s=self._cost_s,
            divergence=self._divergence,
            period=state.schedule.period if state.schedule else 0,
            run=state.terms.run,
            epoch=ledger.epoch + (ledger.done / ledger.size if ledger.size else 0.0),
            epochs=self.epochs,
            trained=self._trained,
            samples_per_s=1 / profile.pace if profile.pace else 0.0,
            metrics=self._metrics.drain(),
            **vars(intent),
        )
        flight = Flight(report, capture, meter.steps, grace_s)
        if intent.reserve:
            threading.Thread(target=self._fly, args=(flight,), name="flodl", daemon=True).start()
        else:
            with self._keeping_metrics(flight):
                flight.outcomes.set_result(self._exchange(flight))
        self._blocked_s = time.monotonic() - began
        return flight

    @contextlib.contextmanager
    def _keeping_metrics(self, flight: Flight) -> Iterator[None]:
        try:
            yield
        except BEHIND:
            self._metrics.put_back(flight.report.metrics)
            raise

    def _fly(self, flight: Flight) -> None:
        try:
            flight.outcomes.set_result(self._exchange(flight))
        except BaseException as error:
            if isinstance(error, MissedRoundsError):
                self._link.sit_out(True)  # the script may not be back for a while
            flight.outcomes.set_exception(error)

    def _exchange(self, flight: Flight) -> tuple[Outcome, Outcome]:
        link, capture, report = self._link, flight.capture, flight.report
        first = link.call(
            "average",
            capture.floats(),
            weight=report.weight,
            note=report,
            grace_s=flight.grace_s,
            wire=self._state.options.wire,
            names=self._state.progress.shared,
        )
        if not (capture.maxima and first.mass):
            return first, first
        if not report.weight or link.rank in first.rejected:  # so what it counted does not count
            for name, values in capture.maxima.items():
                values[:] = self._state.replica.anchor_of(name)
        return first, link.call("max", list(capture.maxima.values()), grace_s=flight.grace_s)

    def land(self, flight: Flight) -> bool:
        """Wait for the rounds. Returns whether the window was applied."""
        began = time.monotonic()
        with self._keeping_metrics(flight):
            first, last = flight.outcomes.result()
        state, progress = self._state, self._state.progress
        reports = {
            r: msgspec.msgpack.decode(n, type=WindowReport) for r, n in sorted(first.notes.items())
        }
        rejected = self._link.rank in first.rejected
        suspects = self._suspects(flight.report) if rejected else []
        epoch = progress.ledger.epoch
        verdict = progress.settle(state.options.policy, reports, first.rejected, first.members)
        progress.recovery_due |= first.knocking or last.knocking
        self._cost_s = 0.0
        if verdict.kind == "apply":
            self._apply(flight, first, reports, rejected)
            self._cost_s = self._blocked_s + time.monotonic() - began if first.mass else 0.0
            self.checkpoint_due = first.checkpoint_due
        if rejected:
            state.drop_work()
        self._judge_nan(verdict, flight, rejected, suspects)
        if verdict.kind == "reshape":
            self._reshape(flight)
        if progress.leader == self._link.rank and self._metrics.is_due():
            self._metrics.show(
                (r.metrics for r in reports.values()), epoch=epoch, ranks=len(reports)
            )
        return verdict.kind == "apply"

    def _apply(
        self, flight: Flight, outcome: Outcome, reports: dict[int, WindowReport], rejected: bool
    ) -> None:
        state, replica, capture = self._state, self._state.replica, flight.capture
        if outcome.mass:
            moved = sum(
                reports[r].weight * reports[r].moved for r in outcome.ranks if reports[r].weight
            )
            self._divergence = replica.divergence(capture, moved / outcome.mass)
            # Momentum carries a trend on, and what follows the last epoch is none.
            closing = all(report.closing or report.leaving for report in reports.values())
            closing &= any(report.closing for report in reports.values())
            replica.advance(capture, None if closing else state.options.outer)
            if not rejected:
                replica.restore(capture.sent)
        if not rejected:
            self._trained += flight.report.samples
            state.meter.subtract(flight.report.samples, flight.report.batches, flight.steps)

    def _reshape(self, flight: Flight) -> None:
        state = self._state
        wanted = np.array([name in flight.capture.wanted for name in state.names], bool)
        self._link.call("or", [wanted], grace_s=flight.grace_s)
        shared = tuple(name for name, flag in zip(state.names, wanted, strict=True) if flag)
        state.replica.share(shared)
        state.progress.shared, state.declared = shared, flight.capture.wanted

    def _suspects(self, report: WindowReport) -> list[int]:
        queue = self._state.progress.ledger.workers[self._link.rank].queue
        count = report.culprit or report.samples
        return self._state.feed.indices(positions(part(queue, report.samples - count, count)))

    def _judge_nan(
        self, verdict: WindowDecision, flight: Flight, rejected: bool, suspects: list[int]
    ) -> None:
        if verdict.poisonous:
            samples = _name(self._state.feed.indices(list(verdict.poisonous)))
            raise FlodlError(
                f"The step on samples {samples} of the dataset gave NaN or infinity every time it "
                "was tried. Check those samples, or lower the learning rate."
            )
        if rejected:
            self._rejections += 1
            self._log.warning("this rank's window gave NaN or infinity, and is dropped")
        elif flight.report.weight:
            self._rejections = 0
        if self._rejections >= _REJECTIONS:
            last = f", the last on samples {_name(suspects)} of the dataset" if suspects else ""
            raise FlodlError(
                f"This rank's weights turned to NaN or infinity in {_REJECTIONS} windows in a row"
                f"{last}. Check its data and its device, or lower the learning rate."
            )


def _name(indices: list[int]) -> str:
    more = f" and {len(indices) - _NAMED_SAMPLES} more" if len(indices) > _NAMED_SAMPLES else ""
    return f"{sorted(indices)[:_NAMED_SAMPLES]}{more}"
