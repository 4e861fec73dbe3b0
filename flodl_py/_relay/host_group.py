"""One group's rounds on one host: offers go up together, and an outcome answers them."""

from collections import defaultdict

from flodl_py._base.limits import Sizing
from flodl_py._protocol import records
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.messages import Done, Offers, Part, Reduced
from flodl_py._reduce.dtypes import Bytes
from flodl_py._reduce.error_feedback import Feedback
from flodl_py._relay.all_to_all import AllToAll
from flodl_py._relay.attempt import AttemptContext, HostAttempt, Post
from flodl_py._relay.buffers import Buffer, SharedMemory
from flodl_py._relay.host_fold import HostFold
from flodl_py._relay.reduction import Reduction
from flodl_py._relay.session import RankSession, ShareSegment
from flodl_py.errors import ProtocolError


class HostGroup:
    def __init__(
        self,
        host: str,
        last: records.Outcome,
        post: Post,
        outbox: Outbox,
        memory: SharedMemory,
        sizing: Sizing,
    ) -> None:
        self.last = last
        self.sessions: dict[int, RankSession] = {}  # by rank
        self.attempt: HostAttempt | None = None
        self.results = Buffer(memory)
        self.feedback = Feedback()
        self._ring = Buffer(memory)
        self._sizing = sizing
        self._host = host
        self._post = post
        self._started: records.AttemptId | None = None
        self._early: list[tuple[Part, Bytes | None]] = []  # of one attempt, ahead of its plan
        self._outbox = outbox
        self._context = AttemptContext(
            host, self.sessions, self.results, self.feedback, outbox, post
        )

    def report_if_ready(self) -> None:
        """Hold offers back while a local rank's is still to come, to send them as one message."""
        awaited = False
        for rank, session in self.sessions.items():
            if session.pending is None:
                awaited |= not (session.sitting_out or rank in self.last.absent)
            elif not session.pending.reported:
                own = session.pending.offer.contribution
                if own.grace_s is not None or own.follows or own.number <= self.last.number:
                    return self.report()
        return None if awaited else self.report()

    def report(self) -> None:
        batches: dict[records.Call, dict[int, records.Contribution]] = defaultdict(dict)
        for session in self.sessions.values():
            if (pending := session.pending) and not pending.reported:
                pending.reported = True
                batches[pending.offer.call][session.number] = pending.offer.contribution
        for call, contributions in batches.items():
            self._post(records.CONTROLLER, Offers(self.last.group, call, contributions), None)

    def remove(self, rank: int) -> None:
        del self.sessions[rank]
        attempt = self.attempt
        if attempt and not attempt.held and attempt.plan.outcome.includes(rank):
            self.attempt = None  # a held result stays: another host may have heard its commit
        self.report_if_ready()

    def relink(self) -> records.AttemptPlan | None:
        """Forget what went over the old link. Returns the plan whose result is held, if any."""
        for session in self.sessions.values():
            if session.pending:
                session.pending.reported = False
        if self.attempt and not self.attempt.held:
            self.attempt = None
        return self.attempt.plan if self.attempt else None

    def start(self, plan: records.AttemptPlan) -> None:
        """May raise MemoryError."""
        self.attempt, self._started = None, plan.id
        early, self._early = self._early, []
        share = plan.share_of(self._host)
        # If a rank has just gone, the controller is about to hear of it and plan again.
        if all(rank in self.sessions for rank in share.ranks):
            fold = None
            if plan.chunks():
                fold = HostFold(plan, share, self.sessions, self._ring, self._sizing, self._outbox)
            kind = AllToAll if plan.call.op == "all_to_all" else Reduction
            self.attempt = kind(plan, self._context, fold)
            self.attempt.advance()
        for part, payload in early:
            self.take_chunk(part, payload)

    def take_chunk(self, message: Part | Reduced, payload: Bytes | None) -> None:
        if self.attempt and self.attempt.plan.id == message.attempt:
            self.attempt.take_chunk(message, payload)
        elif isinstance(message, Part) and self._is_ahead(message.attempt):
            # Another relay can hear of a plan first. Its window bounds what waits here.
            if self._early and self._early[0][0].attempt < message.attempt:
                self._early = []
            if not self._early or self._early[0][0].attempt == message.attempt:
                self._early.append((message, payload))

    def _is_ahead(self, attempt_id: records.AttemptId) -> bool:
        is_to_come = attempt_id.run == self.last.run and attempt_id.number > self.last.number
        return is_to_come and (self._started is None or attempt_id > self._started)

    def added(self, session: RankSession, finite: bool) -> None:
        session.unanswered -= 1
        if not session.unanswered:
            self._ring.users.discard(session.number)
        if self.attempt and self.attempt.host_fold:
            self.attempt.host_fold.added(session, finite)
            self.attempt.advance()

    def decide(self, outcome: records.Outcome) -> None:
        if outcome.number < self.last.number:
            return
        attempt = self.attempt
        for rank, session in self.sessions.items():
            number = session.pending.number if session.pending else None
            if number == outcome.number and outcome.includes(rank):
                self._outbox.send(session.peer, self._deliver(session, outcome, attempt))
                session.pending = None
        self.last = outcome
        if attempt and attempt.plan.id.number <= outcome.number:
            if attempt.residual and attempt.plan.id == outcome.attempt and attempt.held:
                self.feedback.commit(attempt.residual)
            self.attempt = None

    def _deliver(
        self, session: RankSession, outcome: records.Outcome, attempt: HostAttempt | None
    ) -> Done:
        if outcome.attempt is None:
            return Done(outcome)
        if not (attempt and attempt.held and attempt.plan.id == outcome.attempt):
            raise ProtocolError(f"Round {outcome.number} was committed without this host's word.")
        if session not in attempt.receivers:
            return Done(outcome)
        self.results.users.add(session.number)
        key = attempt.segment.key if session.can_map else None
        if key is not None and session.result_key != key:
            session.result_key = key
            self._outbox.append(ShareSegment(session.peer, attempt.segment))
        return attempt.done(session, outcome, key)
