"""Memory that a relay shares with its ranks.

Segments have no name: their descriptors travel over a Unix datagram socket in the abstract
namespace. So no way of dying leaves a file behind, and sharing needs only what reaching the relay
on loopback already needs, one network namespace.
"""

import contextlib
import errno
import mmap
import os
import secrets
import socket
import tempfile
import weakref

import numpy as np

from flodl_py._base.system import IS_LINUX
from flodl_py._reduce.dtypes import Bytes
from flodl_py.errors import ProtocolError

_FOLDER = "/dev/shm"  # its size is how an administrator limits shared memory


class Segment:
    """A buffer that is shared if it has a `key`, and else private to this process."""

    def __init__(self, array: Bytes, key: int | None = None, descriptor: int = -1) -> None:
        self.array = array
        self.key = key
        self.descriptor = descriptor
        self._backed_bytes = len(array) if descriptor < 0 else 0

    def reserve(self, start: int, stop: int) -> None:
        """Call before a write, to get OSError from a full tmpfs where the write gets SIGBUS."""
        if stop > self._backed_bytes:
            os.posix_fallocate(self.descriptor, start, stop - start)
            if start <= self._backed_bytes:
                self._backed_bytes = stop


def _check_the_system() -> None:
    if not IS_LINUX:
        raise OSError(errno.ENOTSUP, "Ranks share memory only on Linux")


def create_segment(nbytes: int) -> Segment:
    """Raises OSError if there is no room. Pages are taken only by `Segment.reserve`."""
    _check_the_system()
    room = os.statvfs(_FOLDER)
    if room.f_blocks and (free := room.f_bavail * room.f_frsize) < nbytes:
        raise OSError(errno.ENOSPC, f"{_FOLDER} has {free} bytes free, and {nbytes} are needed")
    with tempfile.TemporaryFile(dir=_FOLDER) as file:
        file.truncate(nbytes)
        array = np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)
        segment = Segment(array, os.fstat(file.fileno()).st_ino, os.dup(file.fileno()))
    weakref.finalize(segment, os.close, segment.descriptor)
    return segment


def _named_socket() -> tuple[socket.socket, str]:
    _check_the_system()
    name = f"flodl-{secrets.token_hex(16)}"
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        sock.setblocking(False)
        sock.bind("\0" + name)
    except OSError:
        sock.close()
        raise
    return sock, name


class FdSender:
    """The relay's way to one rank's `FdReceiver`. Raises OSError if that is out of reach."""

    def __init__(self, fd_receiver: str) -> None:
        self._socket, self.name = _named_socket()
        try:
            # Connected, so that nothing reaches a stranger who takes the name of a dead rank.
            self._socket.connect("\0" + fd_receiver)
        except OSError:
            self.close()
            raise

    def send(self, segment: Segment) -> None:
        socket.send_fds(self._socket, [b"s"], [segment.descriptor])

    def close(self) -> None:
        self._socket.close()


class FdReceiver:
    """Where a rank receives segments. Raises OSError on systems without abstract sockets."""

    def __init__(self) -> None:
        self._socket, self.name = _named_socket()

    def accept_only(self, fd_sender: str) -> None:
        """From now on the kernel turns other senders away, so none can fill the queue."""
        # If the sender has gone, so has the connection, which will say why.
        with contextlib.suppress(OSError):
            self._socket.connect("\0" + fd_sender)
            while True:  # until it is empty
                self._socket.recv(1)

    def receive(self, key: int) -> Segment:
        """Map the segment that an authenticated message named, and drop anything else."""
        while True:
            try:
                _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
            except BlockingIOError:
                raise ProtocolError(
                    "The relay named shared memory that never arrived. Raise the limit on open "
                    "files, or set FLODL_TRANSPORT=socket."
                ) from None
            for descriptor in descriptors:
                try:
                    if os.fstat(descriptor).st_ino == key:
                        return Segment(np.frombuffer(mmap.mmap(descriptor, 0), np.uint8), key)
                finally:
                    os.close(descriptor)

    def close(self) -> None:
        self._socket.close()
