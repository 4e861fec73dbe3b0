"""The rounds of one group: collect offers, run attempts, and commit exactly one.

An attempt is committed only when every surviving host holds its whole result. So a controller that
restarts finds a committed attempt with every survivor, and can only commit that same one again.
Outcomes without that guarantee are stored before anyone hears them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from flodl_py._base.limits import Sizing
from flodl_py._controller.hosts import Hosts
from flodl_py._controller.planning import make_plan
from flodl_py._controller.roster import Roster
from flodl_py._controller.routing import Router
from flodl_py._controller.subgroup import Membership
from flodl_py._controller.validation import find_bad_calls, find_bad_sends
from flodl_py._protocol import records
from flodl_py._protocol.actions import Action, Outbox
from flodl_py._protocol.messages import Abort, Admitted, Decided, Missed, Part, Reduced, Start
from flodl_py._reduce.codecs import SumOverflowError
from flodl_py._reduce.dtypes import Bytes
from flodl_py._reduce.error_feedback import Feedback, Residual
from flodl_py._reduce.layout import layout_of
from flodl_py._reduce.ops import Op
from flodl_py._reduce.owner import ChunkOwner

_NO_MEMORY = records.Failure(
    "config",
    "The controller has no memory for this round's error feedback, which takes up to 4 bytes a "
    'value. No tensor was changed. Give it more, or use --route mesh or wire="f32".',
)


@dataclass
class Context:
    """What the groups of a controller share."""

    roster: Roster
    hosts: Hosts
    outbox: Outbox
    sizing: Sizing
    router: Router
    incarnation: int
    store: Callable[[], None]
    checkpoint_due: bool = False
    is_probing: bool = False  # so large rounds wait: each would slow the other
    stopped: set[int] = field(default_factory=set)  # ranks whose processes are


class Committed(Action):
    """For the status alone."""

    outcome: records.Outcome
    op: Op
    nbytes: int
    weights: dict[int, float]
    wait_s: float
    transfer_s: float
    attempts: int


@dataclass
class _Attempt:
    plan: records.AttemptPlan
    owner: ChunkOwner | None = None
    residual: Residual | None = None
    holders: set[str] = field(default_factory=set)
    broken: str = ""  # why it will not complete, unless it already has


class Rounds:
    def __init__(self, last: records.Outcome, membership: Membership, context: Context) -> None:
        self.last = last
        self.membership = membership
        self.opened_at: float | None = None  # when the first offer of this round came
        self.feedback = Feedback()  # of the results that the controller has rounded
        self._context = context
        self._offers: dict[int, tuple[records.Call, records.Contribution]] = {}
        self._offered_at: dict[int, float] = {}
        self.away = set(last.absent)
        self._attempt: _Attempt | None = None
        self._attempts = 0
        self._started_at: float | None = None  # the first of them
        self._rejected: set[int] = set()
        self._headroom = False
        self._logged_route: object = None

    @property
    def is_under_way(self) -> bool:
        return self._attempt is not None or self._attempts > 0

    @property
    def has_offers(self) -> bool:
        return bool(self._offers)

    def has_offer_of(self, rank: int) -> bool:
        return rank in self._offers

    def offer(self, rank: int, call: records.Call, contribution: records.Contribution) -> None:
        self._offers[rank] = call, contribution

    def sit_out(self, rank: int, away: bool) -> None:
        (self.away.add if away else self.away.discard)(rank)

    def lose(self, rank: int) -> None:
        self._offers.pop(rank, None)
        self._offered_at.pop(rank, None)
        self.away.discard(rank)
        if self._attempt and self._attempt.plan.outcome.includes(rank):
            self._break(f"rank {rank} is gone")

    def unlink(self, host: str, other: str) -> None:
        if self._attempt and other in self._attempt.plan.partners(host):
            self._break("a link between relays was lost")

    def take_chunk(self, message: Part | Reduced, payload: Bytes | None) -> bool:
        """Fold it or pass it on. Returns whether this broke the attempt."""
        attempt, hosts = self._current(message.attempt), self._context.hosts
        if attempt is None or attempt.broken:
            return False
        plan, index = attempt.plan, message.index
        if isinstance(message, Reduced):
            for host in plan.detoured:
                if host != plan.owner(index):
                    hosts.send(host, message, payload)
        elif attempt.owner is None:
            hosts.send(message.to or plan.owner(index), message, payload)
        elif parts := attempt.owner.add(message.host, index, payload):
            try:
                result = attempt.owner.finish(index, parts)
            except SumOverflowError:
                self.abort(Abort(plan.id, overflow=True))
                return True
            for share in plan.shares:
                hosts.send(share.host, Reduced(plan.id, index), result)
        return False

    def held(self, host: str, attempt_id: records.AttemptId) -> None:
        if attempt := self._current(attempt_id):
            attempt.holders.add(host)

    def abort(self, abort: Abort) -> None:
        if not self._current(abort.attempt):
            return
        self._rejected.update(abort.rejected)
        self._headroom |= abort.overflow
        if abort.rejected:
            self._break(f"NaN or infinity from ranks {list(abort.rejected)}")
        else:
            self._break("the sum is not finite" if abort.overflow else "a relay gave it up")

    def learn(self, outcome: records.Outcome) -> None:
        """A relay heard this from an earlier incarnation."""
        if outcome.run == self.last.run and outcome.number > self.last.number:
            self._context.outbox.log("debug", "outcome recovered", round=outcome.number)
            self._announce(outcome)

    def resume(self, host: str, held: records.AttemptPlan | None) -> None:
        """`host` has a new connection, and what was on its way over the old one is lost."""
        if held and (held.id.run, held.id.number) == (self.last.run, self.last.number + 1):
            if self._attempt is None or held.id > self._attempt.plan.id:
                self._attempt = _Attempt(held)
            self.held(host, held.id)
        if self._attempt and any(share.host == host for share in self._attempt.plan.shares):
            self._break("a relay reconnected")

    def awaited(self) -> list[int]:
        missing = self.membership.members.keys() - self._offers.keys()
        # Followers alone cannot go on: a member that is away may know more than all of them.
        return sorted(missing - self.away - self._left_out() if self._leaders() else missing)

    def stall(self, attempt_id: records.AttemptId, rank: int) -> None:
        if self._current(attempt_id) and rank in self._left_out():
            self._break(f"rank {rank} is stopped")

    def _left_out(self) -> set[int]:
        """A round that would go on without a late rank does not wait for one that is stopped."""
        stopped = self._context.stopped
        may_go_on = stopped and any(
            each.grace_s is not None and not each.follows and rank not in stopped
            for rank, (_, each) in self._offers.items()
        )
        return stopped & self.membership.members.keys() if may_go_on else set()

    def _leaders(self) -> list[int]:
        return [rank for rank, (_, each) in self._offers.items() if not each.follows]

    def excuse(self, seconds: float, now: float) -> None:
        """No rank is late for time in which its offer could not have been heard."""
        if self.opened_at is not None:
            self.opened_at = min(self.opened_at + seconds, now)
        self._offered_at = {rank: min(at + seconds, now) for rank, at in self._offered_at.items()}

    def grace_ends_at(self) -> float:
        graces = ((at, self._offers[rank][1].grace_s) for rank, at in self._offered_at.items())
        ends = [at + grace_s for at, grace_s in graces if grace_s is not None]
        return min(ends) if ends and not (self._attempt or self._is_held_back()) else float("inf")

    def advance(self, now: float) -> None:
        """Call only while every member's host is connected, so that all they hold is known."""
        if self._attempt and self._all_survivors_hold(self._attempt):
            if self._attempt.broken:
                self._context.outbox.log("debug", "attempt salvaged", why=self._attempt.broken)
            self._context.outbox.append(self._summary(self._attempt.plan, now))
            self._announce(self._attempt.plan.outcome)
        if self._attempt and self._attempt.broken:
            number, why = self.last.number + 1, self._attempt.broken
            self._context.outbox.log("info", "retrying the round", round=number, why=why)
            self._attempt = None
        self._answer_stale_offers()
        for rank in self._offers:
            self._offered_at.setdefault(rank, now)
        if not self._offers:
            self.opened_at = None
        elif self._attempt is None:
            if self.opened_at is None:
                self.opened_at = now
            if (not self.awaited() or now >= self.grace_ends_at()) and not self._is_held_back():
                self._started_at = now if self._started_at is None else self._started_at
                self._start()

    def _summary(self, plan: records.AttemptPlan, now: float) -> Committed:
        """An attempt that an earlier controller began has no times."""
        started_at = now if self._started_at is None else self._started_at
        wait_s = 0.0 if self.opened_at is None else max(started_at - self.opened_at, 0.0)
        weights = {r: self._offers[r][1].weight for r in plan.contributors if r in self._offers}
        call, times = plan.call, (wait_s, now - started_at)
        nbytes = layout_of(call.schema).nbytes
        return Committed(plan.outcome, call.op, nbytes, weights, *times, max(self._attempts, 1))

    def _is_held_back(self) -> bool:
        context = self._context
        return context.is_probing and any(
            layout_of(call.schema).nbytes > context.sizing.brief_bytes
            for call, _ in self._offers.values()
        )

    def _current(self, attempt_id: records.AttemptId) -> _Attempt | None:
        return self._attempt if self._attempt and self._attempt.plan.id == attempt_id else None

    def _break(self, why: str) -> None:
        assert self._attempt
        self._attempt.broken = self._attempt.broken or why
        self._attempt.owner = None

    def _all_survivors_hold(self, attempt: _Attempt) -> bool:
        members = self.membership.members
        shares = attempt.plan.shares
        survivors = {share.host for share in shares if any(r in members for r in share.ranks)}
        return bool(survivors) and survivors <= attempt.holders

    def _answer_stale_offers(self) -> None:
        for rank, (_, contribution) in list(self._offers.items()):
            if contribution.number <= self.last.number:
                del self._offers[rank]
                self._offered_at.pop(rank, None)
                if contribution.number == self.last.number and self.last.includes(rank):
                    continue  # its relay has been sent the outcome
                session = self.membership.members[rank].session
                self._context.hosts.send(session.host, Missed(session.number, self.last))
                self._context.outbox.log("debug", "rank missed rounds", rank=rank)
            if rank not in self._context.stopped:
                self.away.discard(rank)

    def _start(self) -> None:
        context, last = self._context, self.last
        self.away.update(self.awaited(), left_out := self._left_out())
        offers = {rank: offer for rank, offer in self._offers.items() if rank not in left_out}
        call = offers[
            next((rank for rank in self._leaders() if rank in offers), next(iter(offers)))
        ][0]
        taken = {r: (c, s) for r, (c, s) in offers.items() if c == call or not s.follows}
        contributions = {rank: contribution for rank, (_, contribution) in taken.items()}
        failure = find_bad_calls({rank: c for rank, (c, _) in taken.items()}, self.membership, last)
        failure = failure or find_bad_sends(call, contributions)
        if failure or call.op == "admit":
            self._decide_alone(contributions, failure)
            return
        self._attempts += 1
        plan = make_plan(
            records.AttemptId(
                last.run, last.group, last.number + 1, context.incarnation, self._attempts
            ),
            call,
            contributions,
            self.membership.members,
            context.sizing,
            context.router,
            rejected=self._rejected,
            headroom=self._headroom,
            feedback=self.feedback,
        )
        knocking = bool(context.roster.waiting) or len(taken) < len(offers)
        if knocking or context.checkpoint_due or context.hosts.draining:
            news = replace(
                plan.outcome,
                knocking=knocking,
                checkpoint_due=context.checkpoint_due,
                drained=self._drained(),
            )
            plan = replace(plan, outcome=news)
        attempt = _Attempt(plan)
        if records.CONTROLLER in plan.owners and call.op != "all_to_all":
            try:
                chunk_codec = plan.chunk_codec(self.feedback)
            except MemoryError:
                self._decide_alone(contributions, _NO_MEMORY)
                return
            attempt.owner, attempt.residual = plan.chunk_owner(chunk_codec), chunk_codec.residual
        self._attempt = attempt
        self._log_route(plan)
        for share in plan.shares:
            context.hosts.send(share.host, Start(plan))

    def _drained(self) -> tuple[int, ...]:
        draining, members = self._context.hosts.draining, self.membership.members
        return tuple(rank for rank, member in members.items() if member.session.host in draining)

    def _log_route(self, plan: records.AttemptPlan) -> None:
        context, route = self._context, (frozenset(plan.owners), plan.detoured)
        is_large = layout_of(plan.call.schema).nbytes > context.sizing.brief_bytes
        is_forwarded = len(plan.detoured) == len(plan.shares)  # a star, as far as the links go
        if is_large and len(plan.shares) > 1 and not is_forwarded and route != self._logged_route:
            self._logged_route, known = route, context.hosts.by_id
            context.outbox.log(
                "info",
                "route chosen",
                route="star" if records.CONTROLLER in plan.owners else "mesh",
                owners=sorted(known[host].name for host in route[0] if host),
                detoured=sorted(known[host].name for host in plan.detoured),
            )

    def _decide_alone(
        self, contributions: dict[int, records.Contribution], failure: records.Failure | None
    ) -> None:
        """A failure or an admission, neither of which moves a payload."""
        context, last = self._context, self.last
        admitted = {} if failure or last.group != records.WORLD else context.roster.admit()
        ranks = contributions.keys() | admitted.keys()
        outcome = records.Outcome(
            last.run,
            last.group,
            last.number + 1,
            members=tuple(sorted(self.membership.members)),
            ranks=tuple(sorted(ranks)),
            mass=float(len(ranks)),
            absent=tuple(sorted(self.membership.members.keys() - ranks)),
            notes={rank: each.note for rank, each in contributions.items() if each.note},
            failure=failure,
        )
        self._announce(outcome)
        if failure:
            context.outbox.log("warning", "round failed", round=outcome.number, why=failure.text)
        for rank, session in admitted.items():
            context.outbox.log("info", "rank admitted", rank=rank, round=outcome.number)
            context.hosts.send(session.host, Admitted(session.number, rank, outcome))

    def _announce(self, outcome: records.Outcome) -> None:
        if (attempt := self._attempt) and attempt.residual and attempt.plan.id == outcome.attempt:
            self.feedback.commit(attempt.residual)
        self.last = outcome
        self.opened_at = self._started_at = self._attempt = None
        self._offered_at = {}
        self._attempts = 0
        self._rejected = set()
        self._headroom = False
        if outcome.attempt is None or outcome.absent:
            self._context.store()
        for host in sorted(self.membership.hosts()):
            self._context.hosts.send(host, Decided(outcome))
