"""The host daemon's end of its ranks' handles."""

import asyncio
import contextlib
import socket

import msgspec

from flodl_py._rendezvous.daemon_socket import is_same_user
from flodl_py._rendezvous.daemon_spec import Notice


class HandleServer:
    def __init__(self, listener: socket.socket) -> None:
        """The rank that started this process is waiting at `listener` already."""
        self._loop = asyncio.get_running_loop()
        self.all_gone: asyncio.Future[None] = self._loop.create_future()
        self._listener = listener
        self._handles: set[socket.socket] = set()
        self._notice = b""
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept)

    def tell(self, notice: Notice) -> None:
        """Every rank that is here, and each that comes."""
        self._notice = msgspec.json.encode(notice) + b"\n"
        for handle in self._handles:
            self._send(handle)
        if not self.all_gone.done():
            self._accept()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            while True:
                handle, _ = self._listener.accept()
                if not is_same_user(handle):
                    handle.close()
                    continue
                self._handles.add(handle)
                self._loop.add_reader(handle, self._drop, handle)  # a rank never writes
                if self._notice:
                    self._send(handle)

    def _send(self, handle: socket.socket) -> None:
        with contextlib.suppress(OSError):  # that rank has died
            handle.send(self._notice)

    def _drop(self, handle: socket.socket) -> None:
        self._loop.remove_reader(handle)
        handle.close()
        self._handles.remove(handle)
        if not self._handles:
            # At once, so that a rank which comes now starts another host daemon.
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self.all_gone.set_result(None)
