"""Serves a rank that speaks flodl's protocol, by playing a native rank on its behalf.

That protocol proves the salt only at a frame's end, so a frame is held whole, and the relay's
state machine hears nothing of it until it verifies.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import psutil

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import Sizing
from flodl_py._base.salt import Salt
from flodl_py._net.connection import Connection
from flodl_py._net.driver import Driver
from flodl_py._net.handshake_limiter import HandshakeLimiter
from flodl_py._net.process import owner_of_socket, state_of
from flodl_py._net.shared_memory import Segment
from flodl_py._protocol import flodl_frames as frames
from flodl_py._protocol.messages import Admitted, Done, Leave, Message, Missed, Refused
from flodl_py._protocol.parsing import Buffer, Parser, read
from flodl_py._protocol.rank_round import RankRound, ResultBuffer
from flodl_py._protocol.records import JoinRequest
from flodl_py._reduce.dtypes import Array, Bytes
from flodl_py._relay.flodl_round import FlodlRound
from flodl_py._relay.machine import Relay
from flodl_py.errors import ConfigError, DeadlineError, FlodlError, ProtocolError

# About what the Python objects cost that describe a tensor.
_TENSOR_BYTES = 512
_DIMENSION_BYTES = 48


@dataclass
class FlodlService:
    """What a relay's flodl ranks share."""

    relay: Relay
    driver: Driver
    salt: Salt
    deadlines: Deadlines
    limiter: HandshakeLimiter  # holds them until a first frame verifies
    unverified_room: int  # bytes that such first frames may still take


class FlodlRank:
    def __init__(self, connection: Connection, service: FlodlService) -> None:
        self._connection = connection
        self._service = service
        self.rank: int | None = None  # once it has had a round
        self.last_ranks: tuple[int, ...] = ()
        self._attached = False
        self._process: asyncio.Future[psutil.Process | None] | None = None
        self._charged = 0
        self._last_number: int | None = None  # known once it is admitted
        self._round: FlodlRound | None = None
        self._rank_round: RankRound | None = None
        self._reply: Iterator[Buffer] | None = None
        self._result_buffer = ResultBuffer()
        self._segment: Segment | None = None
        self._mid_frame = False
        self._moved_at = service.driver.now()

    def handshake(self) -> Parser[None]:
        self._version, rank, size = frames.HELLO.unpack((yield from read(frames.HELLO.size)))
        relay = self._service.relay
        if not self._connection.loopback:
            raise ProtocolError("flodl's rank protocol is served on loopback only.")
        if self._version not in frames.VERSIONS:
            raise ProtocolError(f"Expected flodl protocol 2 or 3, but got {self._version}.")
        frames.check_rank(rank, size)
        if relay.welcome and relay.welcome.world_size != size:
            raise ConfigError(f"The world size is {relay.welcome.world_size}, not {size}.")
        if any(rank in (session.rank, session.request.rank) for session in relay.sessions.values()):
            raise ConfigError(f"Rank {rank} is already taken.")
        self._request = JoinRequest(rank, world_size=size)
        self._connection.on_bytes = self._moved
        self._connection.on_drained = self._write_reply
        self._connection.on_closed.append(self._closed)
        self._connection.write(frames.ACK_MAGIC + frames.U32.pack(self._version))

    def serve(self) -> Parser[None]:
        while True:
            first = yield from read(1)
            if self._round or self._reply:
                raise ProtocolError("A frame began before the last one was answered.")
            self._mid_frame = True
            (length,) = frames.U32.unpack(bytes(first) + (yield from read(frames.U32.size - 1)))
            salt = self._service.salt
            self._round = FlodlRound(
                *(yield from frames.read_frame(length, salt, self._version, self._read_tensor))
            )
            self._mid_frame = False
            if not self._attached and not self._connection.closed:
                self._attach()
            self._offer()

    def _read_tensor(
        self, _: int, head: frames.TensorHead, body: frames.FrameBody
    ) -> Parser[Array]:
        self._require_room(head.nbytes)
        data = np.empty(head.nbytes, np.uint8)
        for start in range(0, head.nbytes, frames.PIECE_BYTES):
            piece = data[start : start + frames.PIECE_BYTES]
            # Charged as pages are touched, so a length alone takes nobody's room.
            self._charge(len(piece))
            yield from body.fill(piece)
        self._charge(_TENSOR_BYTES + _DIMENSION_BYTES * len(head.shape))
        return data.view(head.dtype)

    def _require_room(self, nbytes: int) -> None:
        if not self._attached and nbytes > self._service.unverified_room:
            raise ProtocolError(
                f"A first frame needs {nbytes} more bytes, but unverified frames may take only "
                f"{self._service.unverified_room} more. Begin with a smaller frame."
            )

    def _charge(self, nbytes: int) -> None:
        if not self._attached and not self._connection.closed:
            self._require_room(nbytes)
            self._service.unverified_room -= nbytes
            self._charged += nbytes

    def _refund(self) -> None:
        self._service.unverified_room += self._charged
        self._charged = 0

    def _attach(self) -> None:
        service = self._service
        self._attached = True
        self._refund()
        service.limiter.leave(self._connection)
        self._session = service.relay.attach(self, self._request, True, service.driver.now())
        service.driver.flush()
        # It sends no heartbeats and no process id, so its socket is looked up, off the loop.
        ends = (self._connection.address, self._connection.local_address)
        self._process = asyncio.get_running_loop().run_in_executor(None, owner_of_socket, *ends)

    def _offer(self) -> None:
        if self._round and self._last_number is not None:
            offer = self._round.offer(self._last_number + 1)
            self._rank_round = RankRound(offer, self._round.source, self._result_buffer, Sizing())
            self._pass_on()

    def _pass_on(self) -> None:
        for message, payload in self._rank_round.outgoing() if self._rank_round else ():
            self._service.driver.receive(self, message, payload)

    def send(self, message: Message, payload: Bytes | None = None) -> None:
        # Through the loop, so that a large frame is folded between other work.
        asyncio.get_running_loop().call_soon(self._receive, message, payload)

    def share(self, segment: Segment) -> None:
        self._segment = segment

    def close(self) -> None:
        asyncio.get_running_loop().call_soon(self._connection.close)

    def _receive(self, message: Message, payload: Bytes | None) -> None:
        if self._connection.closed:
            return
        try:
            match message:
                case Admitted(last=last) | Missed(last=last):
                    self._last_number = last.number
                    self._offer()
                case Done():
                    self._finish(message)
                case Refused(failure):
                    raise failure.error()
                case _ if self._rank_round:
                    self._rank_round.receive(message, payload)
                    self._pass_on()
        except FlodlError as error:  # the protocol cannot carry it, so the log must
            self._connection.refuse(error)

    def _finish(self, done: Done) -> None:
        assert self._round
        if done.outcome.failure:
            raise done.outcome.failure.error()
        result = (self._segment if self._segment and done.segment else self._result_buffer).array
        self._reply = self._round.reply(
            result if done.nbytes else None, done.outcome.mass, self._version, self._service.salt
        )
        self._last_number = done.outcome.number
        self.rank, self.last_ranks = self._session.rank, done.outcome.ranks
        self._round = self._rank_round = None
        self._write_reply()

    def _write_reply(self) -> None:
        if self._reply is None or self._connection.closed or self._connection.congested:
            return
        self._moved()
        pieces, size = [], 0
        for piece in self._reply:
            pieces.append(piece)
            size += len(piece)
            # The tag is short, so the last write always ends the reply in the same step.
            if size >= frames.PIECE_BYTES and len(piece) > frames.TAG_BYTES:
                asyncio.get_running_loop().call_soon(self._write_reply)
                break
        else:
            self._reply = None
        self._connection.write(*pieces)

    def _moved(self) -> None:
        self._moved_at = self._service.driver.now()

    def check(self, now: float) -> None:
        if self._process and self._process.done() and (process := self._process.result()):
            state = state_of(process)
            if state != "stopped" or self._session.lost_at is None:
                # A dead owner proves nothing: it may have been a forked child of the rank.
                self._service.relay.monitor.watch(self._session, state != "dead", now)
        limit_s = self._service.deadlines.write_s
        if (self._mid_frame or self._reply) and now - self._moved_at >= limit_s:
            self._connection.refuse(DeadlineError(f"A frame stood still for {limit_s:g} s."))

    def _closed(self, reason: str) -> None:
        self._refund()
        between_frames = not (
            self._mid_frame or self._round or self._reply or self._connection.error
        )
        self._round = self._rank_round = self._reply = self._segment = None
        if between_frames:
            self._service.driver.receive(self, Leave())
        else:
            self._service.driver.closed(self, reason)
