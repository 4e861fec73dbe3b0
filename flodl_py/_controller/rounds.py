"""The rounds of one group: collect offers, run attempts, and commit exactly one.

An attempt is committed only when every surviving host holds its whole result. So a controller that
restarts finds a committed attempt with every survivor, and can only commit that same one again.
Outcomes without that guarantee are stored before anyone hears them.
"""

import math
from collections.abc import Collection

from msgspec.structs import replace

from flodl_py._controller.attempt import Attempt
from flodl_py._controller.context import Context
from flodl_py._controller.offers import OpenOffers
from flodl_py._controller.planning import routed
from flodl_py._controller.repeats import Repeats
from flodl_py._controller.subgroup import Membership
from flodl_py._controller.validation import find_bad_calls
from flodl_py._protocol import records
from flodl_py._protocol.actions import Action
from flodl_py._protocol.messages import (
    Abort,
    Admitted,
    Commit,
    Decided,
    Missed,
    Part,
    Reduced,
    Start,
)
from flodl_py._protocol.planning import find_bad_payloads, make_plan
from flodl_py._reduce.codecs import SumOverflowError
from flodl_py._reduce.dtypes import Bytes
from flodl_py._reduce.error_feedback import Feedback
from flodl_py._reduce.layout import layout_of

_NO_MEMORY = records.Failure(
    "config",
    "The controller has no memory for this round's error feedback, which takes up to 4 bytes a "
    'value. No tensor was changed. Give it more, or use --route mesh or wire="f32".',
)


class Committed(Action):
    """For the status alone."""

    summary: records.RoundSummary


class Rounds:
    def __init__(self, last: records.Outcome, membership: Membership, context: Context) -> None:
        self.last = last
        self.membership = membership
        self.feedback = Feedback()  # of the results that the controller has rounded
        self.offers = OpenOffers()
        self.away = set(last.absent)
        self._context = context
        self._repeats = Repeats()
        self._attempt: Attempt | None = None
        self._attempts = 0
        self._started_at: float | None = None  # the first of them
        self._rejected: set[int] = set()
        self._headroom = False
        self._logged_route: object = None

    @property
    def is_under_way(self) -> bool:
        return self._attempt is not None or self._attempts > 0

    def note_begun(self, basis: int, call: records.Call) -> None:
        """A relay has not waited for the plan."""
        self._repeats.note_begun(basis)
        self._context.router.large_rounds += self._is_large(call)

    def sit_out(self, rank: int, away: bool) -> None:
        (self.away.add if away else self.away.discard)(rank)

    def lose(self, rank: int) -> None:
        self.offers.remove(rank)
        self.away.discard(rank)
        self._repeats.disturb()
        if self._attempt and self._attempt.plan.outcome.includes(rank):
            self._break(f"rank {rank} is gone")

    def unlink(self, host: str, other: str) -> None:
        self._repeats.disturb()
        if self._attempt and other in self._attempt.plan.partners(host):
            self._break("a link between relays was lost")

    def take_chunk(self, message: Part | Reduced, payload: Bytes | None) -> bool:
        """Returns whether this broke the attempt."""
        attempt = self._current(message.attempt)
        if attempt and not attempt.broken:
            try:
                attempt.take_chunk(message, payload)
            except SumOverflowError:
                self.abort(Abort(attempt.plan.id, overflow=True))
                return True
        elif not self.is_under_way:
            self._repeats.hold(message, payload)
        return False

    def send_plan(self, host: str, attempt_id: records.AttemptId) -> None:
        if attempt := self._current(attempt_id):
            self._context.outbox.log("debug", "plan sent again", round=attempt_id.number)
            self._context.hosts.send(host, Start(attempt.plan))

    def held(self, host: str, attempt_id: records.AttemptId) -> None:
        if attempt := self._current(attempt_id):
            attempt.holders.add(host)

    def abort(self, abort: Abort) -> None:
        self._repeats.disturb()
        if not self._current(abort.attempt):
            return
        self._rejected.update(abort.rejected)
        self._headroom |= abort.overflow
        if abort.rejected:
            self._break(f"NaN or infinity from ranks {list(abort.rejected)}")
        else:
            self._break("the sum is not finite" if abort.overflow else "a relay gave it up")

    def learn(self, outcome: records.Outcome) -> None:
        """A relay heard this from an earlier incarnation, or decided it while its link was lost."""
        if self._is_new(outcome):
            self._context.outbox.log("debug", "outcome recovered", round=outcome.number)
            self._announce(outcome)

    def take_leased(self, summary: records.RoundSummary) -> None:
        if self._is_new(summary.outcome):
            self.last = summary.outcome
            self.away.clear()
            self._context.outbox.append(Committed(summary))

    def _is_new(self, outcome: records.Outcome) -> bool:
        return outcome.run == self.last.run and outcome.number > self.last.number

    def resume(self, host: str, held: records.AttemptPlan | None) -> None:
        """`host` has a new connection, and what was on its way over the old one is lost."""
        self._repeats.disturb()
        if held and (held.id.run, held.id.number) == (self.last.run, self.last.number + 1):
            if self._attempt is None or held.id > self._attempt.plan.id:
                self._attempt = Attempt(held, self._context)
            self.held(host, held.id)
        if self._attempt and any(share.host == host for share in self._attempt.plan.shares):
            self._break("a relay reconnected")

    def awaited(self) -> list[int]:
        missing = self.membership.members.keys() - self.offers.by_rank.keys()
        # Followers alone cannot go on: a member that is away may know more than all of them.
        return sorted(missing - self.away - self._left_out() if self._leaders() else missing)

    def _has_all_offers(self) -> bool:
        """The count spares a look at every member for every offer."""
        most = len(self.offers.by_rank) + len(self.away) + len(self._context.stopped)
        return most >= len(self.membership.members) and not self.awaited()

    def stall(self, attempt_id: records.AttemptId, rank: int) -> None:
        if self._current(attempt_id) and rank in self._left_out():
            self._break(f"rank {rank} is stopped")

    def _left_out(self) -> set[int]:
        """A round that would go on without a late rank does not wait for one that is stopped."""
        stopped = self._context.stopped
        may_go_on = stopped and any(
            each.grace_s is not None and not each.follows and rank not in stopped
            for rank, (_, each) in self.offers.by_rank.items()
        )
        return stopped & self.membership.members.keys() if may_go_on else set()

    def _leaders(self) -> list[int]:
        return [rank for rank, (_, each) in self.offers.by_rank.items() if not each.follows]

    def grace_ends_at(self) -> float:
        return math.inf if self._attempt or self._is_held_back() else self.offers.grace_ends_at

    def advance(self, now: float) -> None:
        """Call only while every member's host is connected, so that all they hold is known."""
        if self._attempt and self._all_survivors_hold(self._attempt):
            self._commit(self._attempt, now)
        if self._attempt and self._attempt.broken:
            number, why = self.last.number + 1, self._attempt.broken
            self._context.outbox.log("info", "retrying the round", round=number, why=why)
            self._attempt = None
        self._check_new_offers(now)
        if self._attempt or not self.offers.by_rank or self._is_held_back():
            return
        if now >= self.offers.grace_ends_at or self._has_all_offers():
            self._started_at = now if self._started_at is None else self._started_at
            self._start()
            self._check_new_offers(now)  # it may have been decided at once
            for message, payload in self._repeats.take_early():
                if self.take_chunk(message, payload):
                    self.advance(now)

    def _commit(self, attempt: Attempt, now: float) -> None:
        if attempt.broken:
            self._context.outbox.log("debug", "attempt salvaged", why=attempt.broken)
        elif attempt.offered:
            self._repeats.keep(*attempt.offered, attempt.plan)
        self._context.outbox.append(Committed(self._summary(attempt.plan, now)))
        self._announce(attempt.plan.outcome, attempt.holders)

    def _summary(self, plan: records.AttemptPlan, now: float) -> records.RoundSummary:
        """An attempt that an earlier controller began has no times."""
        offers, opened_at = self.offers.by_rank, self.offers.opened_at
        started_at = now if self._started_at is None else self._started_at
        wait_s = 0.0 if opened_at is None else max(started_at - opened_at, 0.0)
        weights = {rank: offers[rank][1].weight for rank in plan.contributors if rank in offers}
        facts = plan.outcome, plan.call.op, layout_of(plan.call.schema).nbytes, weights
        return records.RoundSummary(*facts, wait_s, now - started_at, max(self._attempts, 1))

    def _is_large(self, call: records.Call) -> bool:
        return layout_of(call.schema).nbytes > self._context.sizing.brief_bytes

    def _is_held_back(self) -> bool:
        context = self._context
        return context.is_probing and any(
            each.payload_bytes(call) > context.sizing.brief_bytes or self._is_large(call)
            for call, each in self.offers.by_rank.values()
        )

    def _current(self, attempt_id: records.AttemptId) -> Attempt | None:
        return self._attempt if self._attempt and self._attempt.plan.id == attempt_id else None

    def _break(self, why: str) -> None:
        assert self._attempt
        self._attempt.give_up(why)

    def _all_survivors_hold(self, attempt: Attempt) -> bool:
        members, shares = self.membership.members, attempt.plan.shares
        if len(attempt.holders) < len(shares) and not attempt.broken:  # so all hosts survive
            return False
        survivors = {share.host for share in shares if any(r in members for r in share.ranks)}
        return bool(survivors) and survivors <= attempt.holders

    def _check_new_offers(self, now: float) -> None:
        for rank, contribution in self.offers.unchecked():
            if contribution.number > self.last.number:
                self.offers.start_clock(rank, now)
            else:
                self.offers.remove(rank)
                if contribution.number == self.last.number and self.last.includes(rank):
                    continue  # its relay has been sent the outcome
                session = self.membership.members[rank].session
                self._context.hosts.send(session.host, Missed(session.number, self.last))
                self._context.outbox.log("debug", "rank missed rounds", rank=rank)
            if rank not in self._context.stopped:
                self.away.discard(rank)

    def _start(self) -> None:
        context, last, left_out = self._context, self.last, self._left_out()
        self.away -= self.offers.by_rank.keys()
        self.away.update(self.awaited(), left_out)
        offers = {r: offer for r, offer in self.offers.by_rank.items() if r not in left_out}
        call = offers[
            next((rank for rank in self._leaders() if rank in offers), next(iter(offers)))
        ][0]
        taken = {r: (c, s) for r, (c, s) in offers.items() if c == call or not s.follows}
        contributions = {rank: contribution for rank, (_, contribution) in taken.items()}
        failure = find_bad_calls({rank: c for rank, (c, _) in taken.items()}, self.membership, last)
        failure = failure or find_bad_payloads(call, contributions)
        if failure or call.op == "admit":
            self._decide_alone(contributions, failure)
            return
        self._attempts += 1
        plan = self._plan(call, contributions, left_a_follower_out=len(taken) < len(offers))
        attempt = Attempt(plan, context)
        try:
            attempt.start(self.feedback)
        except MemoryError:
            self._decide_alone(contributions, _NO_MEMORY)
            return
        self._attempt, attempt.offered = attempt, (call, contributions)
        self._log_route(plan)

    def _plan(
        self,
        call: records.Call,
        contributions: dict[int, records.Contribution],
        *,
        left_a_follower_out: bool,
    ) -> records.AttemptPlan:
        context, last = self._context, self.last
        plan = make_plan(
            records.AttemptId(
                last.run, last.group, last.number + 1, context.incarnation, self._attempts
            ),
            call,
            contributions,
            {rank: member.session.host for rank, member in self.membership.members.items()},
            context.sizing,
            rejected=self._rejected,
            headroom=self._headroom,
        )
        plan = routed(plan, context.sizing, context.router, self.feedback)
        if context.has_news or left_a_follower_out:
            news = replace(
                plan.outcome,
                knocking=bool(context.roster.waiting) or left_a_follower_out,
                checkpoint_due=context.checkpoint_due,
                drained=self._drained(),
            )
            plan = replace(plan, outcome=news)
        return self._repeats.revise(call, contributions, plan) if self._attempts == 1 else plan

    def _drained(self) -> tuple[int, ...]:
        draining, members = self._context.hosts.draining, self.membership.members
        return tuple(rank for rank, member in members.items() if member.session.host in draining)

    def _log_route(self, plan: records.AttemptPlan) -> None:
        context, route = self._context, (frozenset(plan.owners), plan.detoured)
        is_large = self._is_large(plan.call)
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

    def _announce(self, outcome: records.Outcome, holders: Collection[str] = ()) -> None:
        if (attempt := self._attempt) and attempt.residual and attempt.plan.id == outcome.attempt:
            self.feedback.commit(attempt.residual)
        self.last = outcome
        self._started_at = self._attempt = None
        self.offers.next_round()
        self._repeats.take_early()
        self._attempts = 0
        self._rejected = set()
        self._headroom = False
        if outcome.attempt is None or outcome.absent:
            self._context.store()
        for host in sorted(self.membership.hosts()):
            held = outcome.attempt if host in holders else None
            self._context.hosts.send(host, Commit(held) if held else Decided(outcome))
