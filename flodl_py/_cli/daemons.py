"""`flodl controller` and `flodl relay` as processes."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import Logger, get_logger
from flodl_py._base.salt import Salt, find_salt, read_or_create_salt, read_salt
from flodl_py._cli.invitation import advise
from flodl_py._cli.settings import ControllerSettings, RelaySettings
from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.state_folder import StateFolder
from flodl_py._daemon.controller import assemble_controller
from flodl_py._daemon.process import first_of, input_closed, run_daemon, stop_signal
from flodl_py._daemon.standby import StandbyService, load_standby
from flodl_py._net.address import ANY_LOOPBACK_PORT, Address, listen, local_address
from flodl_py._relay.daemon import running_relay
from flodl_py._rendezvous.stored_salts import salt_for
from flodl_py._status.port import listen_for_status


def run_controller(settings: ControllerSettings) -> None:
    config = ControllerConfig(
        settings.world_size, settings.max_wait_s, Deadlines.from_environment(), route=settings.route
    )
    given, log = find_salt(settings.salt_file), get_logger("controller")

    def salt_file(address: Address) -> Path:
        return settings.state / "salt" if settings.state else _salt_path(address.port)

    def own_salt(address: Address) -> Salt:
        salt = read_or_create_salt(path := salt_file(address))
        log.info("no salt was given, so it is in a file", path=str(path))
        return salt

    controller = assemble_controller(
        config,
        settings.listen,
        lambda address: given or own_salt(address),
        state=settings.state,
        status=settings.status,
        checkpoint_every_s=settings.checkpoint_every_s,
    )

    async def serve(stopped: asyncio.Future[int]) -> None:
        async with controller as (address, crashed):
            log.info("listening", address=str(address))
            advise(log, address, None if given else read_salt(salt_file(address)))
            await first_of(stopped, crashed)

    _run(serve, log)


def run_relay(settings: RelaySettings, inherited_socket: int | None) -> None:
    deadlines, log = Deadlines.from_environment(), get_logger("relay")
    salt = salt_for(settings.controller, settings.salt_file)
    if inherited_socket is None:
        sock = listen(settings.listen, "--listen")
    else:
        sock = socket.socket(fileno=inherited_socket)
    status = listen(settings.status, "--status") if settings.status else None
    folder = StateFolder(settings.state) if settings.state else None
    open_page = partial(listen_for_status, ANY_LOOPBACK_PORT, settings.state or 0)
    standby = (
        StandbyService(folder, load_standby(folder), salt, deadlines, open_page) if folder else None
    )
    relay = (sock, settings.controller, settings.name, salt, deadlines, settings.peering)

    async def serve(stopped: asyncio.Future[int]) -> None:
        async with running_relay(*relay, status=status, standby=standby) as crashed:
            log.info("listening", address=str(local_address(sock)))
            # A launcher's relay has its signals blocked, so that it outlasts the ranks.
            await first_of(stopped if inherited_socket is None else input_closed(), crashed)

    _run(serve, log)


def _salt_path(port: int) -> Path:
    """One for each port, so that two runs on a host never mix."""
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(home) / "flodl" / f"salt-{port}"


def _run(serve: Callable[[asyncio.Future[int]], Awaitable[None]], log: Logger) -> None:
    async def until_stopped() -> None:
        await serve(stop_signal())
        log.info("stopped")

    run_daemon(until_stopped())
