"""A rank's connection to its relay, and the rounds that run over it."""

import contextlib
import hashlib
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.forks import disown_in_children
from flodl_py._base.limits import Sizing
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address
from flodl_py._net.blocking import BlockingChannel
from flodl_py._net.process import this_process
from flodl_py._net.shared_memory import Mailbox, Segment
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.rank_round import Inbox, Turn
from flodl_py._protocol.records import Branch, Call, Claim, Failure, Outcome, Stake
from flodl_py._reduce.dtypes import Bytes
from flodl_py._reduce.packing import Packed
from flodl_py.errors import ConnectionLostError, FlodlError, ProtocolError


class MissedRoundsError(FlodlError):
    """Rounds went by while this rank sat out. The next one waits for it."""


@dataclass
class Reply:
    outcome: Outcome
    result: Bytes | None = None  # good until the next call; None leaves the tensors alone
    order: tuple[int, ...] = ()  # whose payloads a gathered result holds
    sizes: tuple[int, ...] = ()  # of those payloads, in an all-to-all


class Session(Protocol):
    rank: int
    last: Outcome

    def open(self) -> None: ...
    def run(self, call: Call, stake: Stake, source: Packed) -> Reply: ...
    def branch(self, group_id: int, ranks: tuple[int, ...]) -> "Session": ...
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
    last: Outcome

    def __init__(
        self,
        relay: Address,
        salt: Salt,
        claim: Claim,
        *,
        share_memory: bool,
        branch: Branch | None = None,
    ) -> None:
        self._relay = relay
        self._salt = salt
        self._claim = claim
        self._branch = branch
        self._share_memory = share_memory
        self._channel = BlockingChannel(relay, Deadlines.from_environment())
        self._sizing = Sizing()
        self._inbox = Inbox()
        self._mailbox: Mailbox | None = None
        self._mapped: dict[bool, Segment] = {}  # the ring, which is writable, and the result
        self._voucher: subprocess.Popen[bytes] | None = None
        self._ended: Failure | None = None
        self._pid = os.getpid()
        disown_in_children(self)

    def open(self, waiting: Callable[[], None] | None = None) -> None:
        """Returns once this rank is a member of a run. `waiting` is called now and then before."""
        try:
            self._channel.connect(self._salt)
            if self._share_memory:
                with contextlib.suppress(OSError):
                    self._mailbox = Mailbox()
            mailbox = self._mailbox.name if self._mailbox else None
            self._channel.send(m.Hello(self._claim, mailbox, this_process(), self._branch))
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
        self.rank, self._seat, self.last = message.rank, message.seat, message.last

    def branch(self, group_id: int, ranks: tuple[int, ...]) -> Session:
        """An open session for a subgroup. Its ranks must all give the same `group_id`."""
        if self._ended:
            raise self._ended.error()
        group_id = group_number(self.last.run, self.last.group, group_id)
        branch = Branch(self.last.run, self._seat, group_id, ranks)
        session = RelaySession(
            self._relay, self._salt, self._claim, share_memory=self._share_memory, branch=branch
        )
        session.open()
        return session

    def _attach(self, attached: m.Attached) -> None:
        if self._mailbox and attached.courier:
            self._mailbox.accept_only(attached.courier)
        elif self._mailbox:
            self._mailbox.close()
            self._mailbox = None
        if attached.needs_voucher:
            from flodl_py._client.heartbeat_proxy import start_voucher

            self._voucher = start_voucher(self._relay, self._salt, attached.seat)

    def _map(self, key: int, *, writable: bool = True) -> Bytes:
        if self._mailbox is None:
            raise ProtocolError("The relay named shared memory, but none was asked for.")
        if writable not in self._mapped or self._mapped[writable].key != key:
            self._mapped[writable] = self._mailbox.collect(key, writable=writable)
        return self._mapped[writable].array

    def run(self, call: Call, stake: Stake, source: Packed) -> Reply:
        if self._ended:
            raise self._ended.error()
        channel = self._channel
        eager = self._mailbox is None or source.layout.nbytes <= self._sizing.eager_bytes
        offer = m.Offer(self.last.group, call, stake, eager)
        turn = Turn(offer, source, self._inbox, self._sizing, self._map)
        try:
            while turn.end is None:
                for message, payload in turn.outgoing():
                    channel.send(message, payload)
                turn.receive(*channel.receive())
            if isinstance(turn.end, m.Done):
                self.last = turn.end.outcome
                return Reply(self.last, self._result(turn.end), turn.end.order, turn.end.sizes)
        except BaseException as error:  # KeyboardInterrupt too: a frame may be half sent
            self._end(error)
            raise
        first, self.last = stake.number, turn.end.last
        raise MissedRoundsError(f"Rounds {first} to {self.last.number} ran without this rank.")

    def _result(self, done: m.Done) -> Bytes | None:
        if not done.nbytes:
            return None
        if done.segment is None:
            return self._inbox.array[: done.nbytes]
        return self._map(done.segment, writable=False)[done.offset : done.offset + done.nbytes]

    def sit_out(self, away: bool) -> None:
        if self._ended:
            raise self._ended.error()
        try:
            self._channel.send(m.SitOut(self.last.group, self._seat, away))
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
        self._voucher = None
        self._end(ConnectionLostError("This group belongs to the process that forked this one."))

    def _end(self, error: BaseException) -> None:
        if not isinstance(error, FlodlError):
            error = ConnectionLostError(
                f"This rank left the run when {type(error).__name__} interrupted a round. "
                "Call flodl_py.connect() again."
            )
        self._ended = self._ended or Failure.of(error)
        self._channel.socket.close()
        if self._mailbox:
            self._mailbox.close()
        if self._voucher and os.getpid() == self._pid:
            self._voucher.kill()
            self._voucher.wait()
        self._voucher = None
        self._mapped = {}
        self._inbox = Inbox()
