"""This relay's links to the others: whom to dial, and when a link counts as lost.

A link serves both ways, whoever dialled it. The controller hears of every change, and never plans
a round over a link that either end has not reported.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from flodl_py._base.deadlines import Deadlines
from flodl_py._protocol.actions import Action, Close, Outbox, Peer
from flodl_py._protocol.messages import Directory, Heartbeat, Linked, Message, Probe
from flodl_py._reduce.dtypes import Bytes
from flodl_py._relay.uplink import Uplink

_LONGEST_PAUSE_BEATS = 240  # between dials; a link that outlives this starts with a clean record


class Dial(Action):
    """Answered by `Peers.back_off`, after `attach` if it worked."""

    host: str
    address: str


@dataclass
class _Link:
    host: str
    made_at: float
    is_quiet: bool = False  # nothing has come since the last tick
    owes_beat: bool = False
    is_owed_beat: bool = False  # it has been sent something, and nothing has come since
    asked_at: float | None = None  # for a sign of life, which has not come


@dataclass
class _Target:
    address: str
    dial_at: float
    pause_beats: int = 1


class Peers:
    def __init__(self, host: str, uplink: Uplink, outbox: Outbox, deadlines: Deadlines) -> None:
        self.by_peer: dict[Peer, _Link] = {}
        self.by_host: dict[str, list[Peer]] = {}  # two if both ends dialled at once
        self._host = host
        self._uplink = uplink
        self._outbox = outbox
        self._deadlines = deadlines
        self._targets: dict[str, _Target] = {}

    def learn(self, directory: Directory, listens: bool, now: float) -> None:
        if directory.whole:  # links stay: a restarted controller does not yet know every host
            self._targets.clear()
        for host in directory.gone:
            self._targets.pop(host, None)
            for peer in list(self.by_host.get(host, ())):
                self.drop(peer, None, now)
        for host, address in directory.addresses.items():
            if address is not None and host != self._host:
                is_first = self._host < host or not listens
                wait_s = 0.0 if is_first else 2 * self._deadlines.heartbeat_s
                self._targets[host] = _Target(address, now + wait_s)
                self._dial_if_due(host, now)

    def attach(self, peer: Peer, host: str, now: float) -> None:
        self.by_peer[peer] = _Link(host, now)
        self.by_host.setdefault(host, []).append(peer)
        self._uplink.send(Linked(host, True))

    def send(self, host: str, message: Message, payload: Bytes | None = None) -> None:
        """Without a link it is dropped: the controller is about to hear so, and plan again."""
        if peers := self.by_host.get(host):
            self._outbox.send(peers[-1], message, payload)
            self.by_peer[peers[-1]].is_owed_beat = True

    def heard(self, peer: Peer) -> None:
        link = self.by_peer[peer]
        link.is_quiet = link.is_owed_beat = False
        link.owes_beat, link.asked_at = True, None

    def needs_no_answer(self, peer: Peer) -> None:
        self.by_peer[peer].owes_beat = False

    def drop(self, peer: Peer, reason: str | None, now: float) -> None:
        self._outbox.append(Close(peer))
        self.closed(peer, reason, now)

    def closed(self, peer: Peer, reason: str | None, now: float) -> None:
        link = self.by_peer.pop(peer)
        host = link.host
        if reason:
            self._outbox.log("debug", "peer link lost", why=reason)
        self._uplink.send(Linked(host, False))
        self.by_host[host].remove(peer)
        if self.by_host[host]:
            self._uplink.send(Linked(host, True))
            return
        del self.by_host[host]
        if (target := self._targets.get(host)) and target.dial_at < math.inf:
            if now - link.made_at > _LONGEST_PAUSE_BEATS * self._deadlines.heartbeat_s:
                target.pause_beats = 1
            self.back_off(host, now)

    def tick(self, in_use: Collection[str], paused_s: float, now: float) -> None:
        """Idle links carry no heartbeats, since there is one for every pair of hosts."""
        for peer, link in list(self.by_peer.items()):
            if link.owes_beat:  # its own probes may be queued behind the chunks that it sends
                self._outbox.send(peer, Heartbeat())
            if not (link.is_owed_beat or link.host in in_use):
                link.asked_at = None
            elif link.is_quiet:
                link.asked_at = now if link.asked_at is None else link.asked_at + paused_s
                self._outbox.send(peer, Probe(0))
                if now - link.asked_at >= self._deadlines.peer_s:
                    self.drop(peer, f"it was silent for {self._deadlines.peer_s:g} s", now)
            link.is_quiet, link.owes_beat = True, False
        for host in self._targets:
            self._dial_if_due(host, now)

    def _dial_if_due(self, host: str, now: float) -> None:
        target = self._targets[host]
        if target.dial_at <= now and host not in self.by_host:
            target.dial_at = math.inf
            self._outbox.append(Dial(host, target.address))

    def back_off(self, host: str, now: float) -> None:
        """So that a link which connects and then stalls cannot spoil round after round."""
        if target := self._targets.get(host):
            beats = target.pause_beats + (host < self._host)
            target.dial_at = now + beats * self._deadlines.heartbeat_s
            target.pause_beats = min(2 * target.pause_beats, _LONGEST_PAUSE_BEATS)
