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
_MACOS_OPEN_MAX = 10_240  # it has no hard limit, but refuses a soft one above this


def stop_signal(*numbers: signal.Signals, same_signal_s: float = 0.0) -> asyncio.Future[int]:
    """The number of the first SIGINT, SIGTERM or other named signal. A second forces the exit.

    SIGTERM does so only from `same_signal_s` on. As under nohup, a signal that the parent left
    ignored stays so, except SIGINT, which a shell ignores for every background job.
    """
    loop = asyncio.get_running_loop()
    received: asyncio.Future[int] = loop.create_future()
    came_at = 0.0

    def handle(number: int) -> None:
        nonlocal came_at
        if not received.done():
            came_at = loop.time()
            received.set_result(number)
        elif number != signal.SIGTERM or loop.time() - came_at >= same_signal_s:
            os._exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, *numbers):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, handle, number)
    return received


def input_closed() -> asyncio.Future[None]:
    """For a standard input that is a pipe to which nobody writes."""
    loop = asyncio.get_running_loop()
    closed: asyncio.Future[None] = loop.create_future()

    def handle() -> None:
        loop.remove_reader(0)
        closed.set_result(None)

    loop.add_reader(0, handle)
    return closed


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
    soft = _MACOS_OPEN_MAX if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    uvloop.run(main)
