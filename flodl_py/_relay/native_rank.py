"""A native rank's connection: its shared memory, and who keeps an eye on its process."""

from flodl_py._net.connection import Connection
from flodl_py._net.driver import Driver
from flodl_py._net.process import find_process, state_of
from flodl_py._net.shared_memory import Courier, Segment
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.messages import Attached, Heartbeat, Hello, Leave, Message
from flodl_py._protocol.parsing import Parser
from flodl_py._reduce.dtypes import Bytes
from flodl_py._relay.machine import Relay


class NativeRank:
    def __init__(self, connection: Connection, hello: Hello, relay: Relay, driver: Driver) -> None:
        self._connection = connection
        self._relay = relay
        self._driver = driver
        self._courier: Courier | None = None
        self._process = find_process(hello.process)
        if hello.mailbox is not None:
            try:
                courier = self._courier = Courier(hello.mailbox)
                connection.on_closed.append(lambda _: courier.close())
            except OSError as error:
                relay.memory.notice(error)
        connection.linger_s = None  # a stopped rank must still find out why, whenever it wakes
        can_map, now = self._courier is not None, driver.now()
        if hello.branch:  # its first connection is the one that is watched
            seat = self._seat = relay.attach_branch(self, hello.branch, can_map, now)
        else:
            seat = self._seat = relay.attach(self, hello.claim, can_map, now)
            relay.watch(seat, self._process is not None, now)
        driver.watch(connection, self)
        sender = self._courier.name if self._courier else None
        connection.send(
            Attached(seat.number, sender, needs_voucher=not (self._process or hello.branch))
        )
        driver.flush()

    def send(self, message: Message, payload: Bytes | None = None) -> None:
        self._connection.send(message, payload)

    def share(self, segment: Segment) -> None:
        assert self._courier
        try:
            self._courier.deliver(segment)
        except OSError:
            self._connection.abort("its mailbox for shared memory closed")

    def close(self) -> None:
        self._connection.close()

    def check(self, now: float) -> None:
        state = state_of(self._process) if self._process else None
        if state == "running":
            self._relay.heard(self, now)
        elif state == "dead":  # though a child that it forked still holds the socket
            self._connection.abort("its process ended")

    def serve_voucher(self, voucher: Connection) -> Parser[None]:
        """Take a helper's word for a process that cannot be seen from here."""
        assert voucher.framing
        relay, driver = self._relay, self._driver
        relay.watch(self._seat, True, driver.now())
        # Losing the helper alone says nothing about the rank.
        voucher.on_closed.append(lambda _: relay.watch(self._seat, False, driver.now()))
        self._connection.on_closed.append(voucher.abort)
        while True:
            message, _ = yield from voucher.framing.read()
            match message:
                case Heartbeat():
                    relay.heard(self, driver.now())
                case Leave():
                    self._connection.abort("its process ended")
                case _:
                    raise unexpected(message)
