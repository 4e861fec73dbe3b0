"""The controller inside a host daemon."""

import asyncio
import contextlib
import errno
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.run_name import find_run_name
from flodl_py._base.salt import Salt
from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._controller.daemon import running_controller
from flodl_py._controller.machine import ControllerConfig
from flodl_py._controller.state_folder import StateFolder
from flodl_py._net.address import Address, listen, local_address
from flodl_py._rendezvous.daemon_spec import Lead
from flodl_py.errors import ConfigError

T = TypeVar("T")

_POLL_S = 0.05
_HELD = (errno.EADDRINUSE, errno.EWOULDBLOCK)  # a port, and a folder's lock
_OWN_CONTROLLER = "`flodl controller --listen`, and name it in FLODL_CONTROLLER"


async def start_controller(
    stack: contextlib.AsyncExitStack, lead: Lead, at: Address, salt: Salt, deadlines: Deadlines
) -> tuple[Address, asyncio.Future[None]]:
    """Returns where it is, and a future that fails if it cannot go on."""
    now = asyncio.get_running_loop().time
    give_up = now() + deadlines.silence_s

    async def once_free(take: Callable[[], T]) -> T:
        """The host daemon from before a restart may need a moment more to end."""
        while True:
            try:
                return take()
            except ConfigError as error:
                if getattr(error.__context__, "errno", None) not in _HELD or now() > give_up:
                    raise ConfigError(str(error).replace("--state", "FLODL_STATE")) from None
            await asyncio.sleep(_POLL_S)

    folder = status = None
    if path := lead.extras.state:
        folder = await once_free(lambda: StateFolder(Path(path), lasts=False))
        stack.callback(folder.close)
        CheckpointStore(folder.path).refuse_if_finished(find_run_name())
    if page := lead.extras.status:
        status = stack.enter_context(await once_free(lambda: listen(page, "FLODL_STATUS")))
    host = at.host if lead.alone else "::" if ":" in at.host else "0.0.0.0"
    sock = await once_free(lambda: listen(Address(host, at.port), _OWN_CONTROLLER))
    where = Address(at.host, local_address(sock).port)
    config = ControllerConfig(lead.world_size, None, deadlines)
    daemon = running_controller(sock, salt, config, folder, status=status)
    return where, await stack.enter_async_context(daemon)


async def until_relays_are_gone(port: int, crashed: asyncio.Future[None]) -> None:
    """Each hangs up when its own ranks are gone, and the controller drops one that is silent."""
    while not crashed.done() and any(  # the kernel has no event for this
        link.status == psutil.CONN_ESTABLISHED and link.laddr[1] == port
        for link in psutil.Process().net_connections("tcp")
    ):
        await asyncio.wait([crashed], timeout=_POLL_S)
    if crashed.done():
        crashed.result()
