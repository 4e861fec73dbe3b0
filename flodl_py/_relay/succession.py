"""Which controller a relay serves: it finds the current one, votes, and may take over itself.

Only voters dial, so a host that cannot be dialled takes part like any other.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from flodl_py._base.deadlines import Deadlines
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Action, Close, Outbox, Peer, unexpected
from flodl_py._protocol.election import Leader, Replica, Voter
from flodl_py._relay.ballot import Ballot, SaveBallot
from flodl_py._relay.candidate import Candidate
from flodl_py._relay.search import Search
from flodl_py._relay.uplink import Uplink

SELF = "self"  # in place of an address, for the controller in this process
_MOST_HINTS = 64


class TakeOver(Action):
    """Start a controller in this process."""

    replica: Replica
    absent_s: float  # for which it should wait for the hosts


class StopLeading(Action):
    pass


class Follow(Action):
    """The uplink's target has changed, so a dial to the old one is of no use."""


@dataclass(frozen=True)
class Footing:
    """What a relay starts with."""

    origin: str = ""  # its --controller
    hints: tuple[str, ...] = ()  # where there were standbys
    stands_by: bool = False
    ballot: Ballot | None = None


class Succession:
    def __init__(
        self, host: str, footing: Footing, uplink: Uplink, outbox: Outbox, deadlines: Deadlines
    ) -> None:
        self.ballot = footing.ballot or Ballot(Voter(host))
        self.stands_by = footing.stands_by
        self.target = footing.origin  # where the uplink is dialled
        self.address: str | None = None  # this relay's own
        self.leads = False
        self.search = Search(outbox, deadlines)
        self._candidate = Candidate(outbox, deadlines)
        self._host = host
        self.origin = footing.origin
        self._hints = footing.hints
        self._uplink = uplink
        self._outbox = outbox
        self._deadlines = deadlines
        self._trusts_until = float("-inf")  # a controller that it has only just found
        self._clusters_left = 0
        self._has_resigned = False

    def addresses(self) -> tuple[str, ...]:
        """Where another might look for the controller."""
        target = self.address if self.leads else self.target
        known = (target, *self.ballot.replica.mandate.addresses())
        return tuple(dict.fromkeys(each for each in known if each and each != SELF))

    def keep(self, replica: Replica) -> None:
        """From the controller, which has taken this relay's hello and so is of its term."""
        mandate, old = replica.mandate, self.ballot
        if mandate.version != old.replica.mandate.version:
            self._save(Ballot(replace(old.voter, cluster=mandate.cluster), replica))
        self._hints = ()
        self._uplink.send(m.Replicated(mandate.index))

    def redirected(self, located: m.Located, now: float) -> bool:
        """The hello was not taken. Returns whether to say it again."""
        self._hint(located.addresses)
        if located.leader and self._accept(located.leader, now):
            return True
        self._uplink.drop(now + self._deadlines.heartbeat_s)
        self.search.reach(self._places(now))
        return False

    def dialled(self, address: str, peer: Peer | None, now: float) -> None:
        self.search.dialled(address, peer, self._seek(now), now)

    def knows(self, peer: Peer) -> bool:
        return peer in self.search.links or peer in self._candidate.seekers

    def receive(self, peer: Peer, message: m.Message, now: float) -> None:
        link = self.search.links.get(peer)
        match message:
            case m.Located(leader, addresses) if link:
                link.heard_at = now
                if self._is_orphaned(now):
                    self._hint(addresses)
                    self._consider(leader, link.address, now)
            case m.AskVote(cluster, term) if link:
                voter = self.ballot.voter
                if self._is_orphaned(now) and cluster == voter.cluster and term > voter.term:
                    self._promise(term, now)
                    self._outbox.send(peer, m.Vote(self.ballot.voter, self.ballot.replica))
            case m.Seek() if not link:
                self._answer(peer, message, now)
            case m.Vote() if peer in self._candidate.seekers:
                self._take_over_if_elected(self._candidate.count(message), now)
            case m.Refused():
                self.closed(peer)
                self._outbox.append(Close(peer))
            case _:
                raise unexpected(message)

    def closed(self, peer: Peer) -> None:
        self.search.links.pop(peer, None)
        self._candidate.seekers.pop(peer, None)

    def tick(self, now: float) -> None:
        if (places := self._places(now)) or self.search.links:
            self.search.ask(places, self._seek(now), now)
        if self.stands_by:
            self._candidate.drop_the_silent(now)
            self._campaign_if_due(now)

    def has_no_prospect(self, now: float) -> bool:
        """The last standby has left, or the ranks have by now given up and stored what they had."""
        deadlines, (_, newest) = self._deadlines, self._candidate.poll(self.ballot)
        is_over = newest.index and not newest.electorates
        limit_s = deadlines.silence_s + (
            0 if is_over else deadlines.silence_s + deadlines.patience_s
        )
        return now - self._uplink.led_at >= limit_s

    def stop_leading(self, now: float) -> None:
        if self.leads:
            self.leads = False
            self._outbox.append(StopLeading())
            self._follow(self.origin, now)

    def resign(self) -> None:
        """The controller may then count on its never voting again."""
        self._has_resigned = True
        self._outbox.append(SaveBallot(None))

    def _is_orphaned(self, now: float) -> bool:
        is_free = now >= self._trusts_until and not self._has_resigned
        return is_free and self._uplink.is_orphaned(now)

    def _places(self, now: float) -> list[str]:
        if self._is_orphaned(now) and (known := (*self.addresses(), *self._hints)):
            places = dict.fromkeys((*known, self.origin))
            # With no standby there is nothing to find that the uplink's own dials would not.
            if self._hints or self.ballot.voter.cluster:
                return [place for place in places if place and place != self.address]
        # A first controller that comes back may reach nobody, so the standbys keep telling it.
        is_moved = self.stands_by and self.origin and self.target != self.origin
        return [self.origin] if is_moved and not self._has_resigned else []

    def _seek(self, now: float) -> m.Seek:
        voter, mandate = self.ballot.voter, self.ballot.replica.mandate
        return m.Seek(voter, self._uplink.is_orphaned(now), mandate, self.addresses())

    def _hint(self, addresses: tuple[str, ...]) -> None:
        self._hints = tuple(dict.fromkeys((*addresses, *self._hints)))[:_MOST_HINTS]

    def _save(self, ballot: Ballot) -> None:
        self.ballot = ballot
        self._outbox.append(SaveBallot(ballot))

    def _consider(self, leader: Leader | None, address: str, now: float) -> None:
        voter = self.ballot.voter
        if leader is None:
            return
        is_known = (leader.cluster, leader.term) == (voter.cluster, voter.term)
        if is_known and (self._uplink.peer is not None or self.target == address):
            return
        if self._accept(leader, now):
            self.stop_leading(now)
            self._follow(address, now)
            self._trusts_until = now + self._deadlines.redial_s

    def _accept(self, leader: Leader, now: float) -> bool:
        voter, replica = self.ballot.voter, self.ballot.replica
        if voter.cluster not in ("", leader.cluster):
            # Somebody has started a controller anew. An election would have ended by now.
            waited_s = now - self._uplink.led_at
            if replica.mandate.electorates and waited_s < 2 * self._deadlines.silence_s:
                return False
            self._clusters_left += 1
            voter = Voter(f"{self._host}-{self._clusters_left}", votes=voter.votes)
            replica = Replica()
        if leader.term < voter.term:
            return False
        voter = replace(voter, cluster=leader.cluster, term=leader.term)
        if voter != self.ballot.voter:
            self._save(Ballot(voter, replica))
        self._candidate.give_way(now)
        return True

    def _follow(self, address: str, now: float) -> None:
        self.target = address
        self._uplink.drop(now)
        if not self._has_resigned:
            self._outbox.append(Follow())

    def _promise(self, term: int, now: float) -> None:
        self._save(replace(self.ballot, voter=replace(self.ballot.voter, term=term)))
        self._uplink.drop(now + self._deadlines.heartbeat_s)
        self.stop_leading(now)
        self._candidate.give_way(now + self._deadlines.peer_s)

    def _answer(self, peer: Peer, seek: m.Seek, now: float) -> None:
        own, other = self.ballot.voter, seek.voter
        if other and other.cluster == own.cluster and other.term > own.term:
            self.stop_leading(now)
        self._candidate.note(peer, seek, now)
        self._say_who_leads(peer)
        if not (self.leads or seek.is_orphaned):
            self._hint(seek.addresses)
        self._candidate.ask(peer, own.cluster)
        self._campaign_if_due(now)

    def _say_who_leads(self, peer: Peer) -> None:
        voter = self.ballot.voter
        leader = Leader(voter.cluster, voter.term, self._uplink.is_stalled) if self.leads else None
        self._outbox.send(peer, m.Located(leader, self.addresses()))

    def _campaign_if_due(self, now: float) -> None:
        if self.leads or not self._is_orphaned(now):
            self._candidate.give_way(now)
        elif (term := self._candidate.term_to_try(self.ballot, now)) is not None:
            self._promise(term, now)
            self._outbox.log("info", "asking for votes", term=term)
            self._take_over_if_elected(self._candidate.begin(self.ballot, now), now)

    def _take_over_if_elected(self, newest: Replica | None, now: float) -> None:
        if newest is None or self._has_resigned:
            return
        term, deadlines = self.ballot.voter.term, self._deadlines
        # A host that was silent along with the controller has had most of its time.
        absent_s = max(deadlines.silence_s - (now - self._uplink.led_at), deadlines.peer_s)
        self.leads, self._trusts_until = True, now + deadlines.redial_s
        self._candidate.give_way(now)
        self._outbox.log(
            "warning", "taking over as the controller", term=term, address=self.address
        )
        self._outbox.append(
            TakeOver(replace(newest, mandate=replace(newest.mandate, term=term)), absent_s)
        )
        self._follow(SELF, now)
        for peer in self._candidate.seekers:
            self._say_who_leads(peer)
