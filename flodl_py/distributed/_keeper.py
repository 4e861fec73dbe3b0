"""A host's relay, and on rank 0's host the controller too, for as long as ranks need them.

A script, started by `_daemons.py` with its sockets open already. It never imports torch.
"""

import argparse
import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Coroutine
from typing import Any

import psutil
import uvloop

from flodl_py._logs import get_logger
from flodl_py.cli.daemons import _allow_all_descriptors, _keep_freed_chunks
from flodl_py.cli.signals import stop_signal
from flodl_py.controller.daemon import running_controller
from flodl_py.controller.machine import Rules
from flodl_py.errors import FlodlError
from flodl_py.relay.daemon import running_relay
from flodl_py.relay.peer_port import Peering
from flodl_py.wire.address import parse_address
from flodl_py.wire.deadlines import Deadlines
from flodl_py.wire.salt import require_salt

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_POLL_S = 0.05


async def _until_ranks_are_gone(listener: socket.socket) -> None:
    """The rank that started this process connected beforehand, and waits for all the others."""
    loop, gone = asyncio.get_running_loop(), asyncio.Event()
    lifelines: set[socket.socket] = set()

    def accept() -> None:
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            lifeline, _ = listener.accept()
            peer = lifeline.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                lifelines.add(lifeline)
                loop.add_reader(lifeline, drop, lifeline)  # a rank never writes, so this is the end
            else:
                lifeline.close()

    def drop(lifeline: socket.socket) -> None:
        loop.remove_reader(lifeline)
        lifeline.close()
        lifelines.remove(lifeline)
        if not lifelines:
            gone.set()

    listener.setblocking(False)
    loop.add_reader(listener, accept)
    try:
        await gone.wait()
    finally:
        loop.remove_reader(listener)
        listener.close()


async def _until_relays_are_gone(port: int) -> None:
    """Each hangs up when its own ranks are gone, and the controller drops one that is silent."""
    while any(  # noqa: ASYNC110 (the kernel has no event for this)
        link.status == psutil.CONN_ESTABLISHED and link.laddr[1] == port
        for link in psutil.Process().net_connections("tcp")
    ):
        await asyncio.sleep(_POLL_S)


async def _until(done: Coroutine[Any, Any, None], *reasons: asyncio.Future[Any]) -> None:
    task = asyncio.create_task(done)
    ended, _ = await asyncio.wait([task, *reasons], return_when=asyncio.FIRST_COMPLETED)
    task.cancel()
    for reason in ended:
        reason.result()


async def _keep(arguments: argparse.Namespace) -> None:
    salt, deadlines = require_salt(), Deadlines.from_environment()
    controller = parse_address(arguments.controller, "The controller")
    reasons_to_stop: list[asyncio.Future[Any]] = [stop_signal()]
    async with contextlib.AsyncExitStack() as stack:
        if leads := arguments.controller_fd is not None:
            sock = socket.socket(fileno=arguments.controller_fd)
            daemon = running_controller(sock, salt, Rules(arguments.world_size, None, deadlines))
            reasons_to_stop.append(await stack.enter_async_context(daemon))
        sock, peering = (
            socket.socket(fileno=arguments.relay_fd),
            Peering(None, None, arguments.dial_only),
        )
        name = socket.gethostname().encode(errors="replace").decode()
        async with running_relay(sock, controller, name, salt, deadlines, peering) as crashed:
            lifelines = socket.socket(fileno=arguments.lifelines_fd)
            await _until(_until_ranks_are_gone(lifelines), crashed, *reasons_to_stop)
        if leads and not arguments.dial_only:  # ranks on other hosts may have rounds left
            await _until(_until_relays_are_gone(controller.port), *reasons_to_stop)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--controller", required=True)
    parser.add_argument("--dial-only", action="store_true")
    for number in ("--lifelines-fd", "--relay-fd", "--controller-fd", "--world-size"):
        parser.add_argument(number, type=int)
    _keep_freed_chunks()
    _allow_all_descriptors()
    try:
        uvloop.run(_keep(parser.parse_args()))
    except FlodlError as error:
        get_logger("relay").error("stopped", why=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
