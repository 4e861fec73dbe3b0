"""Answers commands' and ranks' requests, stores checkpoints, and says when one is due."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from io import BufferedReader
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import MAX_PAYLOAD_BYTES
from flodl_py._base.logs import Logger
from flodl_py._controller.checkpoints import CheckpointStore, Draft, StoredCheckpoint
from flodl_py._controller.machine import Controller
from flodl_py._controller.roster import SessionId
from flodl_py._controller.standby_offers import StandbyOffers
from flodl_py._controller.status_keeper import StatusKeeper
from flodl_py._net.connection import Connection
from flodl_py._net.driver import Driver
from flodl_py._protocol import control_messages as c
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.histories import History
from flodl_py._protocol.parsing import Parser
from flodl_py._protocol.records import BASE_FILE, Manifest
from flodl_py._reduce.dtypes import Bytes
from flodl_py.errors import ConfigError, DeadlineError, FlodlError

T = TypeVar("T")
_Frame: TypeAlias = tuple[m.Message, Bytes | None]

_SHORTEST_INTERVAL_S = 10.0
_INTERVAL_PER_COST = 30  # so that checkpoints use the link for about 3% of the time
_REMEMBERED_ENDS = 1024
_NAMED_HOSTS = 20


class _Deposited(NamedTuple):
    """How the last checkpoint fared."""

    checkpoint: str = ""
    finished: bool = False
    failure: str = ""
    rescue: str = ""


class _Client:
    """One connection. Its requests come one at a time, so that little waits in memory."""

    def __init__(self, connection: Connection, deadlines: Deadlines) -> None:
        self.connection = connection
        self.requests: asyncio.Queue[_Frame] = asyncio.Queue(1)
        self.checkpoint: StoredCheckpoint | None = None
        self.files: dict[str, BufferedReader] = {}  # open, so that a newer one cannot remove them
        self.held: dict[str, History] = {}  # by a standby, which sends what has more work
        self._patience_s = deadlines.patience_s

    async def next(self) -> _Frame:
        try:
            async with asyncio.timeout(self._patience_s):
                return await self.requests.get()
        except TimeoutError:
            raise DeadlineError(f"No request came for {self._patience_s:g} s.") from None


class ControlService:
    def __init__(
        self,
        store: CheckpointStore | None,
        machine: Controller,
        driver: Driver,
        status: StatusKeeper,
        offers: StandbyOffers,
        interval_s: float | None,
        deadlines: Deadlines,
        log: Logger,
    ) -> None:
        self._store = store
        self._machine = machine
        self._driver = driver
        self._status = status
        self._offers = offers
        self._deposited = _Deposited()
        self._drains: set[asyncio.Task[Any]] = set()
        self._interval_s = interval_s
        self._deadlines = deadlines
        self._log = log
        self._loop = asyncio.get_running_loop()
        self._disk = ThreadPoolExecutor(1, "flodl-disk")  # one, which also orders the commits
        self._clients: set[asyncio.Task[None]] = set()
        self._askers: list[asyncio.Future[str]] = []
        self._finished: deque[str] = deque(maxlen=_REMEMBERED_ENDS)  # lineages
        self._timer: asyncio.TimerHandle | None = None
        if store:
            store.sweep()
            self._schedule(0.0)

    @property
    def has_clients(self) -> bool:
        return bool(self._clients)

    def serve(self, connection: Connection, first: c.Request) -> Parser[None]:
        client = _Client(connection, self._deadlines)
        task = asyncio.create_task(self._serve_client(client))
        self._clients.add(task)
        task.add_done_callback(self._clients.discard)
        connection.on_gone.append(task.cancel)
        frame: _Frame = (first, None)
        while not client.requests.full():
            client.requests.put_nowait(frame)
            frame = yield from connection.receive()
        raise unexpected(frame[0])

    async def close(self) -> None:
        if self._drains:  # a controller that ranks started ends with them, and should answer first
            await asyncio.wait(self._drains, timeout=4 * self._deadlines.heartbeat_s)
        for task in self._clients:
            task.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)
        if self._timer:
            self._timer.cancel()
        self._disk.shutdown()

    async def _serve_client(self, client: _Client) -> None:
        beating = asyncio.create_task(self._beat(client.connection))
        request = None
        try:
            while True:
                request, _ = await client.next()
                client.connection.send(*await self._answer(client, request))
        except Exception as error:
            if isinstance(error, ConfigError) and isinstance(request, c.Inquire | c.Deposit):
                self._deposited = _Deposited(failure=str(error))
            client.connection.refuse(error)
        finally:
            beating.cancel()
            client.held.clear()
            self._close_files(client)

    def _close_files(self, client: _Client) -> None:
        while client.files:
            self._disk.submit(client.files.popitem()[1].close)

    async def _beat(self, connection: Connection) -> None:
        """A slow disk or a long window is no silence."""
        while True:
            await asyncio.sleep(self._deadlines.silence_s)
            connection.send(m.Heartbeat())

    async def _answer(self, client: _Client, request: m.Message) -> _Frame:
        match request:
            case c.Inquire(run, lineage):
                return await self._inquire(client, run, lineage), None
            case c.Fetch(name, offset) if client.checkpoint:
                return c.Piece(), await self._fetch(client, client.checkpoint, name, offset)
            case c.Deposit(manifest) if self._store:
                return await self._deposit(client, self._store, manifest), None
            case c.Finish(lineage):
                self._finished.append(lineage)
                self._status.note_finish(lineage)
                return c.Receipt(), None
            case c.RankFailed(rank, line, age_s):
                self._status.note_failure(rank, line, age_s)
                return c.Receipt(), None
            case c.Rescued(advice):
                self._deposited = _Deposited(rescue=advice)
                return c.Receipt(), None
            case c.AskCheckpoint():
                return c.Receipt(await self._ask()), None
            case c.AskRuns(host, held):
                client.held = held
                self._offers.note(host, held)
                names = await self._on_disk(self._store.names) if self._store else None
                return c.Runs(None if names is None else tuple(map(_text, names))), None
            case c.AskStatus():
                return c.Status(self._status.overview()), None
            case c.AskHistory():
                return c.HistoryCopy(self._status.history_for_a_standby()), None
            case c.AskDrain(host):
                return await self._drain(host), None
        raise unexpected(request)

    async def _drain(self, host: str | None) -> c.Drained:
        task, before = cast(asyncio.Task[Any], asyncio.current_task()), self._deposited
        self._drains.add(task)
        task.add_done_callback(self._drains.discard)
        counts = await self._have_ranks_leave(host)
        deposited = _Deposited() if self._deposited is before else self._deposited
        return c.Drained(*counts, self._store is not None, **deposited._asdict())

    async def _have_ranks_leave(self, name: str | None) -> tuple[int, int, int]:
        """How many ranks left, remain, and are turned away. Cancelling calls none back."""
        names = sorted({host.name for host in self._machine.hosts.by_id.values()})
        if name is not None and name not in names:
            known = ", ".join(map(repr, names[:_NAMED_HOSTS])) or "none"
            more = ", and more in `flodl status`" * (len(names) > _NAMED_HOSTS)
            raise ConfigError(f"The controller knows no host {name!r}. It knows {known}{more}.")
        asked: set[SessionId] = set()
        turned_away = self._machine.drain_launchers(name)
        # Again and again, to catch a rank or a host that comes in meanwhile.
        while sessions := self._machine.drain(name, self._driver.now()):
            asked.update(sessions)
            self._driver.flush()
            await asyncio.sleep(self._deadlines.heartbeat_s)
        self._driver.flush()
        return len(asked), len(self._machine.roster.members), turned_away

    async def _on_disk(self, work: Callable[[], T]) -> T:
        return await self._loop.run_in_executor(self._disk, work)

    async def _inquire(self, client: _Client, run: str, lineage: str) -> c.CheckpointInfo:
        if (store := self._store) and lineage:  # a rank's, which acts on the answer
            await self._wait_for_standbys(store, run)
        finished = lineage in self._finished
        self._close_files(client)
        newest = client.checkpoint = await self._on_disk(lambda: store.find(run)) if store else None
        if store is None or newest is None:
            others = await self._on_disk(store.names) if store else []
            return c.CheckpointInfo(store is not None, finished, others=tuple(map(_text, others)))
        manifest = newest.manifest
        if lineage:
            self._status.note_newest(manifest)
        displaced = await self._on_disk(lambda: store.later_displaced(newest.path.parent.name))
        finished |= manifest.finished
        return c.CheckpointInfo(True, finished, manifest, _text(newest.path), displaced=displaced)

    async def _wait_for_standbys(self, store: CheckpointStore, run: str) -> None:
        began, told = self._loop.time(), False
        while self._offers.awaited(run, None, self._loop.time()):  # else it spares the disk
            newest = await self._on_disk(lambda: store.find(run))
            stored, now = newest.manifest.history if newest else None, self._loop.time()
            if not (hosts := self._offers.awaited(run, stored, now)):
                return
            if not told and now - began >= self._deadlines.redial_s:
                told = True
                self._log.info("waiting for a standby's checkpoint", run=run, hosts=hosts)
            await asyncio.sleep(self._deadlines.reset_s)

    async def _fetch(
        self, client: _Client, checkpoint: StoredCheckpoint, name: str, offset: int
    ) -> Bytes:
        def read() -> bytes:
            # The base only if it is asked for, since a rank that has it needs no sound copy.
            for each in {*checkpoint.manifest.files.keys() - {BASE_FILE}, name} - {*client.files}:
                client.files[each] = checkpoint.open(each)
            try:
                return os.pread(client.files[name].fileno(), MAX_PAYLOAD_BYTES, offset)
            except (OSError, OverflowError) as error:
                raise ConfigError(f"Cannot read {name} in {checkpoint.path}: {error}.") from None

        return np.frombuffer(await self._on_disk(read), np.uint8)

    async def _deposit(
        self, client: _Client, store: CheckpointStore, manifest: Manifest
    ) -> c.Receipt:
        askers, self._askers = self._askers, []
        began = self._loop.time()
        self._ask_for_checkpoint(False)
        if manifest.finished:
            self._finished.append(manifest.lineage)
        try:
            newest = await self._take_in(client, store, manifest)
        except ConfigError as error:
            self._log.error("cannot store the checkpoint", run=manifest.run, why=str(error))
            for asker in askers:
                if not asker.done():
                    asker.set_exception(error)
            raise
        except (FlodlError, asyncio.CancelledError):  # the sender is gone, so another must do it
            self._askers += askers
            self._ask_for_checkpoint(True)
            raise
        finally:
            self._schedule(self._loop.time() - began)
        path, warning = _text(newest.path), _why_set_aside(manifest, newest)
        self._deposited = _Deposited(path, manifest.finished)
        self._machine.deposits += 1
        self._status.note_newest(newest.manifest)
        self._log.info("checkpoint stored", path=path, finished=manifest.finished)
        if warning:
            self._log.warning("checkpoint set aside", why=warning)
        for asker in askers:
            if not asker.done():
                asker.set_result(path)
        return c.Receipt(path, warning=warning)

    async def _take_in(
        self, client: _Client, store: CheckpointStore, manifest: Manifest
    ) -> StoredCheckpoint:
        """Returns the run's newest."""
        try:
            draft = await self._on_disk(lambda: Draft(store, manifest))
            try:
                while draft.wanted:
                    client.connection.send(c.Receipt(wanted=draft.wanted))
                    message, payload = await client.next()
                    if not isinstance(message, c.Piece) or payload is None:
                        raise unexpected(message)
                    await self._loop.run_in_executor(self._disk, draft.write, payload.data)
                return await self._on_disk(lambda: StoredCheckpoint.at(draft.commit()))
            finally:
                self._disk.submit(draft.discard)
        except DeadlineError:
            raise
        except OSError as error:
            raise ConfigError(
                f"Cannot write a checkpoint under {_text(store.folder(manifest.run))}: "
                f"{error.strerror}. The last good one is untouched. Make room there, then run "
                "`flodl checkpoint`."
            ) from None

    async def _ask(self) -> str:
        if self._store is None:
            raise ConfigError("The controller keeps no checkpoints. Start it with --state DIR.")
        stored: asyncio.Future[str] = self._loop.create_future()
        self._askers.append(stored)
        if self._machine.has_run:
            self._ask_for_checkpoint(True)
        try:
            while self._machine.has_run and not stored.done():
                await asyncio.wait([stored], timeout=self._deadlines.heartbeat_s)
            if not stored.done():
                raise ConfigError("No training is running, so there is nothing to store.")
            return stored.result()
        finally:
            stored.cancel()
            with contextlib.suppress(ValueError):
                self._askers.remove(stored)

    def _schedule(self, cost_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        wait_s = self._interval_s or max(_SHORTEST_INTERVAL_S, _INTERVAL_PER_COST * cost_s)
        self._timer = self._loop.call_later(wait_s, self._ask_for_checkpoint, True)

    def _ask_for_checkpoint(self, due: bool) -> None:
        self._machine.ask_for_checkpoint(due)
        self._driver.flush()


def _why_set_aside(manifest: Manifest, newest: StoredCheckpoint) -> str:
    if manifest.history.is_part_of(newest.manifest.history):
        return ""
    has = "finished" if newest.manifest.finished else "more work"
    return (
        f"Another history of the run {manifest.run!r} has {has}, in {_text(newest.path)}. A resume "
        "or a plain export takes that one. `flodl checkpoints` lists both."
    )


def _text(path: os.PathLike[str] | str) -> str:
    """A path need not be UTF-8, but a message must."""
    return os.fspath(path).encode(errors="replace").decode()
