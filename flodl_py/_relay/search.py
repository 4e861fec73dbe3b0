"""A relay's connections to the places where a controller may be, or may be elected."""

from collections.abc import Collection
from dataclasses import dataclass

from flodl_py._base.deadlines import Deadlines
from flodl_py._protocol.actions import Action, Close, Outbox, Peer
from flodl_py._protocol.messages import Seek


class DialStandby(Action):
    """Answered by `Search.dialled`."""

    address: str


@dataclass
class _Link:
    address: str
    heard_at: float


class Search:
    def __init__(self, outbox: Outbox, deadlines: Deadlines) -> None:
        self.links: dict[Peer, _Link] = {}
        self._outbox = outbox
        self._deadlines = deadlines
        self._dialling: set[str] = set()

    def dialled(self, address: str, peer: Peer | None, seek: Seek, now: float) -> None:
        self._dialling.discard(address)
        if peer is not None:
            self.links[peer] = _Link(address, now)
            self._outbox.send(peer, seek)

    def ask(self, addresses: Collection[str], seek: Seek, now: float) -> None:
        """A silent link is dialled afresh: TCP's own back-off would be late to see it return."""
        for peer, link in list(self.links.items()):
            if link.address in addresses and now - link.heard_at < self._deadlines.peer_s:
                self._outbox.send(peer, seek)
            else:
                del self.links[peer]
                self._outbox.append(Close(peer))
        self.reach(addresses)

    def reach(self, addresses: Collection[str]) -> None:
        linked = {link.address for link in self.links.values()}
        for address in addresses:
            if address not in linked and address not in self._dialling:
                self._dialling.add(address)
                self._outbox.append(DialStandby(address))
