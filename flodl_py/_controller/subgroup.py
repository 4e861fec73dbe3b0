"""Who is in a subgroup. It starts with all its ranks, and only ever shrinks."""

from collections.abc import Collection
from typing import TypeAlias

from msgspec import Struct

from flodl_py._controller.roster import Departure, Roster

_NO_MEMBER = Departure(False, "it is not in the run")


class StoredSubgroup(Struct, frozen=True):
    ranks: tuple[int, ...]
    departed: dict[int, Departure] = {}


class Subgroup:
    def __init__(self, roster: Roster, stored: StoredSubgroup) -> None:
        self._roster = roster
        self.members = {r: roster.members[r] for r in stored.ranks if r in roster.members}
        gone = (rank for rank in stored.ranks if rank not in self.members)
        self.departed = stored.departed | {r: roster.departed.get(r, _NO_MEMBER) for r in gone}

    @property
    def strict(self) -> bool:
        return self._roster.strict

    def hosts(self) -> set[str]:
        return {member.session.host for member in self.members.values()}

    def candidates(self) -> Collection[int]:
        """Nobody is admitted to a subgroup."""
        return ()

    def remove(self, rank: int, departure: Departure) -> bool:
        """Returns whether it was a member."""
        if was_member := self.members.pop(rank, None) is not None:
            self.departed[rank] = departure
        return was_member

    def stored(self) -> StoredSubgroup:
        return StoredSubgroup(tuple(self.members), dict(self.departed))


Membership: TypeAlias = Roster | Subgroup
