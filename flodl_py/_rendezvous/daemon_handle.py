"""A rank's handle on its host daemon, which ends when every handle is closed or has died."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable, Iterator

import msgspec

from flodl_py._base.forks import disown_in_children
from flodl_py._protocol.records import Failure
from flodl_py._rendezvous.daemon_spec import DaemonPorts, Notice
from flodl_py.errors import FlodlError, ProtocolError

_MAX_NOTICE_BYTES = 1 << 16
_LAST_WORDS_S = 0.1  # they are sent before the relay stops, so only a thread has to wake
_VANISHED = Failure(
    "lost", "The process that held this host's relay has ended. See the log, and connect again."
)


def read_notice(sock: socket.socket) -> Notice:
    """An empty one if the host daemon has gone."""
    try:
        with sock.makefile("rb", buffering=0) as lines:  # unbuffered, so the next one stays unread
            data = lines.readline(_MAX_NOTICE_BYTES)
    except ConnectionError:
        return Notice()
    try:
        return msgspec.json.decode(data, type=Notice) if data else Notice()
    except msgspec.DecodeError as error:
        raise ProtocolError(
            f"The process that holds this host's relay sent something unreadable: {error}. Give "
            "all ranks the same version of flodl-py."
        ) from None


class DaemonHandle:
    def __init__(self, sock: socket.socket, ready: DaemonPorts) -> None:
        self.ready = ready
        self._socket = sock
        self._failure = _VANISHED
        self._ended = threading.Event()
        self._interrupts: list[Callable[[], None]] = []
        self._thread = threading.Thread(target=self._watch, name="flodl daemon handle", daemon=True)
        disown_in_children(self)
        self._thread.start()

    @property
    def holds(self) -> bool:
        if self._ended.is_set():
            return False
        poller = select.poll()  # the thread that watches may not have woken yet
        poller.register(self._socket, select.POLLIN)
        return not poller.poll(0)

    def _watch(self) -> None:
        with contextlib.suppress(OSError, FlodlError):
            self._failure = read_notice(self._socket).failure or _VANISHED
        self._ended.set()
        for interrupt in list(self._interrupts):
            interrupt()

    @contextlib.contextmanager
    def guarding(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """If the daemon ends meanwhile, the block is interrupted, and fails with its reason."""
        self._interrupts.append(interrupt)
        try:
            if not self.holds:
                interrupt()
            yield
        except FlodlError:
            if self._ended.wait(_LAST_WORDS_S):
                raise self._failure.error() from None
            raise
        finally:
            self._interrupts.remove(interrupt)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()

    def disown(self) -> None:
        # `close` would wait for the file that the parent's watching thread has open on it.
        if (descriptor := self._socket.detach()) >= 0:
            os.close(descriptor)
        self._ended.set()
