"""The relay's view of its link to the controller."""

from flodl_py._base.deadlines import Deadlines
from flodl_py._protocol.actions import Close, Outbox, Peer
from flodl_py._protocol.messages import Heartbeat, Message
from flodl_py._reduce.dtypes import Bytes


class Uplink:
    def __init__(self, outbox: Outbox, deadlines: Deadlines, now: float) -> None:
        self.peer: Peer | None = None
        self.dials = 0
        self.heard_at = now
        self._replaced: Peer | None = None
        self._outbox = outbox
        self._deadlines = deadlines
        self._owes_beat = False
        self._wary_until = now
        self._is_unheard = False

    def wants_dial(self, now: float) -> bool:
        """A silent link is kept while a new one is tried: closing it would look like a death."""
        return self.peer is None or self._is_silent(now) or self._is_unheard

    def replace(self, peer: Peer, now: float) -> None:
        if self.peer is not None:
            self.close_replaced()
            self._replaced = self.peer
        self.peer = peer
        self.dials += 1
        self.heard(now)
        self._wary_until, self._is_unheard = now, False

    def close_replaced(self) -> None:
        """Once the new link is answered. A close that overtook the hello would look like death."""
        if self._replaced is not None:
            self._outbox.append(Close(self._replaced))
        self._replaced = None

    def _is_silent(self, now: float) -> bool:
        return now - self.heard_at >= self._deadlines.redial_s

    def take_beat(self, beat: Heartbeat, now: float) -> None:
        """A link can come back one way only, while TCP still backs off in the other."""
        self._is_unheard = beat.unheard and now < self._wary_until

    def heard(self, now: float) -> None:
        if self._is_silent(now):
            self._wary_until = now + self._deadlines.silence_s
        self.heard_at = now
        self._owes_beat = True

    def beat(self) -> None:
        """Only in answer, so that a link which is dead one way is silent both ways."""
        if self._owes_beat:
            self._owes_beat = False
            self.send(Heartbeat())

    def send(self, message: Message, payload: Bytes | None = None) -> None:
        """Without a link it is dropped: the next hello tells the controller all that it needs."""
        if self.peer is not None:
            self._outbox.send(self.peer, message, payload)
