"""A daemon's process: its signals, its allocator and its limit on open files."""

import asyncio
import contextlib
import ctypes
import os
import resource
import signal

from flodl_py._base.limits import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def stop_signal(*numbers: signal.Signals) -> asyncio.Future[int]:
    """The number of the first SIGTERM, SIGINT or other named signal. A second forces the exit."""
    loop = asyncio.get_running_loop()
    received: asyncio.Future[int] = loop.create_future()

    def handle(number: int) -> None:
        if received.done():
            os._exit(128 + number)
        received.set_result(number)

    for number in (signal.SIGTERM, signal.SIGINT, *numbers):
        loop.add_signal_handler(number, handle, number)
    return received


def keep_freed_chunks() -> None:
    """By default glibc hands chunk-sized buffers back to the kernel, to fault in again at once."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 8 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 64 * MIB)


def allow_all_descriptors() -> None:
    """The usual soft limit of 1024 is below the number of hosts that a run may have."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
