"""Two ranks that pass direct messages beside their rounds. Each must arrive once, and in order."""

import numpy as np

from flodl_py._protocol import messages as m
from flodl_py._protocol.records import JoinRequest, SubgroupRef
from tests.simulation.daemons import LOOPBACK_LATENCY_S
from tests.simulation.network import connect


class PairEnd:
    def __init__(self, pair, process, ref):
        self.is_over = False
        self._pair, self._process, self._ref = pair, process, ref
        self._world = process.world
        self._count = 0
        self._link = None

    @property
    def has_ended(self):
        return self.is_over or not self._process.alive

    @property
    def _other(self):
        return self._pair.receiver if self is self._pair.sender else self._pair.sender

    def open(self):
        if not self._other._process.alive:  # its successor, of the same rank, would never come
            self.is_over = True
            return
        self._link = connect(self._process, self._process.slot.host.relay, LOOPBACK_LATENCY_S)
        self._process.pair_ends[self._link] = self
        self._link.send(m.Hello(JoinRequest(self._process.rank), subgroup=self._ref))

    def on_message(self, message, payload):
        world, pair = self._world, self._pair
        if isinstance(message, m.Heartbeat):
            return
        if isinstance(message, m.PeerGone | m.Refused):
            assert self._other.has_ended or not world.gentle, "a pair was ended for nothing"
            is_undelivered = self._count >= pair.receiver._count
            assert is_undelivered or not world.gentle, "a send failed though it had arrived"
            world.reach("a pair ends", type(message).__name__)
            self._leave()
            return
        if isinstance(message, m.Direct | m.Taken):
            self._count += 1
            assert message.number == self._count, "a message was lost, or came twice"
        if isinstance(message, m.Direct):
            assert payload.tobytes() == b"%d" % self._count
            if world.random.random() < 0.1:
                self._leave()
                return
        if isinstance(message, m.Taken):
            assert pair.listened >= self._count, "a send ended before anyone listened"
            world.on_message_taken()
        self._process.later(2 * world.random.random() * (world.think_s + 0.02), self._go_on)

    def _go_on(self):
        if self is self._pair.receiver:
            self._pair.listened += 1
            self._link.send(m.Listen())
        else:
            number, to = self._count + 1, sum(self._ref.ranks) - self._process.rank
            self._link.send(m.Direct(0, number, to), np.frombuffer(b"%d" % number, np.uint8))

    def _leave(self):
        self.is_over = True
        self._link.send(m.Leave())
        self._link.close()


class Pair:
    def __init__(self, world, processes):
        self.listened = 0
        group, ranks = world.new_id("segment"), tuple(sorted(each.rank for each in processes))
        self.sender, self.receiver = ends = [
            PairEnd(self, each, SubgroupRef(each.last.run, each.session, group, ranks))
            for each in processes
        ]
        for process, end in zip(processes, ends, strict=True):
            process.later(0.05 * world.random.random(), end.open)

    @property
    def has_ended(self):
        """Both ends have: one that waits for a rank that is gone must be told."""
        return self.sender.has_ended and self.receiver.has_ended
