"""Serves health, metrics and the page. Nothing here can change a run, so it asks for no salt."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from importlib.resources import files
from typing import TypeAlias

import msgspec
from aiohttp import web

from flodl_py._base.logs import Logger
from flodl_py._net.address import Address, is_loopback, local_address
from flodl_py._protocol.overview import Overview, RelayFacts
from flodl_py._status import metrics

_Body: TypeAlias = Callable[[], bytes | Awaitable[bytes]]
_Routes: TypeAlias = Mapping[str, tuple[str, _Body]]  # the type and body, by path

_HEALTH: _Routes = {"/healthz": ("text/plain", lambda: b"ok\n")}
_PAGE = {
    "/": ("text/html", "index.html"),
    "/page.css": ("text/css", "page.css"),
    "/page.js": ("text/javascript", "page.js"),
    "/words.js": ("text/javascript", "words.js"),
    "/tables.js": ("text/javascript", "tables.js"),
    "/plots.js": ("text/javascript", "plots.js"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:",
    "X-Content-Type-Options": "nosniff",
}
_IDLE_S = 15.0
_WAIT = "wait=1"  # the page's `Prefer` header, from RFC 7240
_WAIT_S = 1.0
_LINGER_S = 0.3  # for a page that is between two requests

# aiohttp logs a traceback for each malformed request, which a port scan would fill the log with.
_SILENT = logging.Logger("flodl status", logging.CRITICAL)


def serving_controller(
    sock: socket.socket, overview: Callable[[], Awaitable[Overview | None]], log: Logger
) -> AbstractAsyncContextManager[None]:
    """`overview` gives None on a standby that has no controller."""

    async def encoded(encode: Callable[[Overview], bytes]) -> bytes:
        if (found := await overview()) is None:
            raise web.HTTPServiceUnavailable(text="This standby has no controller.\n")
        return encode(found)

    folder = files(__package__) / "page"
    page = {path: (kind, (folder / name).read_bytes) for path, (kind, name) in _PAGE.items()}
    live: _Routes = {
        "/status.json": ("application/json", partial(encoded, msgspec.json.encode)),
        "/metrics": (metrics.CONTENT_TYPE, partial(encoded, metrics.of_controller)),
    }
    return _serving(sock, {**_HEALTH, **page, **live}, "/", log)


def serving_relay(
    sock: socket.socket, facts: Callable[[], RelayFacts], log: Logger
) -> AbstractAsyncContextManager[None]:
    live: _Routes = {"/metrics": (metrics.CONTENT_TYPE, lambda: metrics.of_relay(facts()))}
    return _serving(sock, {**_HEALTH, **live}, "/metrics", log)


def _is_own_name(request: web.Request) -> bool:
    """A web site can point its own name at loopback, and so read a page that is served there."""
    try:
        name = request.url.host or ""
        return f".{name}".endswith(".localhost") or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


@contextlib.asynccontextmanager
async def _serving(
    sock: socket.socket, routes: _Routes, home: str, log: Logger
) -> AsyncIterator[None]:
    address = local_address(sock)
    is_private = is_loopback(address.host)
    now, closing = asyncio.get_running_loop().time, asyncio.Event()
    watched_until = 0.0

    async def hold() -> None:
        """So that a page hears how the run ended, even if the controller exits with it."""
        nonlocal watched_until
        watched_until = now() + _WAIT_S + _LINGER_S
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(closing.wait(), _WAIT_S)

    async def answer(kind: str, body: _Body, request: web.Request) -> web.Response:
        if is_private and not _is_own_name(request):
            raise web.HTTPForbidden(text="Ask for this page as localhost, or by its address.\n")
        if request.headers.get("Prefer") == _WAIT:
            await hold()
        try:
            content = made if isinstance(made := body(), bytes) else await made
        except web.HTTPException:
            raise
        except Exception as error:
            log.error("internal error", path=request.path, exc_info=error)
            raise
        return web.Response(
            body=content, headers=_HEADERS | {"Content-Type": f"{kind}; charset=utf-8"}
        )

    app = web.Application()
    for path, (kind, body) in routes.items():
        app.router.add_get(path, partial(answer, kind, body))
    runner = web.AppRunner(
        app, access_log=None, logger=_SILENT, shutdown_timeout=0.1, keepalive_timeout=_IDLE_S
    )
    await runner.setup()
    try:
        await web.SockSite(runner, sock).start()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
        log.info("serving the status", url=f"http://{Address(host, address.port)}{home}")
        yield
    finally:
        closing.set()
        if now() < watched_until:
            await asyncio.sleep(_LINGER_S)
        await runner.cleanup()
