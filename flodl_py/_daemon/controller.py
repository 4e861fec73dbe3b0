"""Assembles a controller, for `flodl controller`, `flodl run` and the host daemon."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from flodl_py._base.logs import get_logger
from flodl_py._base.salt import Salt
from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.daemon import running_controller
from flodl_py._controller.replication import StepDown
from flodl_py._controller.snapshot import Snapshot
from flodl_py._controller.state_folder import StateFolder
from flodl_py._daemon.process import first_of
from flodl_py._daemon.standby import StandbyService, StoredStandby, load_standby, store_standby
from flodl_py._net.address import Address, listen, local_address
from flodl_py._protocol.election import Mandate, Voter
from flodl_py._relay.ballot import Ballot
from flodl_py._relay.daemon import RelayDaemon
from flodl_py._relay.peer_port import Peering
from flodl_py._status.port import listen_for_status


@dataclass
class _FirstController:
    """It leads until it has been replaced, and then stands by as a relay without ranks."""

    config: ControllerConfig
    sock: socket.socket
    salt: Salt
    folder: StateFolder | None
    page: socket.socket | None
    started: asyncio.Future[None]

    async def run(self) -> None:
        standby = load_standby(self.folder)
        hints: tuple[str, ...] = ()
        if standby and standby.ballot.voter.votes:  # a relay's: somebody has chosen to go on here
            store_standby(self.folder, standby := None)
        while True:
            if standby:
                await self._stand_by(standby, hints)
                standby = None
            elif order := await self._lead():
                mandate, hints = order.replica.mandate, order.addresses
                voter = Voter(mandate.cluster or secrets.token_hex(8), mandate.cluster, votes=False)
                store_standby(self.folder, standby := StoredStandby(Ballot(voter, order.replica)))

    async def _lead(self) -> StepDown | None:
        stored = self.folder.load() if self.folder and self.folder.lasts else Snapshot()
        if not stored.mandate.cluster:
            stored = msgspec.structs.replace(stored, mandate=Mandate(secrets.token_hex(8)))
        sock, page = self.sock.dup(), self.page and self.page.dup()  # each role closes its own
        async with running_controller(
            sock, self.salt, self.config, stored, self.folder, page
        ) as desk:
            self._say_started()
            await first_of(desk.crashed, desk.ended)
        if isinstance(order := desk.ended.result(), StepDown):
            return order
        get_logger("controller").warning("giving up the run that has no majority, for a new one")
        self._forget_run()
        return None

    async def _stand_by(self, stored: StoredStandby, hints: tuple[str, ...]) -> None:
        deadlines, log = self.config.deadlines, get_logger("controller")
        self._forget_run()
        log.warning("another controller has taken over, so this one stands by")
        service = StandbyService(
            self.folder, stored, self.salt, deadlines, self.page.dup if self.page else None
        )
        name, peering = f"{socket.gethostname()} (controller)", Peering(sock=self.sock.dup())
        relay = RelayDaemon(None, name, self.salt, deadlines, peering, service, hints)
        async with relay.running() as crashed:
            self._say_started()
            while not relay.relay.succession.has_no_prospect(relay.driver.now()):
                if (await asyncio.wait([crashed], timeout=deadlines.redial_s))[0]:
                    crashed.result()
        log.warning("no controller can be found or elected, so this one starts afresh")

    def _forget_run(self) -> None:
        if self.folder and self.folder.lasts:
            self.folder.invalidate()

    def _say_started(self) -> None:
        if not self.started.done():
            self.started.set_result(None)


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
        config = replace(config, checkpoint_every_s=checkpoint_every_s)
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        running = asyncio.create_task(
            _FirstController(config, sock, salt, folder, page, started).run()
        )
        stack.push_async_callback(asyncio.wait, [running])
        stack.callback(running.cancel)
        await first_of(started, running)
        yield address, running
