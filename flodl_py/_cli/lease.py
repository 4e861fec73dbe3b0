"""A launcher's hold on its rank numbers, kept across restarts of the controller."""

import asyncio
import contextlib

from flodl_py._net.address import Address
from flodl_py._net.connection import Connection
from flodl_py._net.dialing import Dialer
from flodl_py._net.locating import find_controller, known_standbys
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.messages import Lease, Leased, Located, Refused, Retire, Seek
from flodl_py._protocol.parsing import Parser
from flodl_py.errors import ConnectionLostError, DeadlineError, FlodlError


class RankLease:
    def __init__(self, controller: Address, dialer: Dialer, count: int, name: str) -> None:
        self.granted: asyncio.Future[Leased] = asyncio.get_running_loop().create_future()
        self.drained: set[int] = set()  # not to be started again
        self._controller = controller
        self._dialer = dialer
        self._deadlines = dialer.deadlines
        self._count = count
        self._name = name
        self._ranks: tuple[int, ...] = ()
        self._retired: list[int] = []
        self._connection: Connection | None = None
        self._standbys = known_standbys(controller)
        self._now = asyncio.get_running_loop().time
        self._led_at = self._now()  # when it last heard a controller that could act

    def retire(self, rank: int) -> None:
        self._retired.append(rank)
        if self._connection:
            self._connection.send(Retire(rank))

    async def hold(self) -> None:
        """Until cancelled. If no lease can be had, `granted` fails."""
        now = self._now
        give_up, told = now() + self._deadlines.patience_s, False
        while True:
            try:
                await self._hold_one_connection()
            except (ConnectionLostError, DeadlineError) as error:
                if now() >= give_up:
                    self._fail(self._no_controller(error))
                elif not (told or self._ranks):
                    told, where = True, str(self._controller)
                    self._dialer.log.info(
                        "waiting for the controller", address=where, why=str(error)
                    )
            except FlodlError as error:
                self._fail(error)
            await asyncio.sleep(min(self._deadlines.heartbeat_s, 1))

    def _no_controller(self, cause: FlodlError) -> DeadlineError:
        return DeadlineError(
            f"No controller answered at {self._controller} within {self._deadlines.patience_s:g} "
            f"s: {cause}. Start `flodl controller`, or check --controller."
        )

    def _fail(self, error: FlodlError) -> None:
        if not self.granted.done():  # later on, the ranks learn of it from their relay
            self.granted.set_exception(error)

    async def _hold_one_connection(self) -> None:
        address, dialer = self._controller, self._dialer
        if self._standbys:
            address = await find_controller(address, self._standbys, dialer)
        # A machine that is cut off does not refuse, and meanwhile a standby may take over.
        limit_s = self._deadlines.peer_s if self._standbys else None
        try:
            async with asyncio.timeout(limit_s):
                connection = await dialer.dial(Service.CONTROLLER, address, self._serve)
        except TimeoutError:
            raise DeadlineError("neither it nor a standby answers") from None
        closed = asyncio.Event()
        connection.on_closed.append(lambda _: closed.set())
        try:
            while not (connection.closed or self._is_in_doubt()):
                connection.send(Seek())  # also its sign of life
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._deadlines.heartbeat_s):
                        await closed.wait()
        finally:
            connection.abort("the launcher stopped")

    def _is_in_doubt(self) -> bool:
        """The controller may have moved, or this host's address may have changed."""
        return self._now() - self._led_at >= self._deadlines.silence_s

    def _serve(self, connection: Connection) -> Parser[None]:
        self._connection, self._led_at = connection, self._now()
        connection.send(Lease(self._count, self._ranks, self._name, bool(self.drained)))
        for rank in self._retired:
            connection.send(Retire(rank))
        while True:
            message, _ = yield from connection.receive()
            if isinstance(message, Refused):
                self._fail(message.failure.error())
            elif isinstance(message, Located):
                self._standbys = message.addresses
                if message.leader and not message.leader.stalled:
                    self._led_at = self._now()
            elif isinstance(message, Retire):
                self.drained.add(message.rank)
            elif not isinstance(message, Leased):
                raise unexpected(message)
            elif not self.granted.done():
                self._ranks = message.ranks
                self.granted.set_result(message)
