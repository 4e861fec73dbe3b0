"""Measures this daemon's link, without I/O: first the round trip, then down, then up.

Several helpers take part at once, so that the result is this link's speed and not one helper's.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from flodl_py._limits import Sizing
from flodl_py.wire.actions import Outbox, Peer
from flodl_py.wire.deadlines import Deadlines
from flodl_py.wire.messages import Echo, Probe
from flodl_py.wire.records import Bandwidth

_ROUND_TRIPS = 16  # twice what TCP needs to reach a long path's speed
_QUEUE_S = 0.03  # of delay, past which more pieces in flight would only wait


@dataclass
class _Path:
    sent_at: deque[float] = field(default_factory=deque)
    round_trip_s: float = 0.0


class Sounder:
    def __init__(self, outbox: Outbox, deadlines: Deadlines, sizing: Sizing) -> None:
        self.found: Bandwidth | None = None
        self._outbox = outbox
        self._deadlines = deadlines
        self._sizing = sizing
        self._filler = np.zeros(sizing.probe_bytes, np.uint8)
        self._number = 0
        self._paths: dict[Peer, _Path] = {}
        self._rates: list[float] | None = None  # None while the round trip is measured
        self._arrivals: list[float] = []
        self._began_at = 0.0

    def answer(self, peer: Peer, probe: Probe) -> None:
        self._outbox.send(peer, Echo(probe.sounding), self._filler if probe.fill_echo else None)

    def begin(self, helpers: Iterable[Peer], now: float) -> None:
        """In place of any earlier sounding. One whose helper is lost never ends."""
        self._number += 1
        self._paths, self._rates = {peer: _Path() for peer in helpers}, None
        for peer, path in self._paths.items():
            path.sent_at.append(now)
            self._outbox.send(peer, Probe(self._number))

    def echoed(self, peer: Peer, echo: Echo, now: float) -> Bandwidth | None:
        """The result, once there is one."""
        path = self._paths.get(peer)
        if echo.sounding != self._number or not (path and path.sent_at):
            return None
        took_s = now - path.sent_at.popleft()
        if self._rates is None:
            path.round_trip_s = took_s
        elif now < self._began_at + self._duration_s() or len(self._arrivals) < len(self._paths):
            self._arrivals.append(now)
            has_room = len(path.sent_at) + 2 <= self._sizing.probe_pieces
            is_quick = took_s < 3 * path.round_trip_s + _QUEUE_S
            self._send(peer, 2 if has_room and is_quick else 1, now)
        return None if any(each.sent_at for each in self._paths.values()) else self._turn(now)

    def _turn(self, now: float) -> Bandwidth | None:
        self._rates = [] if self._rates is None else [*self._rates, self._rate(now)]
        if len(self._rates) == 2:
            self.found, self._paths = Bandwidth(min(self._rates), self._round_trip_s()), {}
            return self.found
        self._began_at, self._arrivals = now, []
        for peer in self._paths:
            self._send(peer, 2, now)
        return None

    def _send(self, peer: Peer, pieces: int, now: float) -> None:
        downward = not self._rates
        for _ in range(pieces):
            self._paths[peer].sent_at.append(now)
            self._outbox.send(
                peer, Probe(self._number, downward), None if downward else self._filler
            )

    def _rate(self, now: float) -> float:
        """Over the second half, which a shaper's burst and TCP's slow start have left alone."""
        half_s, piece = self._duration_s() / 2, self._sizing.probe_bytes
        early = [at for at in self._arrivals if at <= self._began_at + half_s]
        if (late := len(self._arrivals) - len(early)) < 2:  # too slow a link to fill the half
            return piece * (len(self._arrivals) + 2 * len(self._paths)) / (now - self._began_at)
        span_s = self._arrivals[-1] - (early[-1] if early else self._began_at)
        return piece * late / max(span_s, half_s / 2)

    def _round_trip_s(self) -> float:
        return max(path.round_trip_s for path in self._paths.values())

    def _duration_s(self) -> float:
        return self._deadlines.probe_s + _ROUND_TRIPS * self._round_trip_s()
