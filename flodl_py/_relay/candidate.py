"""A standby's side of an election: it counts who seeks a controller, then asks for their votes."""

from dataclasses import dataclass, field

from flodl_py._base.deadlines import Deadlines
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Close, Outbox, Peer
from flodl_py._protocol.election import Mandate, Replica, Voter
from flodl_py._relay.ballot import Ballot

_BEATS_A_TURN = 2  # by which each standby tries later than the one before it


@dataclass
class _Seeker:
    seek: m.Seek
    heard_at: float


@dataclass
class _Campaign:
    term: int
    newest: Replica
    votes: set[str] = field(default_factory=set)


class Candidate:
    def __init__(self, outbox: Outbox, deadlines: Deadlines) -> None:
        self.seekers: dict[Peer, _Seeker] = {}
        self._outbox = outbox
        self._deadlines = deadlines
        self._campaign: _Campaign | None = None
        self._possible_from: float | None = None  # enough voters have sought one since then
        self._waits_until = float("-inf")

    def note(self, peer: Peer, seek: m.Seek, now: float) -> None:
        self.seekers[peer] = _Seeker(seek, now)

    def drop_the_silent(self, now: float) -> None:
        for peer, seeker in list(self.seekers.items()):
            if now - seeker.heard_at >= self._deadlines.silence_s:
                del self.seekers[peer]
                self._outbox.append(Close(peer))

    def give_way(self, until: float) -> None:
        """To a controller, or to another's campaign."""
        self._campaign = self._possible_from = None
        self._waits_until = until

    def poll(self, own: Ballot) -> tuple[list[Voter], Mandate]:
        """Who would vote, and the newest mandate among them."""
        voters, newest = [own.voter], own.replica.mandate
        for seek in (seeker.seek for seeker in self.seekers.values()):
            if seek.is_orphaned and seek.voter and seek.voter.cluster == own.voter.cluster:
                voters.append(seek.voter)
                newest = max(newest, seek.mandate, key=lambda each: each.version)
        return voters, newest

    def term_to_try(self, own: Ballot, now: float) -> int | None:
        """Only when it could win, since a promise unseats a controller that is well."""
        voters, mandate = self.poll(own)
        if now < self._waits_until or not mandate.is_elected_by({voter.id for voter in voters}):
            self._possible_from = None
            return None
        if self._possible_from is None:
            self._possible_from = now
        order = [*(standby.id for standby in mandate.standbys()), own.voter.id]
        turn_s = order.index(own.voter.id) * _BEATS_A_TURN * self._deadlines.heartbeat_s
        return max(v.term for v in voters) + 1 if now >= self._possible_from + turn_s else None

    def begin(self, own: Ballot, now: float) -> Replica | None:
        """`own` has promised the term. Returns the state to go on from, if its vote is enough."""
        self.give_way(now + self._deadlines.peer_s)
        self._campaign = _Campaign(own.voter.term, own.replica)
        for peer in self.seekers:
            self.ask(peer, own.voter.cluster)
        return self.count(m.Vote(own.voter, own.replica))

    def ask(self, peer: Peer, cluster: str) -> None:
        if self._campaign:
            self._outbox.send(peer, m.AskVote(cluster, self._campaign.term))

    def count(self, vote: m.Vote) -> Replica | None:
        """Returns the newest state among the votes, once they are enough for its electorate."""
        if (campaign := self._campaign) is None or vote.voter.term != campaign.term:
            return None
        campaign.votes.add(vote.voter.id)
        campaign.newest = max(campaign.newest, vote.replica, key=lambda r: r.mandate.version)
        return campaign.newest if campaign.newest.mandate.is_elected_by(campaign.votes) else None
