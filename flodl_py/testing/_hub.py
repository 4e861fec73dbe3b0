"""Stands in for the controller and the relays. The last rank to arrive decides a round."""

import threading
from dataclasses import dataclass, field

from msgspec.structs import replace

from flodl_py._client.fault_injector import FaultInjector, Point
from flodl_py._client.session import Reply, closed_error
from flodl_py._client.votes import Sizes, votes_of
from flodl_py._controller.roster import Departure, Member, Roster, SessionId
from flodl_py._controller.subgroup import StoredSubgroup, Subgroup
from flodl_py._controller.validation import find_bad_calls
from flodl_py._protocol.planning import find_bad_payloads
from flodl_py._protocol.records import WORLD, Call, Contribution, Outcome
from flodl_py._reduce.packing import Packed
from flodl_py.errors import ConfigError, DeadlineError
from flodl_py.testing._results import LocalOffer, replies

_RUN = "local"


@dataclass(frozen=True)
class Traffic:
    """A round that was committed."""

    kind: str  # "sizes", "vote" or "chunk"; else the collective, or its op for a reduction
    received: dict[int, int]  # the bytes that each member got


@dataclass
class _Rounds:
    """Of one group."""

    membership: Subgroup
    last: Outcome
    sessions: dict[int, "LocalSession"] = field(default_factory=dict)
    offers: dict[int, LocalOffer] = field(default_factory=dict)
    replies: dict[int, Reply] = field(default_factory=dict)


class Hub:
    def __init__(self, size: int, strict: bool) -> None:
        members = {rank: Member(SessionId(_RUN, rank), strict) for rank in range(size)}
        self.changed = threading.Condition()
        self.traffic: list[Traffic] = []
        self.idle: set[int] = set()  # ranks whose function has ended, so they will offer nothing
        self._roster = Roster(size, members, {})
        self._groups: dict[int, _Rounds] = {}
        start = Outcome(_RUN, WORLD, 0, tuple(members))
        self.sessions = [LocalSession(self, rank, start) for rank in members]

    def register(self, session: "LocalSession") -> None:
        with self.changed:
            last = session.last
            if last.group not in self._groups:
                membership = Subgroup(self._roster, StoredSubgroup(last.members))
                self._groups[last.group] = _Rounds(membership, last)
            self._groups[last.group].sessions[session.rank] = session

    def run(self, session: "LocalSession", offer: LocalOffer) -> Reply:
        rounds, rank = self._groups[session.last.group], session.rank
        with self.changed:
            rounds.offers[rank] = offer
            while rank not in rounds.replies:
                if error := session.ended:
                    raise error
                self._drop_the_departed(rounds)
                awaited = rounds.membership.members.keys() - rounds.offers.keys()
                if not awaited:
                    self._decide(rounds)
                elif idle := awaited & self.idle:
                    session.end(
                        DeadlineError(
                            f"Rank {rank} waits in a collective for rank {min(idle)}, whose "
                            "function has ended. Make every rank make the same calls."
                        )
                    )
                else:
                    self.changed.wait()
            return rounds.replies.pop(rank)

    def _drop_the_departed(self, rounds: _Rounds) -> None:
        for rank in list(rounds.membership.members):
            session = rounds.sessions.get(rank, self.sessions[rank])
            if session.ended:
                reason = "it left" if session.left_cleanly else "its link is dead"
                rounds.membership.remove(rank, Departure(session.left_cleanly, reason))
                rounds.offers.pop(rank, None)

    def _decide(self, rounds: _Rounds) -> None:
        offers, rounds.offers = dict(sorted(rounds.offers.items())), {}
        calls = {rank: offer.call for rank, offer in offers.items()}
        contributions = {rank: offer.contribution for rank, offer in offers.items()}
        call, last = calls[min(calls)], rounds.last
        failure = find_bad_calls(calls, rounds.membership, last)
        failure = failure or find_bad_payloads(call, contributions)
        notes = {rank: each.note for rank, each in contributions.items() if each.note}
        ranks = tuple(offers)
        outcome = Outcome(_RUN, last.group, last.number + 1, ranks, ranks, float(len(ranks)))
        rounds.last = outcome = replace(outcome, notes=notes, failure=failure)
        decided = dict.fromkeys(offers, Reply(outcome)) if failure else replies(offers, outcome)
        if not failure:
            received = {r: 0 if x.result is None else len(x.result) for r, x in decided.items()}
            self.traffic.append(Traffic(_kind(call, outcome), received))
        rounds.replies.update(decided)
        self.changed.notify_all()


def _kind(call: Call, outcome: Outcome) -> str:
    if votes := votes_of(outcome).values():
        return "sizes" if any(isinstance(vote, Sizes) for vote in votes) else "vote"
    return "chunk" if call.op == "all_to_all" else call.op


class LocalSession:
    def __init__(
        self, hub: Hub, rank: int, last: Outcome, parent: "LocalSession | None" = None
    ) -> None:
        self.rank = rank
        self.last = last
        self.faults: FaultInjector = parent.faults if parent else FaultInjector()
        self.left_cleanly = False
        self._hub = hub
        self._parent = parent
        self._ended: Exception | None = None
        hub.register(self)

    @property
    def ended(self) -> Exception | None:
        return self._ended or (self._parent.ended if self._parent else None)

    def open(self) -> None:
        """A local world has formed already."""

    def run(self, call: Call, contribution: Contribution, source: Packed) -> Reply:
        self._cross(call, "send")
        if error := self.ended:
            raise error
        reply = self._hub.run(self, LocalOffer(call, contribution, source))
        self._cross(call, "receive")
        self.last = reply.outcome
        return reply

    def subgroup(self, group_id: int, ranks: tuple[int, ...]) -> "LocalSession":
        if error := self.ended:
            raise error
        group = hash((self.last.group, group_id))
        return LocalSession(self._hub, self.rank, Outcome(_RUN, group, 0, ranks), self)

    def sit_out(self, away: bool) -> None:
        raise ConfigError("A rank of a LocalWorld cannot sit rounds out. Use `flodl run`.")

    def interrupt(self) -> None:
        self.end(closed_error())

    def close(self, *, clean: bool) -> None:
        self.end(closed_error(), clean=clean)

    def end(self, error: Exception, *, clean: bool = False) -> None:
        """It only sets a mark, since the garbage collector may call it in the middle of a round."""
        with self._hub.changed:
            if not self.ended:
                self._ended, self.left_cleanly = error, clean
            self._hub.changed.notify_all()

    def _cross(self, call: Call, point: Point) -> None:
        try:
            if call.op == "all_to_all":
                self.faults.check(point)
        except Exception as error:
            self._hub.sessions[self.rank].end(error)  # the link of all the rank's groups
            raise
