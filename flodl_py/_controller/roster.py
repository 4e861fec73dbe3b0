"""Who is in the run, who waits to be, and which rank numbers are spoken for."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from flodl_py._base.limits import MAX_RANKS
from flodl_py._protocol.actions import Peer
from flodl_py._protocol.records import Claim, Failure
from flodl_py.errors import ConfigError


class SeatId(NamedTuple):
    """One rank's connection to one run of a relay. Unlike a rank number, it is never reused."""

    host: str
    number: int


class Member(Struct, frozen=True):
    seat: SeatId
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


class Roster:
    def __init__(
        self, world_size: int, members: dict[int, Member], departed: dict[int, Departure]
    ) -> None:
        self.world_size = world_size
        self.members = members
        self.departed = departed  # in this run, and not admitted since
        self.waiting: dict[SeatId, Claim] = {}
        self._ranks = {member.seat: rank for rank, member in members.items()}
        self._leases: dict[Peer, _Lease] = {}
        self._finished: dict[int, Departure] = {}  # the ranks of the last run, if it ended well
        self._retired: set[int] = set()  # since that run formed

    @property
    def strict(self) -> bool:
        return any(member.strict for member in self.members.values())

    def rank_of(self, seat: SeatId) -> int | None:
        return self._ranks.get(seat)

    def hosts(self) -> set[str]:
        return {seat.host for seat in self._ranks}

    def seats_on(self, host: str) -> list[SeatId]:
        return [seat for seat in (*self._ranks, *self.waiting) if seat.host == host]

    def enqueue(self, seat: SeatId, claim: Claim) -> Failure | None:
        if claim.world_size not in (None, self.world_size):
            return Failure(
                "config",
                f"The controller's world size is {self.world_size}, but rank {claim.rank} was "
                f"given {claim.world_size}. Start both with the same one.",
            )
        if claim.flexible and claim.rank in self._taken():
            claim = replace(claim, rank=None)
        if claim.rank in self._claimed():
            return Failure(
                "config",
                f"Rank {claim.rank} is already taken. Give each process its own RANK, or leave "
                "RANK unset to get the lowest free one.",
            )
        if len(self.members) + len(self.waiting) >= MAX_RANKS:
            return Failure("config", f"A run holds at most {MAX_RANKS} ranks.")
        self.waiting[seat] = claim
        if not claim.restarted:
            self._finished = {}
        return None

    def remove(self, seat: SeatId, departure: Departure) -> int | None:
        """The seat's rank, if it was a member."""
        self.waiting.pop(seat, None)
        rank = self._ranks.pop(seat, None)
        if rank is not None:
            del self.members[rank]
            self.departed[rank] = departure
        return rank

    def candidates(self) -> dict[int, SeatId]:
        """Whom `admit` would let in. Numbers are picked this late so as to take nobody's own."""
        named = {c.rank: seat for seat, c in self.waiting.items() if c.rank is not None}
        unnamed = [seat for seat, claim in self.waiting.items() if claim.rank is None]
        return named | dict(zip(self._free_ranks(len(unnamed)), unnamed, strict=False))

    def admit(self) -> dict[int, SeatId]:
        admitted = self.candidates()
        for rank, seat in admitted.items():
            claim = self.waiting.pop(seat)
            self.members[rank] = Member(seat, claim.strict, claim.trains)
            self._ranks[seat] = rank
            self.departed.pop(rank, None)
        return admitted

    def can_form(self) -> bool:
        if any(claim.carries_on for claim in self.waiting.values()):
            return True
        return bool(self.waiting) and len(self.waiting) + len(self._forfeited()) >= self.world_size

    def form(self) -> dict[int, SeatId]:
        never_came = Departure(False, "it exited before the run formed")
        short = len(self.waiting) < self.world_size
        self.departed = dict.fromkeys(self._forfeited() if short else (), never_came)
        self._finished, self._retired = {}, set()
        return self.admit()

    def end_run(self) -> None:
        if any(departure.clean for departure in self.departed.values()):
            self._finished = self.departed
        self.departed = {}

    def stranded(self) -> list[SeatId]:
        """Restarted ranks that wait for a run which has finished."""
        if len(self.waiting) >= self.world_size:
            return []
        # Ranks that left cleanly and failed afterwards may all come back, until one exits for good.
        done_for_good = not self._retired.isdisjoint(self._finished)
        late = {rank for rank, gone in self._finished.items() if done_for_good or not gone.clean}
        return [
            seat for seat, claim in self.waiting.items() if claim.restarted and claim.rank in late
        ]

    def lease(
        self, launcher: Peer, size: int, keep: tuple[int, ...], now: float, name: str = ""
    ) -> tuple[int, ...]:
        self.release(launcher)
        ranks = keep or tuple(self._free_ranks(size))
        if len(ranks) < size:
            raise ConfigError(f"A run holds at most {MAX_RANKS} ranks.")
        self._leases[launcher] = _Lease(set(ranks), now, name)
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

    def is_drained(self, claim: Claim) -> bool:
        """Its process was still starting, or between connections, when its host was drained."""
        leases = self._leases.values()
        return not claim.flexible and any(x.drained and claim.rank in x.ranks for x in leases)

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

    def _claimed(self) -> set[int]:
        return {c.rank for c in self.waiting.values() if c.rank is not None}.union(self.members)

    def _taken(self) -> set[int]:
        return self._claimed().union(*(lease.ranks for lease in self._leases.values()))

    def _free_ranks(self, limit: int) -> list[int]:
        taken = self._taken()
        return list(islice((rank for rank in range(MAX_RANKS) if rank not in taken), limit))

    def _forfeited(self) -> set[int]:
        # A launcher with nobody waiting may be winding down the run before this one.
        claimed = self._claimed()
        leases = (lease for lease in self._leases.values() if lease.ranks & claimed)
        return {rank for lease in leases for rank in lease.retired} - claimed
