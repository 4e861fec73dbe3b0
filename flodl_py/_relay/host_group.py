"""One group's rounds on one host: offers come in, an attempt runs, and an outcome answers them.

Once all local ranks have offered, the round takes one of three ways:

- Under a lease, the relay plans it and commits it, unless anything at all is amiss.
- If a standing plan fits it, the relay reports the offers and begins at once.
- Otherwise the relay reports the offers, and waits for the controller's plan.
"""

from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from flodl_py._base.limits import Sizing
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.known_plans import KnownPlans
from flodl_py._protocol.planning import find_bad_payloads, make_plan, outcome_of
from flodl_py._protocol.records import (
    BY_A_RELAY,
    AttemptId,
    AttemptPlan,
    Call,
    Contribution,
    Outcome,
    RoundSummary,
)
from flodl_py._reduce.dtypes import Bytes
from flodl_py._reduce.error_feedback import Feedback
from flodl_py._reduce.layout import layout_of
from flodl_py._relay.all_to_all import AllToAll
from flodl_py._relay.attempt import AttemptContext, HostAttempt, Post
from flodl_py._relay.buffers import Buffer, SharedMemory
from flodl_py._relay.early_arrivals import EarlyArrivals
from flodl_py._relay.in_place import InPlace, room_in_place
from flodl_py._relay.no_payload import NoPayload
from flodl_py._relay.reduction import Reduction, Scatter
from flodl_py._relay.session import RankSession
from flodl_py._relay.uplink import Uplink
from flodl_py.errors import ProtocolError


class HostGroup:
    """Whatever may start an attempt may raise MemoryError."""

    def __init__(
        self,
        host: str,
        last: Outcome,
        uplink: Uplink,
        linked: Collection[str],
        post: Post,
        outbox: Outbox,
        memory: SharedMemory,
        sizing: Sizing,
    ) -> None:
        """`linked` holds the hosts to which this one has a link, as that changes."""
        self.last = last
        self.sessions: dict[int, RankSession] = {}  # by rank
        self.attempt: HostAttempt | None = None
        self.results = Buffer(memory)
        self.feedback = Feedback()
        self.early = EarlyArrivals()
        self._known = KnownPlans()  # those that stand, and with no basis, those made here
        self._uplink = uplink
        self._linked = linked
        self._outbox = outbox
        self._started: AttemptId | None = None
        self._is_confirmed = False  # by the controller, whose plan has the outcome
        self._opened_at = self._started_at = 0.0
        self._context = AttemptContext(
            host, self.sessions, Buffer(memory), self.results, self.feedback, sizing, outbox, post
        )

    @property
    def _is_leased(self) -> bool:
        """The attempt, of which the controller then knows nothing."""
        return self.attempt is not None and self.attempt.plan.id.is_leased

    def offered(self, now: float) -> None:
        """A local rank has."""
        waiting = sum([session.pending is not None for session in self.sessions.values()])
        has_lease = self._uplink.has_lease(self.last.group, now)
        if waiting == 1:
            self._opened_at = now
        is_last = waiting == len(self.sessions)
        if is_last and self._is_ahead(self._next_id(0)) and (offers := self._like_offers()):
            if has_lease and self._may_decide(offers[0]) and (plan := self._plan_here(*offers)):
                self._begin(plan, now)
                return
            if plan := self._standing_plan(*offers):
                self._outbox.log("debug", "plan repeated", round=plan.id.number)
                self.report(plan.basis)
                self._begin(plan, now)
                return
        self.report_if_ready(has_lease=has_lease)

    def report_if_ready(self, *, has_lease: bool = False) -> None:
        """Hold offers back while a local rank's is still to come, to send them as one message."""
        awaited = False
        for rank, session in self.sessions.items():
            if session.pending is None:
                awaited |= not (session.sitting_out or rank in self.last.absent)
            elif not session.pending.reported:
                own = session.pending.offer.contribution
                is_timed = own.grace_s is not None and not has_lease  # else from the next beat
                if is_timed or own.follows or own.number <= self.last.number:
                    return self.report()
        return None if awaited else self.report()

    def report(self, basis: int = 0) -> None:
        if self._is_leased:
            return
        batches: dict[Call, dict[int, Contribution]] = defaultdict(dict)
        for session in self.sessions.values():
            if (pending := session.pending) and not pending.reported:
                pending.reported = True
                batches[pending.offer.call][session.number] = pending.offer.contribution
        for call, contributions in batches.items():
            self._uplink.send(m.Offers(self.last.group, call, contributions, basis))

    def hand_over(self) -> None:
        """Leave the round to the controller, which can go on without a rank."""
        if self._is_leased:
            self._outbox.log("debug", "round handed over", round=self.last.number + 1)
            self.attempt = None
            self.report()

    def remove(self, rank: int) -> None:
        del self.sessions[rank]
        attempt = self.attempt
        if attempt and not attempt.held and attempt.plan.outcome.includes(rank):
            self.attempt = None  # a held result stays: another host may have heard its commit
        self.report_if_ready()

    def relink(self) -> AttemptPlan | None:
        """Forget what went over the old link. Returns the plan whose result is held, if any."""
        for session in self.sessions.values():
            if session.pending:
                session.pending.reported = False
        self.early.expect(None)
        if self.attempt and not self.attempt.held:
            self.attempt = None
        return self.attempt.plan if self.attempt else None

    def start(self, plan: AttemptPlan, now: float) -> None:
        """On the controller's word."""
        self.early.expect(None)
        if plan.id != self._started:
            self._begin(plan, now, is_confirmed=True)
        elif self.attempt:
            self.attempt.plan, self._is_confirmed = plan, True
            self._follow(self.attempt, now)

    def take_chunk(self, message: m.Part | m.Reduced, payload: Bytes | None, now: float) -> None:
        if (attempt := self.attempt) and attempt.plan.id == message.attempt:
            had_aborted = attempt.abort
            attempt.take_chunk(message, payload)
            if not had_aborted:
                self._follow(attempt, now)
        elif isinstance(message, m.Part) and self._is_ahead(message.attempt):
            self.early.keep_part(message, payload)

    def added(self, session: RankSession, answer: m.Added, now: float) -> None:
        session.unanswered -= 1
        if not session.unanswered:
            self._context.ring.writers.discard(session.number)
            self.results.writers.discard(session.number)
        if self.attempt and self.attempt.host_fold:
            self.attempt.host_fold.added(session, answer)
            self.advance(now)

    def advance(self, now: float) -> None:
        if (attempt := self.attempt) and not attempt.abort:
            attempt.advance()
            self._follow(attempt, now)

    def commit(self, attempt_id: AttemptId) -> None:
        if not (self.attempt and self.attempt.held and self.attempt.plan.id == attempt_id):
            raise _not_held(attempt_id.number)
        self.decide(self.attempt.plan.outcome)

    def decide(self, outcome: Outcome) -> None:
        if outcome.number < self.last.number:
            return
        attempt = self.attempt
        if attempt and attempt.held and attempt.plan.id == outcome.attempt:
            if attempt.residual:
                self.feedback.commit(attempt.residual)
            if not self._is_leased and (offers := self._like_offers()):
                self._known.forget(offers[0])
                if attempt.plan.basis:  # any other may be a retry's, which would round differently
                    self._known.keep(*offers, attempt.plan)
        for rank, session in self.sessions.items():
            number = session.pending.number if session.pending else None
            if number == outcome.number and outcome.includes(rank):
                self._outbox.send(session.peer, self._deliver(session, outcome, attempt))
                session.pending = None
        self.last = outcome
        self.early.forget_up_to(outcome.number)
        if attempt and attempt.plan.id.number <= outcome.number:
            self.attempt = None

    def _like_offers(self) -> tuple[Call, dict[int, Contribution]] | None:
        """If every local rank has offered the same call for the next round."""
        call, contributions = None, {}
        for rank, session in self.sessions.items():
            if session.pending is None:
                return None
            offer = session.pending.offer
            call, contributions[rank] = call or offer.call, offer.contribution
            is_next = offer.contribution.number == self.last.number + 1
            if offer.call != call or offer.contribution.follows or not is_next:
                return None
        return (call, contributions) if call else None

    def _may_decide(self, call: Call) -> bool:
        """A round of which the controller has heard is the controller's."""
        sessions = self.sessions
        return (
            tuple(sorted(sessions)) == self.last.members
            and not any(each.pending and each.pending.reported for each in sessions.values())
            and call.op != "admit"
            and (call.op != "broadcast" or call.root in sessions)
        )

    def _plan_here(self, call: Call, offered: dict[int, Contribution]) -> AttemptPlan | None:
        attempt_id, members = self._next_id(0), self.last.members
        if (known := self._known.find(call, offered, members)) and not known.basis:
            return replace(known, id=attempt_id, outcome=outcome_of(attempt_id, offered, members))
        if find_bad_payloads(call, offered):
            return None
        homes = dict.fromkeys(members, self._context.host)
        plan = make_plan(attempt_id, call, offered, homes, self._context.sizing)
        self._known.keep(call, offered, plan)
        return plan

    def _standing_plan(self, call: Call, offered: dict[int, Contribution]) -> AttemptPlan | None:
        known = self._known.find(call, offered, self.last.members)
        if not (known and known.basis and self._uplink.is_led):
            return None
        # A chunk that is dropped for want of a link would be missed by nobody.
        if all(host in self._linked for host in known.partners(self._context.host)):
            return replace(known, id=self._next_id(known.basis))
        return None

    def _next_id(self, basis: int) -> AttemptId:
        return AttemptId(self.last.run, self.last.group, self.last.number + 1, BY_A_RELAY, basis)

    def _is_ahead(self, attempt_id: AttemptId) -> bool:
        is_to_come = attempt_id.run == self.last.run and attempt_id.number > self.last.number
        return is_to_come and (self._started is None or attempt_id > self._started)

    def _begin(self, plan: AttemptPlan, now: float, *, is_confirmed: bool = False) -> None:
        self.attempt, self._started, self._started_at = None, plan.id, now
        self._is_confirmed = is_confirmed
        context = self._context
        # If a rank has just gone, the controller is about to hear of it and plan again.
        if all(rank in self.sessions for rank in plan.share_of(context.host).ranks):
            self.attempt = attempt = _make_attempt(plan, context)
            attempt.advance()
            self._follow(attempt, now)
        for part, payload in self.early.take_parts():
            self.take_chunk(part, payload, now)

    def _follow(self, attempt: HostAttempt, now: float) -> None:
        """After the attempt has moved."""
        plan = attempt.plan
        if self._is_leased and (attempt.abort or attempt.is_complete):
            if attempt.abort or not self._uplink.has_lease(plan.id.group, now):
                self.hand_over()
            else:
                attempt.held = True
                self._uplink.tell(self._summary(plan, now))
                self.decide(plan.outcome)
        elif attempt.abort:
            self._uplink.send(attempt.abort)
        elif attempt.is_complete and self._is_confirmed and not attempt.held:
            attempt.held = True
            self._outbox.log("debug", "result held", round=plan.id.number)
            self._uplink.send(m.Held(plan.id))

    def _summary(self, plan: AttemptPlan, now: float) -> RoundSummary:
        offers = ((rank, self.sessions[rank].pending) for rank in plan.shares[0].scales)
        weights = {rank: each.offer.contribution.weight for rank, each in offers if each}
        times = self._started_at - self._opened_at, now - self._started_at
        nbytes = layout_of(plan.call.schema).nbytes
        return RoundSummary(plan.outcome, plan.call.op, nbytes, weights, *times, 1)

    def _deliver(
        self, session: RankSession, outcome: Outcome, attempt: HostAttempt | None
    ) -> m.Done:
        if outcome.attempt is None:
            return m.Done(outcome)
        if not (attempt and attempt.held and attempt.plan.id == outcome.attempt):
            raise _not_held(outcome.number)
        if session not in attempt.receivers:
            return attempt.done(session, outcome, None)
        self.results.readers.add(session.number)
        key = attempt.segment.key if session.can_map else None
        if key is not None:
            session.share(attempt.segment, self._outbox, is_ring=False)
        return attempt.done(session, outcome, key)


def _make_attempt(plan: AttemptPlan, context: AttemptContext) -> HostAttempt:
    if not plan.chunks():
        return NoPayload(plan, context)
    if segment := room_in_place(plan, context):
        return InPlace(plan, context, segment)
    if plan.call.op == "all_to_all":
        return AllToAll(plan, context)
    return (Scatter if plan.call.slices else Reduction)(plan, context)


def _not_held(number: int) -> ProtocolError:
    return ProtocolError(f"Round {number} was committed without this host's word.")
