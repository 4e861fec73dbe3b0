"""Who is in the run, who waits to be, and which rank numbers are spoken for."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from flodl_py._base.limits import MAX_RANKS
from flodl_py._protocol.actions import Peer
from flodl_py._protocol.records import Failure, JoinRequest
from flodl_py.errors import ConfigError


class SessionId(NamedTuple):
    """One rank's connection to one run of a relay. Unlike a rank number, it is never reused."""

    host: str
    number: int


class Member(Struct, frozen=True, rename={"session": "seat"}):  # its name on disk
    session: SessionId
    strict: bool
    trains: bool = False


class Departure(Struct, frozen=True):
    clean: bool
    reason: str
    host: str = ""  # its name


@dataclass
class _Lease:
    ranks: set[int]
    renewed_at: float
    name: str  # of its host
    retired: set[int] = field(default_factory=set)
    drained: bool = False
    left: set[int] = field(default_factory=set)  # in good order, though they may not have exited


class Roster:
    def __init__(
        self, world_size: int, members: dict[int, Member], departed: dict[int, Departure]
    ) -> None:
        self.world_size = world_size
        self.members = members
        self.departed = departed  # in this run, and not admitted since
        self.waiting: dict[SessionId, JoinRequest] = {}
        self._ranks = {member.session: rank for rank, member in members.items()}
        self._leases: dict[Peer, _Lease] = {}
        self._finished: dict[int, Departure] = {}  # the ranks of the last run, if it ended well
        self._retired: set[int] = set()  # since that run formed

    @property
    def strict(self) -> bool:
        return any(member.strict for member in self.members.values())

    def rank_of(self, session: SessionId) -> int | None:
        return self._ranks.get(session)

    def hosts(self) -> set[str]:
        return {session.host for session in self._ranks}

    def sessions_on(self, host: str) -> list[SessionId]:
        return [session for session in (*self._ranks, *self.waiting) if session.host == host]

    def enqueue(self, session: SessionId, request: JoinRequest) -> Failure | None:
        if request.world_size not in (None, self.world_size):
            return Failure(
                "config",
                f"The controller's world size is {self.world_size}, but rank {request.rank} was "
                f"given {request.world_size}. Start both with the same one.",
            )
        if request.flexible and request.rank in self._taken():
            request = replace(request, rank=None)
        if request.rank in self._requested():
            return Failure(
                "config",
                f"Rank {request.rank} is already taken. Give each process its own RANK, or leave "
                "RANK unset to get the lowest free one.",
            )
        if len(self.members) + len(self.waiting) >= MAX_RANKS:
            return Failure("config", f"A run holds at most {MAX_RANKS} ranks.")
        self.waiting[session] = request
        if not request.restarted:
            self._finished = {}
        return None

    def remove(self, session: SessionId, departure: Departure) -> int | None:
        """The session's rank, if it was a member."""
        self.waiting.pop(session, None)
        rank = self._ranks.pop(session, None)
        if rank is not None:
            del self.members[rank]
            self.departed[rank] = departure
            for lease in self._leases.values() if departure.clean else ():
                lease.left |= lease.ranks & {rank}
        return rank

    def candidates(self) -> dict[int, SessionId]:
        """Whom `admit` would let in. Numbers are picked this late so as to take nobody's own."""
        named = {c.rank: session for session, c in self.waiting.items() if c.rank is not None}
        unnamed = [session for session, request in self.waiting.items() if request.rank is None]
        return named | dict(zip(self._free_ranks(len(unnamed)), unnamed, strict=False))

    def admit(self) -> dict[int, SessionId]:
        admitted = self.candidates()
        for rank, session in admitted.items():
            request = self.waiting.pop(session)
            self.members[rank] = Member(session, request.strict, request.trains)
            self._ranks[session] = rank
            self.departed.pop(rank, None)
        return admitted

    def can_form(self) -> bool:
        if any(request.carries_on for request in self.waiting.values()):
            return True
        return bool(self.waiting) and len(self.waiting) + len(self._forfeited()) >= self.world_size

    def form(self) -> dict[int, SessionId]:
        never_came = Departure(False, "it exited before the run formed")
        short = len(self.waiting) < self.world_size
        self.departed = dict.fromkeys(self._forfeited() if short else (), never_came)
        self._finished, self._retired = {}, set()
        return self.admit()

    def end_run(self) -> None:
        if any(departure.clean for departure in self.departed.values()):
            self._finished = self.departed
        self.departed = {}

    def stranded(self) -> list[SessionId]:
        """Restarted ranks that wait for a run which has finished."""
        if len(self.waiting) >= self.world_size:
            return []
        # Ranks that left cleanly and failed afterwards may all come back, until one exits for good.
        done_for_good = not self._retired.isdisjoint(self._finished)
        late = {rank for rank, gone in self._finished.items() if done_for_good or not gone.clean}
        return [
            s for s, request in self.waiting.items() if request.restarted and request.rank in late
        ]

    def lease(
        self,
        launcher: Peer,
        size: int,
        keep: tuple[int, ...],
        now: float,
        name: str = "",
        drained: bool = False,
    ) -> tuple[int, ...]:
        self.release(launcher)
        ranks = keep or tuple(self._free_ranks(size))
        if len(ranks) < size:
            raise ConfigError(f"A run holds at most {MAX_RANKS} ranks.")
        self._leases[launcher] = _Lease(set(ranks), now, name, drained=drained)
        return ranks

    def retire(self, launcher: Peer, rank: int) -> None:
        if (lease := self._leases.get(launcher)) and rank in lease.ranks:
            lease.retired.add(rank)
            self._retired.add(rank)

    def drain_leases(self, name: str | None) -> dict[Peer, set[int]]:
        """Returns the ranks that each launcher must not start again."""
        found = {}
        for launcher, lease in self._leases.items():
            if name in (None, lease.name) and not lease.drained:
                lease.drained, found[launcher] = True, lease.ranks - lease.retired
        return found

    def have_left(self, launcher: Peer) -> set[int]:
        return self._leases[launcher].left

    def is_drained(self, request: JoinRequest) -> bool:
        """Its process was still starting, or between connections, when its host was drained."""
        leases = self._leases.values()
        return not request.flexible and any(x.drained and request.rank in x.ranks for x in leases)

    def renew(self, launcher: Peer, now: float) -> None:
        if lease := self._leases.get(launcher):
            lease.renewed_at = now

    def expire_leases(self, before: float) -> list[Peer]:
        """A host that vanished must leave its numbers to the one that replaces it."""
        silent = [launcher for launcher, lease in self._leases.items() if lease.renewed_at < before]
        for launcher in silent:
            self.release(launcher)
        return silent

    def release(self, launcher: Peer) -> None:
        self._leases.pop(launcher, None)

    def _requested(self) -> set[int]:
        return {c.rank for c in self.waiting.values() if c.rank is not None}.union(self.members)

    def _taken(self) -> set[int]:
        return self._requested().union(*(lease.ranks for lease in self._leases.values()))

    def _free_ranks(self, limit: int) -> list[int]:
        taken = self._taken()
        return list(islice((rank for rank in range(MAX_RANKS) if rank not in taken), limit))

    def _forfeited(self) -> set[int]:
        # A launcher with nobody waiting may be winding down the run before this one.
        requested = self._requested()
        leases = (lease for lease in self._leases.values() if lease.ranks & requested)
        return {rank for lease in leases for rank in lease.retired} - requested
