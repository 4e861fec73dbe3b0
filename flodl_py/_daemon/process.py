"""A daemon's process: its signals, its allocator and its limit on open files."""

import asyncio
import contextlib
import ctypes
import os
import resource
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop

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


async def first_of(*reasons: asyncio.Future[Any]) -> None:
    """Wait for a reason to stop, and raise the error of any that has failed."""
    await asyncio.wait(reasons, return_when=asyncio.FIRST_COMPLETED)
    for reason in reasons:
        if reason.done():
            reason.result()


def run_daemon(main: Coroutine[Any, Any, None]) -> None:
    # By default glibc hands chunk-sized buffers back to the kernel, to fault in again at once.
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 8 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 64 * MIB)
    # The usual soft limit of 1024 is below the number of hosts that a run may have.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    uvloop.run(main)
