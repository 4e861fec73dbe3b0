"""Assembles a controller, for `flodl controller`, `flodl run` and the host daemon."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from flodl_py._base.salt import Salt
from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._controller.daemon import running_controller
from flodl_py._controller.machine import ControllerConfig
from flodl_py._controller.state_folder import StateFolder
from flodl_py._net.address import Address, listen, local_address
from flodl_py._status.port import listen_for_status


@contextlib.asynccontextmanager
async def assemble_controller(
    config: ControllerConfig,
    address: Address,
    salt_for: Callable[[Address], Salt],
    *,
    state: Path | None,
    status: Address | None,
    checkpoint_every_s: float | None = None,
    only_run: str | None = None,
) -> AsyncIterator[tuple[Address, asyncio.Future[None]]]:
    """Where it listens, and a future that fails if it cannot go on.

    One that is started for its `only_run` ends with that, so `state` holds only checkpoints.
    """
    async with contextlib.AsyncExitStack() as stack:
        folder = StateFolder(state, lasts=only_run is None) if state else None
        if folder:
            stack.callback(folder.close)
        if folder and only_run:
            CheckpointStore(folder.path).refuse_if_finished(only_run)
        sock = stack.enter_context(listen(address, "--listen"))
        identity = state or (Path() if only_run else local_address(sock).port)
        page = stack.enter_context(listen_for_status(status, identity)) if status else None
        salt = salt_for(address := local_address(sock))
        daemon = running_controller(sock, salt, config, folder, checkpoint_every_s, status=page)
        yield address, await stack.enter_async_context(daemon)
