"""The relay's view of its link to the controller, and the lease that comes over it."""

from flodl_py._base.deadlines import Deadlines
from flodl_py._protocol.actions import Close, Outbox, Peer
from flodl_py._protocol.messages import Heartbeat, LeasedRounds, Message, RoundLease
from flodl_py._protocol.records import RoundSummary
from flodl_py._reduce.dtypes import Bytes

_MOST_UNTOLD = 64  # leased rounds


class Uplink:
    def __init__(self, outbox: Outbox, deadlines: Deadlines, now: float) -> None:
        self.peer: Peer | None = None
        self.dials = 0
        self.heard_at = now
        self.led_at = now  # when it last heard a controller that could act
        self.is_stalled = False
        self.deposits = 0
        self._is_welcomed = False
        self._dials_from = now
        self._replaced: Peer | None = None
        self._outbox = outbox
        self._deadlines = deadlines
        self._owes_beat = False
        self._wary_until = now
        self._is_unheard = False
        self._leased: frozenset[int] = frozenset()
        self._leased_until = now
        self._untold: list[RoundSummary] = []

    def take_lease(self, lease: RoundLease) -> None:
        self._leased = frozenset(lease.groups)
        self._leased_until = lease.since + self._deadlines.lease_s

    def has_lease(self, group: int, now: float) -> bool:
        return group in self._leased and now < self._leased_until and self.is_led

    def tell(self, summary: RoundSummary) -> None:
        """Of a leased round. Only a training's reports are urgent, for its status."""
        self._untold.append(summary)
        if len(self._untold) >= _MOST_UNTOLD or (summary.op == "average" and summary.outcome.notes):
            self._tell_all()

    def _tell_all(self) -> None:
        rounds, self._untold = tuple(self._untold), []
        self.send(LeasedRounds(rounds))

    def wants_dial(self, now: float) -> bool:
        """A silent link is kept while a new one is tried: closing it would look like a death."""
        if self.peer is None:
            return now >= self._dials_from
        return self._is_silent(now) or self._is_unheard

    @property
    def is_led(self) -> bool:
        return self.peer is not None and self._is_welcomed and not self.is_stalled

    def is_orphaned(self, now: float) -> bool:
        """Whether it has waited long enough to vote for another controller."""
        limit_s = self._deadlines.silence_s if self.is_led else 2 * self._deadlines.heartbeat_s
        return now - self.led_at >= limit_s

    def drop(self, until: float) -> None:
        self.close_replaced()
        if self.peer is not None:
            self._outbox.append(Close(self.peer))
        self.peer, self._dials_from = None, until

    def excuse(self, seconds: float, now: float) -> None:
        self.heard_at = min(self.heard_at + seconds, now)
        self.led_at = min(self.led_at + seconds, now)

    def welcome(self, now: float) -> None:
        self._is_welcomed, self.is_stalled, self.led_at = True, False, now
        self.close_replaced()

    def replace(self, peer: Peer, now: float) -> None:
        if self.peer is not None:
            self.close_replaced()
            self._replaced = self.peer
        self.peer, self._is_welcomed = peer, False
        self._leased, self._untold = frozenset(), []  # the hello has the last of them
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
        self.is_stalled, self.deposits = beat.stalled, beat.deposits

    def heard(self, now: float) -> None:
        if self._is_silent(now):
            self._wary_until = now + self._deadlines.silence_s
        self.heard_at = now
        self._owes_beat = True
        if self.is_led:
            self.led_at = now

    def beat(self, now: float) -> None:
        """Only in answer, so that a link which is dead one way is silent both ways."""
        if self._owes_beat:
            self._owes_beat = False
            self.send(Heartbeat(clock=now))

    def send(self, message: Message, payload: Bytes | None = None) -> None:
        """Without a link it is dropped: the next hello tells the controller all that it needs."""
        if self._untold:
            self._tell_all()
        if self.peer is not None:
            self._outbox.send(self.peer, message, payload)
