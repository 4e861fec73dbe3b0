"""The real controller and relay machines, under adapters that run in virtual time."""

import errno
import math

import numpy as np

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import Sizing
from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.machine import Arrival, Controller
from flodl_py._controller.snapshot import SaveSnapshot
from flodl_py._net.shared_memory import Segment
from flodl_py._protocol.actions import Close, Log, Send
from flodl_py._protocol.messages import Done, Greet, Hello, Result, Start
from flodl_py._relay.machine import Relay
from flodl_py._relay.peers import Dial
from flodl_py._relay.session import ShareSegment
from flodl_py.errors import ConnectionLostError
from tests.simulation.network import Process, connect

SIZING = Sizing(
    block_bytes=32,
    queue_blocks=2,
    eager_bytes=16,
    ring_bytes=96,
    lead_bytes=96,
    chunk_bytes=32,
    min_chunk_bytes=16,
    stripe_bytes=16,
    host_window_bytes=64,
    total_window_bytes=128,
    probe_bytes=8,
    probe_pieces=2,
    brief_bytes=16,
    fan_out=2,
)
DEADLINES = Deadlines(heartbeat_s=1.0, redial_s=2.0, probe_s=0.01, late_notice_s=2.0)
HOST_LATENCY_S = 0.004
LOOPBACK_LATENCY_S = 0.001


class Daemon(Process):
    def __init__(self, world):
        super().__init__(world)
        self.fuse = math.inf  # it is killed after this many more actions, even within a broadcast
        self._tick_due = math.inf

    def on_message(self, end, message, payload):
        self.machine.heard(end, self.world.clock.now)
        self.machine.receive(end, message, payload, self.world.clock.now)
        self.flush()

    def on_close(self, end):
        self.machine.closed(end, "its connection closed", self.world.clock.now)
        self.flush()

    def tick(self, due):
        if due == self._tick_due:
            self._tick_due = math.inf
            self.before_tick()
            self.machine.tick(self.world.clock.now)
            self.flush()

    def before_tick(self):
        pass

    def flush(self):
        outbox = self.machine.outbox
        while outbox:
            self.fuse -= 1
            if self.fuse < 0:
                self.kill()
                return
            self.perform(outbox.popleft())
        if self.machine.deadline < self._tick_due:
            due = self._tick_due = self.machine.deadline
            self.world.clock.at(due, self.run, self.tick, due)

    def perform(self, action):
        match action:
            case Send(peer, message, payload):
                # Encryption copies a payload at once, but a signed frame only refers to it.
                if payload is not None:
                    copy = payload.copy()
                    payload = (payload, copy) if isinstance(message, Result) else copy
                peer.send(message, payload)
            case Close(peer):
                peer.close()
            case Log(_, name, fields):
                self.world.reach(name, fields.get("why"))
            case SaveSnapshot(snapshot):
                self.world.disk = snapshot
            case ShareSegment(peer, segment):
                peer.other.process.fd_receiver[segment.key] = segment


class ControllerProcess(Daemon):
    def __init__(self, world):
        super().__init__(world)
        config = ControllerConfig(
            len(world.slots), world.max_wait_s, DEADLINES, world.sizing, world.route
        )
        self.machine = Controller(
            config,
            world.disk,
            world.clock.now,
            lambda: world.new_id("run"),
            lambda end: Arrival(0.0, end.other.process.host.is_local),
        )
        self.flush()

    def perform(self, action):
        if isinstance(getattr(action, "message", None), Start):
            self.world.on_plan(action.message.plan)
        super().perform(action)

    def kill(self, *, silently=False):
        super().kill(silently=silently)
        self.world.on_death(self)


class _FillingSegment(Segment):
    def reserve(self, start, stop):
        if stop > SIZING.block_bytes:
            raise OSError(errno.ENOSPC, "filled up in mid-round")


class RelayProcess(Daemon):
    def __init__(self, world, host):
        super().__init__(world)
        self.host = host
        self._dialing = False
        self.machine = Relay(
            world.new_id("host"),
            host.name,
            DEADLINES,
            world.sizing,
            self._create_shared,
            world.clock.now,
        )
        self._dial()
        self.flush()

    def _create_shared(self, nbytes):
        kind = _FillingSegment if self.host.small_shm else Segment
        return kind(np.full(nbytes, 0xEE, np.uint8), self.world.new_id("segment"))

    def on_message(self, end, message, payload):
        if isinstance(message, Greet):
            self.machine.peers.attach(end, message.host, self.world.clock.now)
            self.flush()
            return
        if not isinstance(message, Hello):
            super().on_message(end, message, payload)
            return
        now, can_map = self.world.clock.now, end.other.process.slot.shares_memory
        if message.subgroup is None:
            session = self.machine.attach(end, message.request, can_map, now)
            self.machine.monitor.watch(session, True, now)
        else:
            try:
                self.machine.attach_subgroup(end, message.subgroup, can_map, now)
            except ConnectionLostError:
                end.close()
        self.flush()

    def on_close(self, end):
        super().on_close(end)
        self._dial()

    def perform(self, action):
        if isinstance(action, Dial):
            self.later(3 * HOST_LATENCY_S, self._peer_answered, action)
            return
        if type(action) is Send and type(action.message) is Done:
            self.world.on_done(action.message)
        super().perform(action)

    def _peer_answered(self, order):
        ours, theirs, now = self.host, self.world.hosts[int(order.address)], self.world.clock.now
        routes = self.world.routes_between(ours, theirs)
        is_there = theirs.relay.alive and theirs.relay.machine.host == order.host
        is_open = all(route.up_at <= now for route in routes) and not theirs.relay.frozen
        if is_there and is_open and "walled in" not in (ours.reach, theirs.reach):
            end = connect(self, theirs.relay, HOST_LATENCY_S, routes)
            end.send(Greet(self.machine.host, order.host))
            self.machine.peers.attach(end, order.host, now)
        self.machine.peers.back_off(order.host, now)
        self.flush()

    def before_tick(self):
        for session in self.machine.sessions.values():
            if not session.peer.other.process.frozen:
                self.machine.heard(session.peer, self.world.clock.now)
        self._dial()

    def _dial(self):
        if not self._dialing and self.machine.uplink.wants_dial(self.world.clock.now):
            self._dialing = True
            self.later(3 * HOST_LATENCY_S, self._answered)

    def _answered(self):
        controller, now = self.world.controller, self.world.clock.now
        reachable = all(route.up_at <= now for route in self.host.routes)
        wanted = self.machine.uplink.wants_dial(now)
        if wanted and not (reachable and controller.alive and not controller.frozen):
            self.later(0.5, self._answered)
            return
        self._dialing = False
        if wanted:
            if self.machine.uplink.peer is not None:
                self.world.reach("silent link replaced")
            end = connect(self, controller, HOST_LATENCY_S, self.host.routes)
            self.machine.link(end, None if self.host.reach == "dials" else self.host.name, now)
            self.flush()

    def kill(self, *, silently=False):
        super().kill(silently=silently)
        self.world.on_death(self)
