"""What a relay with a state folder adds: it stores its ballot, and runs a controller if elected."""

import asyncio
import contextlib
from collections.abc import Callable
from socket import socket

from msgspec import Struct

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import Sizing
from flodl_py._base.logs import get_logger
from flodl_py._base.salt import Salt
from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.daemon import Accession, ControllerDesk, serving_as_controller
from flodl_py._controller.documents import Format
from flodl_py._controller.snapshot import decode_replica
from flodl_py._controller.state_folder import StateFolder
from flodl_py._daemon.checkpoint_copies import CheckpointCopies
from flodl_py._daemon.process import first_of
from flodl_py._daemon.standby_status import StandbyStatus
from flodl_py._protocol.overview import Overview
from flodl_py._relay.ballot import Ballot
from flodl_py._relay.daemon import RelayDaemon
from flodl_py._relay.succession import TakeOver
from flodl_py.errors import ConfigError

_FILE = "standby.json"


class StoredStandby(Struct, frozen=True):
    ballot: Ballot
    address: str | None = None  # at which the others will look for it


_STANDBY = Format("flodl-standby-state", 1, StoredStandby, "a standby's state")


def load_standby(folder: StateFolder | None) -> StoredStandby | None:
    advice = "Move it away to stand by afresh."
    return _STANDBY.read(folder.path / _FILE, advice) if folder and folder.lasts else None


def store_standby(folder: StateFolder | None, stored: StoredStandby | None) -> None:
    """Without its file it comes back under a new id, so a full disk costs only that."""
    if folder is None or not folder.lasts:
        return
    try:
        if stored:
            folder.replace(_FILE, _STANDBY, stored)
            return
    except OSError as error:
        get_logger("relay").error("cannot store the standby's state", why=str(error))
    try:
        folder.remove(_FILE)
    except OSError as error:
        raise ConfigError(
            f"Cannot write to the state folder {folder.path}: {error.strerror}. Repair it, and "
            "start this command again."
        ) from None


class StandbyService:
    def __init__(
        self,
        folder: StateFolder | None,
        stored: StoredStandby | None,
        salt: Salt,
        deadlines: Deadlines,
        open_page: Callable[[], socket] | None,
    ) -> None:
        self.ballot = stored.ballot if stored else None
        self.address = stored.address if stored else None
        self.desk: ControllerDesk | None = None
        self._folder = folder
        self._salt = salt
        self._deadlines = deadlines
        self._open_page = open_page
        self._copies: CheckpointCopies | None = None
        self._leading: asyncio.Task[None] | None = None
        self._status: StandbyStatus | None = None
        self._stack = contextlib.AsyncExitStack()

    async def open(self, relay: RelayDaemon) -> None:
        """Its page shows whichever controller leads, so one that is open outlasts a take-over."""
        if self._folder:
            path, host = self._folder.path, relay.relay.host
            self._copies = CheckpointCopies(path, host, self._salt, self._deadlines)
        status = self._status = StandbyStatus(relay.remote_controller, self._salt, self._deadlines)

        async def overview() -> Overview | None:
            return await (self.desk or status).overview()

        if self._open_page:
            from flodl_py._status.server import serving_controller  # aiohttp is slow to import

            page = self._stack.enter_context(self._open_page())
            await self._stack.enter_async_context(serving_controller(page, overview, relay.log))
        copying = asyncio.create_task(status.copy_history_forever())
        copying.add_done_callback(relay.driver.crash_with)
        self._stack.push_async_callback(asyncio.wait, [copying])
        self._stack.callback(copying.cancel)

    def save(self, ballot: Ballot | None, address: str | None) -> None:
        store_standby(self._folder, StoredStandby(ballot, address) if ballot else None)

    def take_over(self, order: TakeOver, relay: RelayDaemon) -> None:
        self._leading = asyncio.create_task(self._lead(order, relay, self._leading))
        self._leading.add_done_callback(relay.driver.crash_with)

    def stop_leading(self) -> None:
        self.desk = None
        if self._leading and not self._leading.cancelling():
            self._leading.cancel()

    def check(self, relay: RelayDaemon) -> None:
        if self._copies:
            self._copies.follow(relay.remote_controller(), relay.relay.uplink.deposits)

    async def before_leaving(self, relay: RelayDaemon) -> None:
        if self._copies:
            await self._copies.finish(relay.remote_controller)

    async def after_leaving(self) -> None:
        """The other hosts may need this controller for longer than this one's ranks did."""
        now = asyncio.get_running_loop().time
        # Hosts that finish along with this one get a moment to copy the last checkpoint.
        told, hands_over_at = False, now() + self._deadlines.redial_s
        while (desk := self.desk) and desk.is_needed(may_hand_over=now() >= hands_over_at):
            if not told and now() >= hands_over_at:
                told = True
                get_logger("relay").warning("staying as the controller while other hosts need one")
            await asyncio.sleep(self._deadlines.reset_s)

    async def close(self) -> None:
        await self._stack.aclose()  # first, so that an open page hears how the run has ended
        self.stop_leading()
        if self._copies:
            self._copies.follow(None, 0)
        if self._leading:
            await asyncio.wait([self._leading])

    async def _lead(
        self, order: TakeOver, relay: RelayDaemon, earlier: "asyncio.Task[None] | None"
    ) -> None:
        if earlier:
            await asyncio.wait([earlier])
        self.check(relay)
        settings, stored = decode_replica(order.replica)
        config = ControllerConfig.inherited(settings, self._deadlines, Sizing())
        history = self._status.take_history() if self._status else None
        accession = Accession(relay.name, relay.relay.host, order.absent_s, history)
        async with serving_as_controller(
            self._salt, config, stored, self._folder, None, accession
        ) as desk:
            self.desk = desk
            await first_of(desk.crashed, desk.ended)
            self.desk = None
            relay.relay.succession.stop_leading(relay.driver.now())
        relay.driver.flush()
