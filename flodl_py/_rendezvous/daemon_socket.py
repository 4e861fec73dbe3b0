"""The Unix socket at which a host's ranks find their host daemon.

On Linux its name is abstract, so it is free again as the daemon dies and no file is left behind.
Elsewhere it is a file in a folder of the user's own.
"""

import contextlib
import errno
import fcntl
import os
import socket
import stat
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from flodl_py._base.system import IS_LINUX
from flodl_py.errors import ConfigError

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


def socket_address(name: str) -> str:
    if IS_LINUX:
        return f"\0flodl-{name}"
    folder = Path(tempfile.gettempdir(), f"flodl-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if (found.st_uid, found.st_mode) != (os.geteuid(), stat.S_IFDIR | 0o700):
        raise ConfigError(f"{folder} is not a folder that only you can use. Remove it.")
    return str(folder / name)


def claim(listener: socket.socket, address: str) -> bool:
    """Listens there, unless another process does."""
    with contextlib.nullcontext() if IS_LINUX else _without_a_stale_file(Path(address)):
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            raise
        listener.listen(socket.SOMAXCONN)
    return True


@contextlib.contextmanager
def _without_a_stale_file(path: Path) -> Iterator[None]:
    """Under a lock, since a socket that is bound but does not listen yet looks stale too."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
        yield
    finally:
        os.close(folder)


def is_same_user(handle: socket.socket) -> bool:
    """Abstract names have no permissions, so both ends check. For a file, its folder does."""
    if not IS_LINUX:
        return True
    peer = handle.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())
