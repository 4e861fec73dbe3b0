"""Who may replace the controller, and with whose votes.

A cluster is a first controller and those that follow it, each in a higher term. A controller acts
on a change only once those who lack it could elect nobody. So every election finds that change, and
a controller that has been replaced can act on no other.
"""

from collections.abc import Set

from msgspec import Struct

from flodl_py._protocol.records import Count, Name


class Standby(Struct, frozen=True):
    id: Name
    name: Name
    address: Name  # "" for the first controller, which each relay knows by its own --controller


class Electorate(Struct, frozen=True):
    voters: tuple[Name, ...] = ()
    standbys: tuple[Standby, ...] = ()  # in the order in which they try

    def ids(self) -> set[str]:
        return {*self.voters, *(standby.id for standby in self.standbys)}

    def can_elect(self, ids: Set[str]) -> bool:
        standbys = [standby.id for standby in self.standbys]
        voters = self.voters or standbys
        return not ids.isdisjoint(standbys) and 2 * sum(v in ids for v in voters) > len(voters)


class Mandate(Struct, frozen=True):
    """Names one version of a controller's state, and who decides what follows it."""

    cluster: Name = ""
    term: Count = 0  # the first controller's is 0
    index: Count = 0
    # The last is current. The others count too, until the change to it is confirmed.
    electorates: tuple[Electorate, ...] = ()

    @property
    def version(self) -> tuple[int, int]:
        return self.term, self.index

    def standbys(self) -> list[Standby]:
        latest_first = (s for each in reversed(self.electorates) for s in each.standbys)
        return list(dict.fromkeys(latest_first))

    def addresses(self) -> tuple[str, ...]:
        return tuple(standby.address for standby in self.standbys() if standby.address)

    def is_elected_by(self, ids: Set[str]) -> bool:
        return bool(self.electorates) and all(each.can_elect(ids) for each in self.electorates)

    def is_confirmed_by(self, ids: Set[str]) -> bool:
        return not any(each.can_elect(each.ids() - ids) for each in self.electorates)


class Replica(Struct, frozen=True):
    mandate: Mandate = Mandate()
    state: bytes = b""  # which only a controller reads


class Voter(Struct, frozen=True):
    """A relay, as elections know it."""

    id: Name
    cluster: Name = ""
    term: Count = 0  # it serves no controller of an earlier one
    votes: bool = True  # a replaced first controller has no vote: its machine's relay has one


class Leader(Struct, frozen=True):
    """A controller, in its own words."""

    cluster: Name
    term: Count
    stalled: bool = False  # too few hosts confirm its changes
