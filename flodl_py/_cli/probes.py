"""What `flodl doctor` and `flodl invite` try on the network. None of it joins a run."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import structlog

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import Sizing
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address, parse_address
from flodl_py._net.connection import Connection
from flodl_py._net.dialing import Dialer
from flodl_py._net.locating import find_controller, known_standbys
from flodl_py._protocol.actions import Outbox, Send, unexpected
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.link_probe import LinkProber
from flodl_py._protocol.messages import Echo
from flodl_py._protocol.overview import HostView
from flodl_py._protocol.parsing import Parser
from flodl_py._protocol.records import Bandwidth
from flodl_py._rendezvous.stored_salts import salt_for
from flodl_py.errors import (
    AuthenticationError,
    ConfigError,
    ConnectionLostError,
    DeadlineError,
    FlodlError,
)

_DIALS_AT_ONCE = 64


def _dialer(salt: Salt) -> Dialer:
    deadlines = Deadlines.from_environment()
    impatient = replace(deadlines, handshake_s=deadlines.silence_s)
    unheard = structlog.wrap_logger(structlog.ReturnLogger())  # the findings say it instead
    return Dialer(salt, impatient, unheard)


def _listen_idly(connection: Connection) -> Parser[None]:
    while True:
        yield from connection.receive()


async def shake_hands(service: Service, address: Address, salt: Salt) -> None:
    (await _dialer(salt).dial(service, address, _listen_idly)).abort("that was all")


async def locate(named: Address, salt: Salt) -> Address:
    """Where the controller answers now. That is elsewhere if a standby is named or took over."""
    if not (standbys := known_standbys(named)):
        await shake_hands(Service.CONTROLLER, named, salt)  # so that a failure is told at once
    found = await find_controller(named, standbys, _dialer(salt))
    await shake_hands(Service.CONTROLLER, found, salt)
    return found


async def find_unreachable(hosts: Sequence[HostView], salt: Salt) -> list[tuple[HostView, str]]:
    failures, room = [], asyncio.Semaphore(_DIALS_AT_ONCE)

    async def try_one(host: HostView) -> None:
        async with room:
            try:
                address = parse_address(host.address or "", "Its address")
                await shake_hands(Service.PEER, address, salt)
            except FlodlError as error:
                failures.append((host, str(error)))

    await asyncio.gather(*map(try_one, hosts))
    return failures


async def why_silent(controllers: Sequence[Address]) -> dict[Address, str]:
    """Those at which nothing answers. Any salt will do, since a refusal is an answer."""
    failures = {}

    async def try_one(address: Address) -> None:
        salt = Salt.generate()
        with contextlib.suppress(ConfigError):  # the right one spares the controller a warning
            salt = salt_for(address)
        try:
            await shake_hands(Service.CONTROLLER, address, salt)
        except AuthenticationError:
            pass
        except FlodlError as error:
            failures[address] = str(error)

    await asyncio.gather(*map(try_one, controllers))
    return failures


async def measure_link(controller: Address, salt: Salt) -> Bandwidth:
    deadlines, outbox, ended = Deadlines.from_environment(), Outbox(), asyncio.Event()
    prober, now = LinkProber(outbox, deadlines, Sizing()), asyncio.get_running_loop().time

    def measure(connection: Connection) -> Parser[None]:
        connection.on_closed.append(lambda _: ended.set())
        prober.begin([connection], now())
        while not prober.found:
            while outbox:
                probe = cast(Send, outbox.popleft())
                connection.send(probe.message, probe.payload)
            echo, _ = yield from connection.receive()
            if not isinstance(echo, Echo):
                raise unexpected(echo)
            prober.echoed(connection, echo, now())
        ended.set()
        yield from _listen_idly(connection)

    connection = await _dialer(salt).dial(Service.CONTROLLER, controller, measure)
    try:
        await asyncio.wait_for(ended.wait(), deadlines.write_s)
    except TimeoutError:
        raise DeadlineError(
            f"The link to {controller} could not be measured within {deadlines.write_s:g} s. "
            "If small messages pass and large ones do not, check its MTU."
        ) from None
    finally:
        connection.abort("the link is measured")
    if prober.found is None:
        raise ConnectionLostError(f"The link to {controller} closed while it was measured.")
    return prober.found
