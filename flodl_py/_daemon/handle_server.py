"""The keeper's end of the lifelines."""

import asyncio
import contextlib
import socket

import msgspec

from flodl_py._rendezvous.daemon_spec import Notice, is_same_user


class Doorman:
    def __init__(self, door: socket.socket) -> None:
        """The rank that started this process is waiting at `door` already."""
        self._loop = asyncio.get_running_loop()
        self.all_gone: asyncio.Future[None] = self._loop.create_future()
        self._door = door
        self._lifelines: set[socket.socket] = set()
        self._notice = b""
        door.setblocking(False)
        self._loop.add_reader(door, self._accept)

    def tell(self, notice: Notice) -> None:
        """Every rank that is here, and each that comes."""
        self._notice = msgspec.json.encode(notice)
        for lifeline in self._lifelines:
            self._send(lifeline)
        if not self.all_gone.done():
            self._accept()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            while True:
                lifeline, _ = self._door.accept()
                if not is_same_user(lifeline):
                    lifeline.close()
                    continue
                self._lifelines.add(lifeline)
                self._loop.add_reader(lifeline, self._drop, lifeline)  # a rank never writes
                if self._notice:
                    self._send(lifeline)

    def _send(self, lifeline: socket.socket) -> None:
        with contextlib.suppress(OSError):  # that rank has died
            lifeline.send(self._notice)

    def _drop(self, lifeline: socket.socket) -> None:
        self._loop.remove_reader(lifeline)
        lifeline.close()
        self._lifelines.remove(lifeline)
        if not self._lifelines:
            # At once, so that a rank which comes now starts another keeper.
            self._loop.remove_reader(self._door)
            self._door.close()
            self.all_gone.set_result(None)
