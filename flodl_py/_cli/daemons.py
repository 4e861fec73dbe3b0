"""`flodl controller` and `flodl relay` as processes."""

import asyncio
import os
import socket
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import uvloop

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import get_logger
from flodl_py._base.salt import find_salt, find_salt_file, read_or_create_salt, require_salt
from flodl_py._cli.invitation import invitation
from flodl_py._cli.settings import ControllerSettings, RelaySettings
from flodl_py._controller.daemon import running_controller
from flodl_py._controller.machine import ControllerConfig
from flodl_py._controller.state_folder import StateFolder
from flodl_py._daemon.process import allow_all_descriptors, keep_freed_chunks, stop_signal
from flodl_py._net.address import listen, local_address
from flodl_py._relay.daemon import running_relay


def run_controller(settings: ControllerSettings) -> None:
    config = ControllerConfig(
        settings.world_size, settings.max_wait_s, Deadlines.from_environment(), route=settings.route
    )
    salt = find_salt(settings.salt_file)
    folder = StateFolder(settings.state) if settings.state else None
    sock = listen(settings.listen, "--listen")
    status = listen(settings.status, "--status") if settings.status else None
    salt_file = find_salt_file(settings.salt_file)
    if salt is None:
        salt_file = folder.path / "salt" if folder else _salt_path(local_address(sock).port)
        salt = read_or_create_salt(salt_file)
        get_logger("controller").info("no salt was given, so it is in a file", path=str(salt_file))
    daemon = running_controller(
        sock, salt, config, folder, settings.checkpoint_every_s, status=status
    )
    _serve("controller", sock, daemon, invitation(local_address(sock), salt_file))


def run_relay(settings: RelaySettings, inherited_socket: int | None) -> None:
    deadlines = Deadlines.from_environment()
    salt = require_salt(configured_file=settings.salt_file)
    if inherited_socket is None:
        sock = listen(settings.listen, "--listen")
    else:
        sock = socket.socket(fileno=inherited_socket)
    status = listen(settings.status, "--status") if settings.status else None
    daemon = running_relay(
        sock, settings.controller, settings.name, salt, deadlines, settings.peering, status=status
    )
    _serve("relay", sock, daemon)


def _salt_path(port: int) -> Path:
    """One for each port, so that two runs on a host never mix."""
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(home) / "flodl" / f"salt-{port}"


def _serve(
    role: str,
    sock: socket.socket,
    daemon: AbstractAsyncContextManager[asyncio.Future[None]],
    advice: dict[str, str] | None = None,
) -> None:
    log = get_logger(role)
    address = str(local_address(sock))

    async def until_stopped() -> None:
        stopped = stop_signal()
        async with daemon as crashed:
            log.info("listening", address=address)
            if advice:
                log.info("run this on each machine", **advice)
            reasons: list[asyncio.Future[Any]] = [stopped, crashed]
            await asyncio.wait(reasons, return_when=asyncio.FIRST_COMPLETED)
            if crashed.done():
                crashed.result()
        log.info("stopped")

    keep_freed_chunks()
    allow_all_descriptors()
    uvloop.run(until_stopped())
