"""Dialling a daemon from an event loop."""

import asyncio
import socket
from dataclasses import dataclass

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import Logger
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address, is_hopeless
from flodl_py._net.connection import Connection, Serve
from flodl_py._protocol import handshake
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.parsing import Parser
from flodl_py.errors import ConfigError, ConnectionLostError, DeadlineError, FlodlError


async def _connect(address: Address) -> socket.socket:
    loop = asyncio.get_running_loop()
    errors: list[OSError] = []
    for family, kind, _, _, where in await loop.getaddrinfo(*address, type=socket.SOCK_STREAM):
        sock = None
        try:
            sock = socket.socket(family, kind)
            sock.setblocking(False)
            await loop.sock_connect(sock, where)
            # Dialling a closed port in the ephemeral range can connect a socket to itself.
            if sock.getsockname() == sock.getpeername():
                raise ConnectionRefusedError("Connection refused")
            connected, sock = sock, None
            return connected
        except OSError as error:
            errors.append(error)
        finally:
            if sock:
                sock.close()
    raise min(errors, key=is_hopeless)


async def _connect_eagerly(address: Address, deadlines: Deadlines) -> socket.socket:
    """Overlap attempts: the kernel's own retries back off for too long to see a link return."""
    attempts: set[asyncio.Task[socket.socket]] = set()
    try:
        async with asyncio.timeout(deadlines.handshake_s):
            while True:
                attempts.add(asyncio.create_task(_connect(address)))
                done, _ = await asyncio.wait(
                    attempts, timeout=deadlines.heartbeat_s, return_when=asyncio.FIRST_COMPLETED
                )
                if done:
                    first = min(done, key=lambda task: task.exception() is not None)
                    attempts.remove(first)
                    return first.result()
    finally:
        for task in attempts:
            if not task.cancel() and task.exception() is None:
                task.result().close()


@dataclass(frozen=True)
class Dialer:
    salt: Salt
    deadlines: Deadlines
    log: Logger

    async def dial(self, service: Service, address: Address, serve: Serve) -> Connection:
        """One try. `serve` takes over the connection as soon as both sides have proved the salt.

        Raises ConnectionLostError or DeadlineError where another try may succeed.
        """
        loop, deadlines = asyncio.get_running_loop(), self.deadlines
        settled = asyncio.Event()

        def parse(connection: Connection) -> Parser[None]:
            connection.framing = yield from handshake.dial(
                connection.write, self.salt, service, loopback=connection.loopback
            )
            settled.set()
            yield from serve(connection)

        connection = Connection(parse, self.log, deadlines.handshake_s)
        connection.on_closed.append(lambda _: settled.set())  # which may be before `parse` starts
        try:
            if service is Service.CONTROLLER:
                sock = await _connect_eagerly(address, deadlines)
            else:  # there may be hundreds of peers behind firewalls, and no round waits for one
                sock = await asyncio.wait_for(_connect(address), deadlines.handshake_s)
            await loop.create_connection(lambda: connection, sock=sock)
            try:
                async with asyncio.timeout(deadlines.handshake_s):
                    await settled.wait()
            except BaseException:
                connection.abort("the handshake did not finish")
                raise
        except TimeoutError:
            raise DeadlineError(f"no answer within {deadlines.handshake_s:g} s") from None
        except OSError as error:
            if is_hopeless(error):
                raise ConfigError(
                    f"Cannot dial the {service.name.lower()} at {address}: {error}. "
                    "Does this host have IPv6?"
                ) from None
            raise ConnectionLostError(str(error)) from None
        if connection.framing is None:
            if isinstance(connection.error, FlodlError):
                raise connection.error
            raise ConnectionLostError("the connection closed during the handshake")
        return connection
