"""With this folder on PYTHONPATH, the package finds of Linux only what macOS has too.

The tests and other libraries keep /proc and its like, since this is Linux after all.
"""

import errno
import multiprocessing
import os
import signal
import socket
import sys

from flodl_py._base import system

system.IS_LINUX = False
multiprocessing.set_start_method("spawn")
for module, names in {
    os: "posix_fallocate posix_fadvise sched_getaffinity memfd_create pidfd_open pipe2 fdatasync",
    signal: "sigwaitinfo sigtimedwait",
    socket: "SO_PEERCRED TCP_INFO TCP_KEEPIDLE TCP_QUICKACK TCP_USER_TIMEOUT",
}.items():
    for name in names.split():
        delattr(module, name)


def _is_for_the_package():
    frame = sys._getframe(2)
    while (module := frame.f_globals.get("__name__", "").split(".")[0]) in sys.stdlib_module_names:
        if not (frame := frame.f_back):
            return False
    return module == "flodl_py"


def _refuse(event, arguments):
    if event == "open":
        is_absent = str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm"))
    elif event in ("socket.bind", "socket.connect"):
        is_absent = isinstance(arguments[1], str) and arguments[1].startswith("\0")
    else:
        is_absent = event == "socket.__new__" and arguments[2] == socket.SOCK_SEQPACKET
    if is_absent and _is_for_the_package():
        raise OSError(errno.ENOENT, f"only Linux has this: {event}")


sys.addaudithook(_refuse)
