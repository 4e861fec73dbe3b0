"""The relays that the controller knows, and how long each may stay silent."""

import math
from dataclasses import dataclass, field

from flodl_py._base.deadlines import Deadlines
from flodl_py._protocol.actions import Close, Outbox, Peer
from flodl_py._protocol.messages import Directory, Heartbeat, Message
from flodl_py._protocol.records import Bandwidth
from flodl_py._reduce.dtypes import Bytes

_ROUND_TRIPS_TO_REDIAL = 5  # noticing, TCP, two for the handshake, and the hello


@dataclass
class Host:
    id: str
    name: str
    lost_at: float
    reason: str  # what its loss would be put down to
    peer: Peer | None = None
    heard_at: float = -math.inf
    was_reset: bool = False
    dial: int = -1
    round_trip_s: float = 0.0
    is_local: bool = False  # on the controller's machine, so the two share a link
    is_indirect: bool = False  # behind a tunnel or a proxy, or a NAT that changes ports
    address: str | None = None  # for other relays
    links: set[str] = field(default_factory=set)  # as it has reported them
    clock: float = 0.0  # the last time that it has given
    leased: tuple[int, ...] = ()  # the groups whose rounds it decides
    runs_alone_until: float = -math.inf  # under a lease on the whole run


class Hosts:
    def __init__(self, outbox: Outbox, deadlines: Deadlines, absent_s: float) -> None:
        """An earlier controller's hosts have `absent_s` to come, once one of them has."""
        self.by_id: dict[str, Host] = {}
        self.by_peer: dict[Peer, Host] = {}
        self.detached: set[str] = set()  # without a connection, but not yet lost
        self.draining: set[str] = set()  # until their ranks have left
        self.alone_since: float | None = None  # with no host in contact at all
        self.bandwidths: dict[str, Bandwidth] = {}  # of hosts and the controller, where measured
        self.version = 0  # of all that a route depends on
        self._outbox = outbox
        self._deadlines = deadlines
        self._absent_s = absent_s
        self._silent = f"was silent for {deadlines.silence_s:g} s"

    def expect(self, host_id: str, name: str, until: float) -> Host:
        reason = "did not come back after the controller restarted or moved"
        host = self.by_id[host_id] = Host(host_id, name, until, reason)
        self.detached.add(host_id)
        return host

    def attach(self, host: Host, peer: Peer, now: float) -> None:
        self._hang_up(host)
        host.peer, host.reason, host.was_reset = peer, self._silent, False
        self.by_peer[peer] = host
        self.detached.discard(host.id)
        self.alone_since = None
        self.heard(peer, now)

    def heard(self, peer: Peer, now: float) -> None:
        if host := self.by_peer.get(peer):
            host.heard_at, host.lost_at = now, now + self._deadlines.silence_s

    def detach(self, host: Host, reason: str, now: float) -> None:
        """A dead relay and a reset link look alike, until a live relay dials again.

        What lies between may itself have closed, and then needs time to come back.
        """
        del self.by_peer[host.peer]
        host.peer, host.reason, host.was_reset = None, f"was lost ({reason})", True
        redial_s = self._deadlines.reset_s + _ROUND_TRIPS_TO_REDIAL * host.round_trip_s
        host.lost_at = now + (self._deadlines.silence_s if host.is_indirect else redial_s)
        # It may not have seen the reset, and no new run may form while it still commits.
        host.lost_at = max(host.lost_at, host.runs_alone_until)
        self.detached.add(host.id)

    def note_restart(self, name: str, now: float) -> None:
        """A new relay of this name shows that the one whose connection closed has died.

        So its lease is not waited out.
        """
        for host in map(self.by_id.__getitem__, self.detached):
            if host.was_reset and host.name == name:
                host.lost_at = min(host.lost_at, now + self._deadlines.reset_s)

    def overdue(self, now: float) -> list[Host]:
        """If no host at all is in contact, the fault is likelier on this side, and none is blamed.

        Each then keeps a deadline's worth of time, to count from when the first one is back.
        """
        deadlines = self._deadlines
        if any(now - host.heard_at < deadlines.redial_s for host in self.by_peer.values()):
            self.alone_since = None
        else:
            self.alone_since = now if self.alone_since is None else self.alone_since
            for host in self.by_id.values():
                silence_s = deadlines.silence_s if host.heard_at > -math.inf else self._absent_s
                limit_s, grace_s = (
                    (deadlines.silence_s, deadlines.redial_s)
                    if host.was_reset
                    else (deadlines.patience_s, silence_s)
                )
                if now - self.alone_since < limit_s:
                    host.lost_at = max(host.lost_at, now + grace_s)
        return [host for host in self.by_id.values() if host.lost_at <= now]

    def forget(self, host: Host) -> None:
        self._hang_up(host)
        del self.by_id[host.id]
        self.detached.discard(host.id)
        self.draining.discard(host.id)
        self.bandwidths.pop(host.id, None)
        self.version += 1
        for peer in self.by_peer:
            self._outbox.send(peer, Directory({}, (host.id,)))

    def introduce(self, host: Host) -> None:
        """Tell it where the other relays listen, and them where it does."""
        self.version += 1
        addresses = {other.id: other.address for other in self.by_id.values()}
        for peer, other in self.by_peer.items():
            news = (
                Directory(addresses, whole=True)
                if other is host
                else Directory({host.id: host.address})
            )
            self._outbox.send(peer, news)

    def note_link(self, host: Host, other: str, up: bool) -> None:
        (host.links.add if up else host.links.discard)(other)
        self.version += 1

    def neighbours(self, host_id: str) -> set[str]:
        """The hosts with which it has a link that both ends have reported."""
        known = self.by_id
        return {h for h in known[host_id].links if h in known and host_id in known[h].links}

    def excuse(self, seconds: float, now: float) -> None:
        """Time for which this process did not run is nobody else's silence."""
        for host in self.by_id.values():
            host.lost_at = min(host.lost_at + seconds, now + self._deadlines.silence_s)

    def send(self, host_id: str, message: Message, payload: Bytes | None = None) -> None:
        """A host without a connection misses it, and is brought up to date at its next hello."""
        host = self.by_id.get(host_id)
        if host and host.peer is not None:
            self._outbox.send(host.peer, message, payload)

    def beat(self, now: float, stalled: bool = False, deposits: int = 0) -> None:
        for peer, host in self.by_peer.items():
            self._outbox.send(peer, Heartbeat(self.is_silent(host, now), stalled, deposits))

    def is_silent(self, host: Host, now: float) -> bool:
        return host.peer is None or now - host.heard_at >= self._deadlines.redial_s

    def _hang_up(self, host: Host) -> None:
        if host.peer is not None:
            del self.by_peer[host.peer]
            self._outbox.append(Close(host.peer))
            host.peer = None
