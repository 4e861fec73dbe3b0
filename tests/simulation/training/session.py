"""A training rank's connection to its relay. Its rounds go through the client's own `RankRound`."""

import numpy as np
from msgspec.structs import replace

from flodl_py._client.session import group_number
from flodl_py._protocol import messages as m
from flodl_py._protocol.rank_round import RankRound, ResultBuffer
from flodl_py._protocol.records import WORLD, Call, MissedRoundsError, SubgroupRef
from flodl_py._reduce.layout import encode_schema, layout_of
from flodl_py._reduce.packing import Packed
from flodl_py.errors import ConnectionLostError
from tests.simulation.daemons import LOOPBACK_LATENCY_S
from tests.simulation.network import connect
from tests.simulation.training.tasks import Future


class Session:
    def __init__(self, process, request, subgroup=None):
        self.link = connect(process, process.slot.host.relay, LOOPBACK_LATENCY_S)
        self.answer = Future()  # to what it sent last
        self._process = process
        self._buffer = ResultBuffer()
        self._round = self._ended = None
        self._request = request
        self.link.send(m.Hello(request, subgroup=subgroup))
        process.sessions[self.link] = self

    def pair(self, ranks, after):
        if self._ended:
            raise self._ended
        ref = SubgroupRef(self.last.run, self._number, group_number(after, ranks), ranks)
        return Session(self._process, self._request, ref)

    async def admitted(self):
        admitted = await self.answer
        self.rank, self.last, self._number = admitted.rank, admitted.last, admitted.session

    async def run(self, action):
        if self._ended:
            raise self._ended
        sizing, fd_receiver = self._process.world.sizing, self._process.fd_receiver
        schema = encode_schema((array.dtype.name, array.shape) for array in action.arrays)
        key, contents = action.feedback
        call = Call(action.op, schema, action.wire, action.root, key, contents=contents)
        call = replace(call, always_rounds=action.always_rounds)
        own = replace(action.contribution(self.rank), number=self.last.number + 1)
        packed = Packed(list(action.arrays), layout_of(schema))
        eager = not self._process.slot.shares_memory or packed.layout.nbytes <= sizing.eager_bytes
        offer, self.answer = m.Offer(self.last.group, call, own, eager), Future()
        self._round = RankRound(
            offer, packed, self._buffer, sizing, lambda add: fd_receiver[add.segment].array
        )
        self._send()
        end = await self.answer
        if isinstance(end, m.Missed):
            self.last = end.last
            raise MissedRoundsError("Rounds ran without this rank.")
        self.last = end.outcome
        if end.outcome.failure:
            raise end.outcome.failure.error()
        if end.nbytes:
            memory = self._buffer if end.segment is None else fd_receiver[end.segment]
            packed.write(memory.array[end.offset * bool(end.segment) :][: end.nbytes])
        return end.outcome

    def sit_out(self, away):
        self.link.send(m.SitOut(WORLD, self._number, away))

    def receive(self, message, payload):
        if isinstance(message, m.Refused):
            self.end(message.failure.error())
        elif isinstance(message, m.Admitted):
            self.answer.settle(message)
        elif not isinstance(message, m.Heartbeat):
            self._round.receive(message, payload and payload[0])
            self._send()
            if self._round.end:
                self.answer.settle(self._round.end)

    def leave(self):
        if hasattr(self, "rank"):
            self.link.send(m.Leave())
        self.end(ConnectionLostError("This group is closed."))

    def end(self, error):
        self._ended = self._ended or error
        self.link.close()
        self.answer.settle(error=error)

    def _send(self):
        for message, payload in self._round.outgoing():
            self.link.send(message, None if payload is None else np.copy(payload))
