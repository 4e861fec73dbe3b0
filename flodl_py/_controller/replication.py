"""Copies the controller's state to the relays, and holds its actions until enough have it."""

from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from flodl_py._base.deadlines import Deadlines
from flodl_py._controller.snapshot import SaveSnapshot, Settings, Snapshot, encode_replica
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Action, Close, Log, Outbox, Peer, Send
from flodl_py._protocol.election import Electorate, Leader, Replica, Standby

_DECIDE_NOTHING = (m.Heartbeat, m.Probe, m.Echo, m.MeasureLink, m.Leased, m.Retire, m.Located)


class StepDown(Action):
    """This controller must stop, since another has followed it or is being elected."""

    replica: Replica  # its last
    addresses: tuple[str, ...] = ()  # where to look for the other


class StartAfresh(Action):
    """The stored run cannot go on, and the ranks of a new one wait."""


class GatedOutbox(Outbox):
    def __init__(self) -> None:
        super().__init__()
        self.held: deque[Action] | None = None  # while the gate is shut

    def append(self, action: Action) -> None:
        if (
            self.held is None
            or isinstance(action, Close)
            or (isinstance(action, Log) and action.name == "relay gone")  # the status needs it
            or (isinstance(action, Send) and isinstance(action.message, _DECIDE_NOTHING))
        ):
            super().append(action)
        else:
            self.held.append(action)

    def bypass(self, action: Action) -> None:
        super().append(action)

    def release(self) -> None:
        self.extend(self.held or ())
        self.held = None


@dataclass
class _Follower:
    votes: bool
    standby: Standby | None
    host: str | None = None  # None until it has greeted this controller
    peer: Peer | None = None


class Replication:
    def __init__(
        self, stored: Snapshot, settings: Settings, deadlines: Deadlines, absent_at: float
    ) -> None:
        """The voters that `stored` names are dropped at `absent_at`, unless they have come."""
        self.outbox = GatedOutbox()
        self.mandate = stored.mandate
        self.is_stalled = False
        self._snapshot = stored
        self._settings = settings
        self._deadlines = deadlines
        self._absent_at: float | None = absent_at
        self._shut_at: float | None = None
        self._followers: dict[str, _Follower] = {}  # by voter, in the order in which they came
        self._by_peer: dict[Peer, str] = {}
        self._unpromised: set[Peer] = set()  # whose hello must come again, in this term
        self._confirmations: set[str] = set()  # of the latest index
        self._resigned: set[str] = set()  # they will never vote again, so they confirm all
        # The first controller has its own disk. A later one has only its relay's copy.
        self._own = {self.mandate.cluster} if self.mandate.term == 0 else set()
        for last in self.mandate.electorates[-1:]:
            standbys = {standby.id: standby for standby in last.standbys}
            for voter in (*standbys, *last.voters):
                if voter not in self._own:
                    self._followers[voter] = _Follower(voter in last.voters, standbys.get(voter))

    @property
    def can_be_replaced(self) -> bool:
        """Whether the relays that have the latest state could elect another without this one."""
        return self.mandate.is_elected_by(self._confirmations - self._own)

    @property
    def is_waiting(self) -> bool:
        return self.outbox.held is not None

    def standby_hosts(self) -> set[str | None]:
        return {each.host for each in self._followers.values() if each.standby}

    def store(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        if self.mandate.electorates:
            self._publish(self.mandate.electorates)
        else:
            self.outbox.append(SaveSnapshot(replace(snapshot, mandate=self.mandate)))

    def takes(self, peer: Peer, message: m.Message) -> bool:
        """Whether the message ends here."""
        if isinstance(message, m.HostHello):
            return not self._may_greet(peer, message)
        return peer in self._unpromised

    def confirm(self, peer: Peer, index: int) -> None:
        if index == self.mandate.index and peer in self._by_peer:
            self._confirmations.add(self._by_peer[peer])
            self._release_if_confirmed()

    def answer(self, peer: Peer, seek: m.Seek, *, has_run: bool) -> None:
        voter, mandate = seek.voter, self.mandate
        self._say_who_leads(peer)
        if voter and voter.cluster == mandate.cluster:
            if voter.term > mandate.term:
                self.outbox.bypass(StepDown(self._replica(), seek.addresses))
        elif voter and not (seek.is_orphaned or has_run):  # this one has lost its state
            self.outbox.bypass(StepDown(Replica(), seek.addresses))

    def attach(self, peer: Peer, hello: m.HostHello) -> None:
        if (voter := hello.voter) is None:
            return
        address = hello.address or (None if voter.votes else "")
        stands_by = hello.stands_by and address is not None
        standby = Standby(voter.id, hello.name, address or "") if stands_by else None
        if known := self._followers.get(voter.id):
            self._by_peer.pop(known.peer, None)
        if standby and not (known and known.host):
            self.outbox.log("info", "relay stands by", host=hello.name, address=address)
        self._followers[voter.id] = _Follower(voter.votes, standby, hello.host, peer)
        self._by_peer[peer] = voter.id
        if not self._follow_membership() and self.mandate.index:
            self.outbox.bypass(Send(peer, m.Replicate(self._replica())))

    def closed(self, peer: Peer) -> None:
        self._unpromised.discard(peer)

    def resign(self, peer: Peer) -> None:
        if self.mandate.electorates and peer in self._by_peer:
            self._resigned.add(self._by_peer[peer])

    def forget(self, host: str | None) -> None:
        for voter in [voter for voter, each in self._followers.items() if each.host == host]:
            self._by_peer.pop(self._followers.pop(voter).peer, None)
        self._follow_membership()

    def tick(self, now: float) -> None:
        if self._absent_at is not None and now >= self._absent_at:
            self._absent_at = None
            self.forget(None)
        if self.outbox.held is None:
            return
        if self._shut_at is None:
            self._shut_at = now
        elif not self.is_stalled and now - self._shut_at >= self._deadlines.redial_s:
            self.is_stalled = True
            have = self._confirmations | self._resigned | self._own
            names = [s.name for s in self.mandate.standbys() if s.id not in have]
            self.outbox.bypass(Log("warning", "waiting for a majority", {"standbys": names}))

    def stalled_for(self, now: float) -> float:
        return 0.0 if self._shut_at is None else now - self._shut_at

    def _may_greet(self, peer: Peer, hello: m.HostHello) -> bool:
        """What a relay says it holds is true only while no earlier controller can change it."""
        voter, mandate = hello.voter, self.mandate
        if voter is None or (voter.cluster in ("", mandate.cluster) and voter.term == mandate.term):
            self._unpromised.discard(peer)
            return True
        self._unpromised.add(peer)
        self._say_who_leads(peer)
        if voter.cluster == mandate.cluster and voter.term > mandate.term:
            self.outbox.bypass(StepDown(self._replica()))
        return False

    def _say_who_leads(self, peer: Peer) -> None:
        leader = Leader(self.mandate.cluster, self.mandate.term, self.is_stalled)
        self.outbox.send(peer, m.Located(leader, self.mandate.addresses()))

    def _electorate(self) -> Electorate:
        followers = self._followers
        standbys = [each.standby for each in followers.values() if each.standby]
        if not standbys:
            return Electorate()
        standbys += [Standby(own, "the first controller", "") for own in self._own]
        return Electorate(tuple(v for v, each in followers.items() if each.votes), tuple(standbys))

    def _follow_membership(self) -> bool:
        """Returns whether the electorate has changed."""
        current, listed = self._electorate(), self.mandate.electorates
        if changed := current != (listed[-1] if listed else Electorate()):
            self._publish((*(each for each in listed if each != current), current))
        return changed

    def _replica(self) -> Replica:
        return encode_replica(self.mandate, self._settings, self._snapshot)

    def _publish(self, electorates: tuple[Electorate, ...]) -> None:
        self.mandate = replace(self.mandate, index=self.mandate.index + 1, electorates=electorates)
        self._confirmations = set()
        self.outbox.bypass(SaveSnapshot(replace(self._snapshot, mandate=self.mandate)))
        message = m.Replicate(self._replica())
        for peer in self._by_peer:
            self.outbox.bypass(Send(peer, message))
        if self.outbox.held is None:
            self.outbox.held = deque()
        self._release_if_confirmed()

    def _release_if_confirmed(self) -> None:
        have, listed = self._confirmations | self._resigned | self._own, self.mandate.electorates
        if self.outbox.held is None or not self.mandate.is_confirmed_by(have):
            return
        self.outbox.release()
        if self.is_stalled:
            self.outbox.log("info", "a majority is back")
        self._shut_at, self.is_stalled = None, False
        if len(listed) > 1:
            self._resigned.clear()
            self._publish(listed[-1:] if listed[-1].standbys else ())
