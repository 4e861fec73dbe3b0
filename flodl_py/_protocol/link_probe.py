"""Measures this daemon's link, without I/O: first the round trip, then down, then up.

Several helpers take part at once, so that the result is this link's speed and not one helper's.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import Sizing
from flodl_py._protocol.actions import Outbox, Peer
from flodl_py._protocol.messages import Echo, Probe
from flodl_py._protocol.records import Bandwidth

_ROUND_TRIPS = 16  # twice what TCP needs to reach a long path's speed
_LEAST_PIECES = 8
_QUEUE_S = 0.03  # of delay, past which more pieces in flight would only wait


@dataclass
class _Path:
    sent_at: deque[float] = field(default_factory=deque)
    round_trip_s: float = 0.0
    is_drained: bool = False


class LinkProber:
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
        self._outbox.send(peer, Echo(probe.number), self._filler if probe.fill_echo else None)

    def begin(self, helpers: Iterable[Peer], now: float) -> None:
        """In place of any earlier measurement. One whose helper is lost never ends."""
        self._number += 1
        self._paths, self._rates = {peer: _Path() for peer in helpers}, None
        for peer, path in self._paths.items():
            path.sent_at.append(now)
            self._outbox.send(peer, Probe(self._number))

    def echoed(self, peer: Peer, echo: Echo, now: float) -> Bandwidth | None:
        """The result, once there is one."""
        path = self._paths.get(peer)
        if echo.number != self._number or not (path and path.sent_at):
            return None
        took_s = now - path.sent_at.popleft()
        if self._rates is None:
            path.round_trip_s = took_s
            # A slow echo may only have queued behind the last measurement, which would make this
            # one outlast its deadline. A second one has the path to itself.
            if took_s > _QUEUE_S and not path.is_drained:
                path.is_drained = True
                path.sent_at.append(now)
                self._outbox.send(peer, Probe(self._number))
            waits = any(each.sent_at for each in self._paths.values())
            return None if waits else self._next_phase(now)
        self._arrivals.append(now)
        if now < self._began_at + self._duration_s():
            has_room = len(path.sent_at) + 2 <= self._sizing.probe_pieces
            is_quick = took_s < 3 * path.round_trip_s + _QUEUE_S
            self._send(peer, 2 if has_room and is_quick else 1, now)
        return None if path.sent_at else self._next_phase(now)  # a slow helper is not waited for

    def _next_phase(self, now: float) -> Bandwidth | None:
        self._rates = [] if self._rates is None else [*self._rates, self._rate()]
        if len(self._rates) == 2:
            self.found, self._paths = Bandwidth(min(self._rates), self._round_trip_s()), {}
            return self.found
        self._number += 1
        self._began_at, self._arrivals = now, []
        for peer, path in self._paths.items():
            path.sent_at.clear()
            self._send(peer, 2, now)
        return None

    def _send(self, peer: Peer, pieces: int, now: float) -> None:
        downward = not self._rates
        for _ in range(pieces):
            self._paths[peer].sent_at.append(now)
            self._outbox.send(
                peer, Probe(self._number, downward), None if downward else self._filler
            )

    def _rate(self) -> float:
        """Over the second half, which a shaper's burst and TCP's slow start have left alone."""
        half_s, arrivals = self._duration_s() / 2, self._arrivals
        early = bisect_right(arrivals, self._began_at + half_s)
        # On a link too slow to fill that half, the rest of what was in flight counts too.
        in_time = bisect_right(arrivals, self._began_at + 2 * half_s)
        stop = in_time if in_time - early >= _LEAST_PIECES else len(arrivals)
        span_s = arrivals[stop - 1] - (arrivals[early - 1] if early else self._began_at)
        return self._sizing.probe_bytes * (stop - early) / max(span_s, half_s / 2)

    def _round_trip_s(self) -> float:
        return max(path.round_trip_s for path in self._paths.values())

    def _duration_s(self) -> float:
        return self._deadlines.probe_s + _ROUND_TRIPS * self._round_trip_s()
