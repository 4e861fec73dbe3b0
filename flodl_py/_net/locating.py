"""Finding the controller for a launcher or a command, once a standby may have taken over."""

import asyncio
import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from flodl_py._base.variables import variable
from flodl_py._net.address import Address, is_loopback, parse_address
from flodl_py._net.connection import Connection
from flodl_py._net.dialing import Dialer
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.messages import Located, Seek
from flodl_py._protocol.parsing import Parser
from flodl_py.errors import FlodlError


def names_loopback(address: Address) -> bool:
    """Such an address of another machine would lead to a stranger's port on this one."""
    with contextlib.suppress(ValueError):
        return address.host == "localhost" or is_loopback(address.host)
    return False


def _record_of(origin: Address) -> Path:
    home = variable("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(home) / "flodl" / "standbys" / quote(os.fsencode(str(origin)), safe="")


def known_standbys(origin: Address) -> tuple[str, ...]:
    """Those that a relay of this user has last heard of, for the controller at `origin`."""
    with contextlib.suppress(OSError, UnicodeError):
        return tuple(_record_of(origin).read_text().split())
    return ()


def record_standbys(origin: Address, addresses: tuple[str, ...]) -> None:
    """May raise OSError."""
    record = _record_of(origin)
    if not addresses:
        record.unlink(missing_ok=True)
        return
    record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = record.with_name(f".{os.getpid()}")
    draft.write_text("\n".join(addresses) + "\n")
    draft.replace(record)


async def _ask(address: Address, dialer: Dialer) -> Located | None:
    answer: asyncio.Future[Located | None] = asyncio.get_running_loop().create_future()

    def settle(located: Located | None) -> None:
        if not answer.done():
            answer.set_result(located)

    def ask(connection: Connection) -> Parser[None]:
        connection.on_closed.append(lambda _: settle(None))
        connection.send(Seek())
        while True:
            message, _ = yield from connection.receive()
            settle(message if isinstance(message, Located) else None)

    try:
        connection = await dialer.dial(Service.CONTROLLER, address, ask)
    except FlodlError:
        return None
    try:
        return await answer
    finally:
        connection.abort("it has been asked")


async def find_controller(origin: Address, standbys: Iterable[str], dialer: Dialer) -> Address:
    """Whichever says first that it leads and can act. If none does, `origin`, which has the say."""
    found: asyncio.Future[Address] = asyncio.get_running_loop().create_future()
    visits: dict[Address, asyncio.Task[None]] = {}
    beat_s = dialer.deadlines.heartbeat_s

    async def visit(address: Address) -> None:
        while not found.done():  # again and again, since an election may be under way
            if located := await _ask(address, dialer):
                if located.leader and not located.leader.stalled and not found.done():
                    found.set_result(address)
                spread(located.addresses)
            await asyncio.sleep(beat_s)

    def spread(addresses: Iterable[str]) -> None:
        for text in addresses:
            with contextlib.suppress(FlodlError):
                address = parse_address(text, "A standby's address")
                if address not in visits and (
                    names_loopback(origin) or not names_loopback(address)
                ):
                    visits[address] = asyncio.create_task(visit(address))

    visits[origin] = asyncio.create_task(visit(origin))
    try:
        await asyncio.wait([found], timeout=beat_s)  # the record may be of an earlier run
        spread(() if found.done() else standbys)
        await asyncio.wait([found], timeout=dialer.deadlines.peer_s)
        return found.result() if found.done() else origin
    finally:
        for task in visits.values():
            task.cancel()
        await asyncio.wait(visits.values())
