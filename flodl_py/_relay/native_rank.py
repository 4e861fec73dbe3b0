"""A native rank's connection: its shared memory, and who keeps an eye on its process."""

from flodl_py._net.connection import Connection
from flodl_py._net.driver import Driver
from flodl_py._net.process import find_process, state_of
from flodl_py._net.shared_memory import FdSender, Segment
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.messages import Attached, Heartbeat, Hello, Leave
from flodl_py._protocol.parsing import Parser
from flodl_py._relay.machine import Relay


class NativeRank:
    def __init__(self, connection: Connection, hello: Hello, relay: Relay, driver: Driver) -> None:
        self._connection = connection
        self.send = connection.send
        self._relay = relay
        self._driver = driver
        self._fd_sender: FdSender | None = None
        self._process = find_process(hello.process)
        if hello.fd_receiver is not None:
            try:
                fd_sender = self._fd_sender = FdSender(hello.fd_receiver)
                connection.on_closed.append(lambda _: fd_sender.close())
            except OSError as error:
                relay.memory.notice(error)
        connection.linger_s = None  # a stopped rank must still find out why, whenever it wakes
        can_map, now = self._fd_sender is not None, driver.now()
        if hello.subgroup:  # its first connection is the one that is watched
            session = self._session = relay.attach_subgroup(self, hello.subgroup, can_map, now)
        else:
            session = self._session = relay.attach(self, hello.request, can_map, now)
            relay.monitor.watch(session, self._process is not None, now)
        driver.watch(connection, self)
        sender = self._fd_sender.name if self._fd_sender else None
        connection.send(
            Attached(session.number, sender, needs_proxy=not (self._process or hello.subgroup))
        )
        driver.flush()

    def share(self, segment: Segment) -> None:
        assert self._fd_sender
        try:
            self._fd_sender.send(segment)
        except OSError:
            self._connection.abort("its socket for shared memory closed")

    def close(self) -> None:
        self._connection.close()

    def check(self, now: float) -> None:
        state = state_of(self._process) if self._process else None
        if state == "running":
            self._relay.heard(self, now)
        elif state == "dead":  # though a child that it forked still holds the socket
            self._connection.abort("its process ended")

    def serve_proxy(self, proxy: Connection) -> Parser[None]:
        """Take a helper's word for a process that cannot be seen from here."""
        relay, driver = self._relay, self._driver
        relay.monitor.watch(self._session, True, driver.now())
        # Losing the helper alone says nothing about the rank.
        proxy.on_closed.append(lambda _: relay.monitor.watch(self._session, False, driver.now()))
        self._connection.on_closed.append(proxy.abort)
        while True:
            message, _ = yield from proxy.receive()
            match message:
                case Heartbeat():
                    relay.heard(self, driver.now())
                case Leave():
                    self._connection.abort("its process ended")
                case _:
                    raise unexpected(message)
