"""A rank's connection to its relay, and the rounds that run over it."""

import contextlib
import hashlib
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec
import numpy as np

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.forks import disown_in_children
from flodl_py._base.limits import Sizing
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address
from flodl_py._net.blocking import BlockingChannel
from flodl_py._net.process import this_process
from flodl_py._net.shared_memory import FdReceiver, Segment
from flodl_py._protocol import messages as m
from flodl_py._protocol import records
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.rank_round import RankRound, ResultBuffer
from flodl_py._reduce.dtypes import U8, Bytes
from flodl_py._reduce.packing import Packed
from flodl_py.errors import ConnectionLostError, FlodlError, ProtocolError


@dataclass
class Reply:
    outcome: records.Outcome
    result: Bytes | None = None  # good until the next call; None leaves the tensors alone
    order: tuple[int, ...] = ()  # whose payloads a gathered result holds
    spans: tuple[tuple[int, int, int], ...] | None = None  # who sent what, in an all-to-all


class Session(Protocol):
    rank: int
    last: records.Outcome

    def open(self) -> None: ...
    def run(
        self, call: records.Call, contribution: records.Contribution, source: Packed
    ) -> Reply: ...
    def subgroup(self, group_id: int, ranks: tuple[int, ...]) -> "Session": ...
    def sit_out(self, away: bool) -> None: ...
    def interrupt(self) -> None: ...
    def close(self, *, clean: bool) -> None: ...


def group_number(*key: object) -> int:
    """The same in every process, and never the world's."""
    digest = hashlib.blake2b(msgspec.msgpack.encode(key), digest_size=8).digest()
    return int.from_bytes(digest) >> 1 | 1


def closed_error() -> ConnectionLostError:
    return ConnectionLostError("This group is closed. Call flodl_py.connect() for a new one.")


class RelaySession:
    rank: int
    last: records.Outcome

    def __init__(
        self,
        relay: Address,
        salt: Salt,
        request: records.JoinRequest,
        *,
        share_memory: bool,
        subgroup: records.SubgroupRef | None = None,
    ) -> None:
        self._relay = relay
        self._salt = salt
        self._request = request
        self._subgroup = subgroup
        self._share_memory = share_memory
        self._channel = BlockingChannel(relay, Deadlines.from_environment())
        self._sizing = Sizing()
        self._result_buffer = ResultBuffer()
        self._fd_receiver: FdReceiver | None = None
        self._mapped: dict[bool, Segment] = {}  # the ring, and the result
        self._sent = 0  # direct messages
        self._proxy: subprocess.Popen[bytes] | None = None
        self._ended: records.Failure | None = None
        self._pid = os.getpid()
        disown_in_children(self)

    def open(self, waiting: Callable[[], None] | None = None) -> None:
        """Returns once this rank is a member of a run. `waiting` is called now and then before."""
        try:
            self._channel.connect(self._salt)
            if self._share_memory:
                with contextlib.suppress(OSError):
                    self._fd_receiver = FdReceiver()
            fd_receiver = self._fd_receiver.name if self._fd_receiver else None
            self._channel.send(m.Hello(self._request, fd_receiver, this_process(), self._subgroup))
            while not isinstance(message := self._channel.receive()[0], m.Admitted):
                if isinstance(message, m.Attached):
                    self._attach(message)
                elif not isinstance(message, m.Heartbeat):
                    raise unexpected(message)
                elif waiting:
                    waiting()
        except BaseException as error:
            self._end(error)
            raise
        self.rank, self._number, self.last = message.rank, message.session, message.last

    def subgroup(self, group_id: int, ranks: tuple[int, ...]) -> Session:
        """An open session for a subgroup. Its ranks must all give the same `group_id`."""
        if self._ended:
            raise self._ended.error()
        group_id = group_number(self.last.run, self.last.group, group_id)
        ref = records.SubgroupRef(self.last.run, self._number, group_id, ranks)
        session = RelaySession(
            self._relay, self._salt, self._request, share_memory=self._share_memory, subgroup=ref
        )
        session.open()
        return session

    def _attach(self, attached: m.Attached) -> None:
        if self._fd_receiver and attached.fd_sender:
            self._fd_receiver.accept_only(attached.fd_sender)
        elif self._fd_receiver:
            self._fd_receiver.close()
            self._fd_receiver = None
        if attached.needs_proxy:
            from flodl_py._client.heartbeat_proxy import start_heartbeat_proxy

            self._proxy = start_heartbeat_proxy(self._relay, self._salt, attached.session)

    def _map(self, key: int, *, is_ring: bool) -> Bytes:
        if self._fd_receiver is None:
            raise ProtocolError("The relay named shared memory, but none was asked for.")
        if is_ring not in self._mapped or self._mapped[is_ring].key != key:
            self._mapped[is_ring] = self._fd_receiver.receive(key)
        return self._mapped[is_ring].array

    def _map_fold(self, add: m.Add) -> Bytes:
        return self._map(add.segment, is_ring=bool(add.turn.slot_bytes))

    def run(self, call: records.Call, contribution: records.Contribution, source: Packed) -> Reply:
        if self._ended:
            raise self._ended.error()
        channel = self._channel
        eager = self._fd_receiver is None or source.layout.nbytes <= self._sizing.eager_bytes
        offer = m.Offer(self.last.group, call, contribution, eager)
        rank_round = RankRound(offer, source, self._result_buffer, self._sizing, self._map_fold)
        try:
            while rank_round.end is None:
                for message, payload in rank_round.outgoing():
                    channel.send(message, payload)
                rank_round.receive(*channel.receive())
            if isinstance(end := rank_round.end, m.Done):
                self.last = end.outcome
                return Reply(self.last, self._result(end), end.order, end.spans)
        except BaseException as error:  # KeyboardInterrupt too: a frame may be half sent
            self._end(error)
            raise
        first, self.last = contribution.number, end.last
        raise records.MissedRoundsError(
            f"Rounds {first} to {self.last.number} ran without this rank."
        )

    def _result(self, done: m.Done) -> Bytes | None:
        if not done.nbytes:
            return None
        if done.segment is None:
            return self._result_buffer.array[: done.nbytes]
        return self._map(done.segment, is_ring=False)[done.offset : done.offset + done.nbytes]

    def send_direct(self, payload: Bytes) -> None:
        """To the other rank of a subgroup of two. Returns once that has it."""
        assert self._subgroup
        self._sent += 1
        message = m.Direct(self.last.group, self._sent, sum(self._subgroup.ranks) - self.rank)
        self._ask(message, payload, m.Taken)

    def receive_direct(self) -> Bytes:
        payload = self._ask(m.Listen(), None, m.Direct)
        return np.empty(0, U8) if payload is None else payload

    def _ask(self, message: m.Message, payload: Bytes | None, kind: type) -> Bytes | None:
        if self._ended:
            raise self._ended.error()
        try:
            self._channel.send(message, payload)
            while isinstance((answer := self._channel.receive())[0], m.Heartbeat):
                pass
            if isinstance(answer[0], kind):
                return answer[1]
            if not isinstance(answer[0], m.PeerGone):
                raise unexpected(answer[0])
        except BaseException as error:
            self._end(error)
            raise
        raise answer[0].failure.error()

    def sit_out(self, away: bool) -> None:
        if self._ended:
            raise self._ended.error()
        try:
            self._channel.send(m.SitOut(self.last.group, self._number, away))
        except BaseException as error:
            self._end(error)
            raise

    def interrupt(self) -> None:
        if os.getpid() == self._pid:
            self._channel.socket.interrupt()

    def close(self, *, clean: bool) -> None:
        if not self._ended and hasattr(self, "rank") and os.getpid() == self._pid:
            self._channel.send_last(m.Leave(clean))
        self._end(closed_error())

    def disown(self) -> None:
        self._proxy = None
        self._end(ConnectionLostError("This group belongs to the process that forked this one."))

    def _end(self, error: BaseException) -> None:
        if not isinstance(error, FlodlError):
            error = ConnectionLostError(
                f"This rank left the run when {type(error).__name__} interrupted a round. "
                "Call flodl_py.connect() again."
            )
        self._ended = self._ended or records.Failure.of(error)
        self._channel.socket.close()
        if self._fd_receiver:
            self._fd_receiver.close()
        if self._proxy and os.getpid() == self._pid:
            self._proxy.kill()
            self._proxy.wait()
        self._proxy = None
        self._mapped = {}
        self._result_buffer = ResultBuffer()
