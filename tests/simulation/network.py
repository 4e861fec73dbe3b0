"""Virtual time, processes that can be frozen or killed, and links that behave like TCP."""

import heapq
import itertools
from collections import deque


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = itertools.count()

    def at(self, when, call, *arguments):
        heapq.heappush(self._events, (when, next(self._order), call, arguments))

    def after(self, seconds, call, *arguments):
        self.at(self.now + seconds, call, *arguments)

    def step(self):
        when, _, call, arguments = heapq.heappop(self._events)
        self.now = max(self.now, when)
        call(*arguments)


class Process:
    """Subclasses define `on_message(end, message, payload)` and `on_close(end)`."""

    def __init__(self, world):
        self.world = world
        self.alive = True
        self.frozen = False
        self.ends = []
        self._deferred = deque()

    def run(self, call, *arguments):
        if self.frozen or self._deferred:
            self._deferred.append((call, arguments))
        elif self.alive:
            call(*arguments)

    def later(self, seconds, call, *arguments):
        self.world.clock.after(seconds, self.run, call, *arguments)

    def thaw(self):
        self.frozen = False
        while self._deferred and self.alive and not self.frozen:
            call, arguments = self._deferred.popleft()
            call(*arguments)

    def kill(self, *, silently=False):
        """A process's death closes its sockets. A host's loss of power does not."""
        self.alive = False
        for end in list(self.ends):
            if silently:
                end.vanish()
            else:
                end.close(lose_unsent=self.world.random.random() < 0.5)


class Route:
    """One direction between two hosts. While it is down, what is sent waits, as TCP's would."""

    def __init__(self):
        self.up_at = 0.0


class Path:
    """Routes one after the other. It is down while any of them is."""

    def __init__(self, *routes):
        self.routes = routes

    @property
    def up_at(self):
        return max(route.up_at for route in self.routes)


class End:
    """One end of a connection. It delivers in order, and what it loses is always a suffix."""

    def __init__(self, process, route, latency_s):
        self.process = process
        self.other = None
        self.open = True
        self._route = route
        self._latency_s = latency_s
        self._in_flight = deque()
        process.ends.append(self)

    def send(self, message, payload=None):
        if self.open:
            self._queue((message, payload))

    def close(self, *, lose_unsent=False):
        if self.open:
            if lose_unsent:
                self._in_flight.clear()
            self._queue(None)
            self.open = False
            self.process.ends.remove(self)

    def vanish(self):
        self._in_flight.clear()
        self.open = False

    def reset(self):
        """Something on the path cuts the connection, and both ends see it close."""
        for end in (self, self.other):
            end._in_flight.clear()
            end._queue(None)

    def _queue(self, item):
        self._in_flight.append(item)
        self._schedule()

    def _schedule(self):
        world = self.process.world
        start = max(world.clock.now, self._route.up_at)
        world.clock.at(start + self._latency_s * (0.2 + world.random.random()), self._arrive)

    def _arrive(self):
        if self.process.world.clock.now < self._route.up_at:
            self._schedule()
        elif self._in_flight:
            self.other.process.run(self.other._receive, self._in_flight.popleft())

    def _receive(self, item):
        if not self.open:
            return
        if item is None:
            self.close()
            self.process.on_close(self)
        else:
            self.process.world.note_delivery(item[0])
            self.process.on_message(self, *item)


def connect(dialer, listener, latency_s, routes=None):
    out, back = routes or (Route(), Route())
    near, far = End(dialer, out, latency_s), End(listener, back, latency_s)
    near.other, far.other = far, near
    return near
