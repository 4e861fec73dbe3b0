"""Accepts connections, and ends them all when the daemon stops."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import Logger
from flodl_py._net.connection import Connection, Serve
from flodl_py._protocol.parsing import Parser


@contextlib.asynccontextmanager
async def accepting(
    sock: socket.socket, serve: Serve, deadlines: Deadlines, log: Logger
) -> AsyncIterator[None]:
    connections: set[Connection] = set()

    def track(connection: Connection) -> Parser[None]:
        connections.add(connection)
        connection.on_gone.append(lambda: connections.discard(connection))
        return serve(connection)

    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(track, log, deadlines.handshake_s), sock=sock, backlog=socket.SOMAXCONN
    )
    try:
        yield
    finally:
        server.close()
        for connection in list(connections):
            connection.abort("the daemon stopped")
