"""A rank that runs one round after another, through the client's own `RankRound`."""

import numpy as np

from flodl_py._protocol import messages as m
from flodl_py._protocol.rank_round import RankRound, ResultBuffer
from flodl_py._protocol.records import WORLD, Call, Contribution, JoinRequest
from flodl_py._reduce.layout import encode_schema
from flodl_py._reduce.packing import Packed
from tests.simulation.daemons import LOOPBACK_LATENCY_S, SIZING
from tests.simulation.network import Process, connect


class RankProcess(Process):
    def __init__(self, world, slot):
        super().__init__(world)
        self.slot = slot
        self.rank = slot.rank
        self.fd_receiver = {}
        self.last = None
        self.pair_ends = {}  # by connection
        self.next_whim = None  # "leave", "sit out" or "dawdle", at the end of this round
        self._result_buffer = ResultBuffer()
        self._follows = False  # it missed rounds, and takes no part until the next admit
        self._rank_round = None
        self._link = connect(self, slot.host.relay, LOOPBACK_LATENCY_S)
        self._link.send(m.Hello(JoinRequest(self.rank)))

    def on_message(self, end, message, payload):
        if end is not self._link:
            self.pair_ends[end].on_message(message, payload)
        elif isinstance(message, m.Refused):
            self.world.reach(f"rank raised {message.failure.kind}")
            self.world.on_error(self.rank, message.failure)
            self.kill()
        elif isinstance(message, m.Admitted):
            assert self.last is None
            self.last, self.session = message.last, message.session
            self._offer()
        elif not isinstance(message, m.Heartbeat):
            self._take(message, payload)

    def on_close(self, end):
        if end is self._link:
            self.world.reach("rank lost its relay")
            self.kill()

    def kill(self, *, silently=False):
        super().kill(silently=silently)
        self.world.on_death(self)

    def _offer(self):
        call, contribution, values = self.world.workload.offer(
            self.rank, self.last.number + 1, self.last.members
        )
        if self._follows:
            call, values = Call("admit", encode_schema([("float32", (0,))])), values[:0]
            contribution = Contribution(contribution.number, follows=True)
        eager = not self.slot.shares_memory or values.nbytes <= SIZING.eager_bytes
        offer = m.Offer(WORLD, call, contribution, eager)
        source = Packed.of([values])
        self._rank_round = RankRound(
            offer,
            source,
            self._result_buffer,
            SIZING,
            lambda add: self.fd_receiver[add.segment].array,
        )
        self._send()

    def _send(self):
        for message, payload in self._rank_round.outgoing():
            if isinstance(message, m.Block) and message.sweep:
                self.world.reach("payload sent again")
            self._link.send(message, payload)

    def _take(self, message, payload):
        if payload is not None:
            payload, as_signed = payload
            assert np.array_equal(payload, as_signed), "a buffer was reused while it was being sent"
        self._rank_round.receive(message, payload)
        self._send()
        if isinstance(message, m.Missed):
            assert message.last.number > self.last.number
            if self._follows and message.last.knocking:
                self.world.reach("follower left out")
            self._follows = self.slot.follows
            self._go_on(message.last)
        elif isinstance(message, m.Done):
            self._apply(message)

    def _apply(self, done):
        outcome = done.outcome
        assert (outcome.run, outcome.number) == (self.last.run, self.last.number + 1)
        assert outcome.includes(self.rank)
        result = None
        if done.nbytes:
            memory = self._result_buffer if done.segment is None else self.fd_receiver[done.segment]
            result = memory.array[done.offset * bool(done.segment) :][: done.nbytes].tobytes()
        workload = self.world.workload
        if outcome.attempt and (op := workload.op(outcome.number)) in (
            "all_to_all",
            "vote",
            "scatter",
        ):
            if op == "scatter":
                workload.check_slice(self.rank, outcome, result)
            else:
                went = workload.check_all_to_all(
                    self.rank, outcome, self.last.members, done.spans, result
                )
                self.world.reach(op, "with its blocks" if went else "alone")
            self.world.record(self, outcome, (), None)  # each rank's result is its own
        else:
            self.world.record(
                self, outcome, done.order, result and np.frombuffer(result, np.float32)
            )
        self._follows = False
        self._go_on(outcome)

    def _go_on(self, last):
        self.last, self._rank_round = last, None
        whim, self.next_whim = self.next_whim, None
        random = self.world.random
        if whim == "leave":
            self._link.send(m.Leave())
            self._link.close()
            self.kill()
            return
        if whim == "sit out":
            self._link.send(m.SitOut(WORLD, self.session))
        pause_s = {None: 0.0, "sit out": 0.8, "dawdle": 8.0}[whim]
        self.later(self.world.think_s + 0.01 * random.random() + pause_s, self._offer)
