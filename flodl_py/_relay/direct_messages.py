"""Messages between the two ranks of a subgroup, which need no round.

The receiver's relay holds a message until its rank listens, and then tells the sender's. That one
sends it again until it hears so. A message's number makes it arrive once.
"""

from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace

from flodl_py._base.limits import MAX_DIRECT_BYTES, MAX_SUBGROUPS
from flodl_py._protocol.actions import Outbox, unexpected
from flodl_py._protocol.messages import Direct, Listen, PeerGone, Taken
from flodl_py._reduce.dtypes import Bytes
from flodl_py._relay.peers import Peers
from flodl_py._relay.session import Outgoing, RankSession
from flodl_py._relay.uplink import Uplink
from flodl_py.errors import ProtocolError

_RESEND_BEATS = (2, 4, 8, 16)  # and then as often as the last
_LAST_WORDS = 256


class DirectMessages:
    def __init__(
        self,
        host: str,
        sessions: Mapping[int, RankSession],
        outbox: Outbox,
        uplink: Uplink,
        peers: Peers,
    ) -> None:
        self.last_words: deque[Taken] = deque(maxlen=_LAST_WORDS)
        self._host = host
        self._sessions = sessions
        self._outbox = outbox
        self._uplink = uplink
        self._peers = peers

    def from_rank(
        self, session: RankSession, message: Direct | Listen, payload: Bytes | None
    ) -> None:
        pair = session.pair
        if not session.subgroup or len(session.subgroup.ranks) != 2 or session.waits:
            raise unexpected(message)
        if payload is not None and len(payload) > MAX_DIRECT_BYTES:
            raise ProtocolError(f"A direct message holds at most {MAX_DIRECT_BYTES} bytes.")
        if pair.failure:
            self._outbox.send(session.peer, PeerGone(session.group, pair.failure))
        elif isinstance(message, Listen):
            pair.listens = True
            self._hand_over(self._sessions[session.number], session.group)
        else:
            message = replace(message, group=session.group, host=self._host)
            pair.outgoing = Outgoing(message, payload)
            self._route(message, payload, pair.other_host)

    def arrived(self, message: Direct | Taken, payload: Bytes | None) -> None:
        if rank := self._local(message.to):
            self._take(rank, message, payload)

    def peer_gone(self, gone: PeerGone) -> None:
        for rank in self._sessions.values():
            rank.unread.pop(gone.group, None)
            if session := rank.subgroups.get(gone.group):
                pair = session.pair
                if pair.outgoing or pair.listens:
                    self._outbox.send(session.peer, gone)
                pair.outgoing, pair.listens, pair.failure = None, False, gone.failure

    def ending(self, session: RankSession) -> None:
        """Before the controller hears of it: a word on a relays' link could come after the news."""
        if session.pair.taken and session.pair.other_host != self._host:
            self._uplink.send(session.pair.taken)
            self.last_words.append(session.pair.taken)

    def beat(self, session: RankSession) -> None:
        if outgoing := session.pair.outgoing:
            outgoing.beats += 1
            if outgoing.beats in _RESEND_BEATS or not outgoing.beats % _RESEND_BEATS[-1]:
                self._route(outgoing.message, outgoing.payload, None)

    def _local(self, rank: int) -> RankSession | None:
        for session in self._sessions.values():
            if session.rank == rank:
                return session
        return None

    def _route(self, message: Direct | Taken, payload: Bytes | None, host: str | None) -> None:
        """The controller knows where every rank is, and reaches every host."""
        if rank := self._local(message.to):
            self._take(rank, message, payload)
        elif host in self._peers.by_host:
            self._peers.send(host, message, payload)
        else:
            self._uplink.send(message, payload)

    def _take(self, rank: RankSession, message: Direct | Taken, payload: Bytes | None) -> None:
        session = rank.subgroups.get(message.group)
        if isinstance(message, Taken):
            outgoing = session.pair.outgoing if session else None
            if session and outgoing and outgoing.message.number == message.number:
                session.pair.outgoing, session.pair.other_host = None, message.host
                self._outbox.send(session.peer, message)
        elif session and (taken := session.pair.taken) and message.number <= taken.number:
            self._outbox.log("debug", "message came twice")
            self._route(taken, None, None)
        elif len(rank.unread) < MAX_SUBGROUPS:
            rank.unread[message.group] = message, payload
            self._hand_over(rank, message.group)

    def _hand_over(self, rank: RankSession, group: int) -> None:
        session = rank.subgroups.get(group)
        if not (session and session.subgroup and session.pair.listens and group in rank.unread):
            return
        (message, payload), pair = rank.unread.pop(group), session.pair
        sender = sum(session.subgroup.ranks) - message.to
        pair.taken = Taken(group, message.number, sender, self._host)
        pair.listens, pair.other_host = False, message.host
        self._outbox.send(session.peer, message, payload)
        self._route(pair.taken, None, message.host)
