"""A host's relay, and on one host the controller too, for as long as ranks need them.

`_rendezvous/election.py` runs this module, with a listening descriptor and a `HostDaemonSpec`.
"""

import asyncio
import contextlib
import errno
import io
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from flodl_py._base.deadlines import SAME_SIGNAL_S, Deadlines
from flodl_py._base.logs import get_logger
from flodl_py._base.run_name import find_run_name
from flodl_py._base.salt import Salt, require_salt
from flodl_py._controller.config import ControllerConfig
from flodl_py._daemon.controller import assemble_controller
from flodl_py._daemon.handle_server import HandleServer
from flodl_py._daemon.process import first_of, run_daemon, stop_signal
from flodl_py._net.address import Address, host_name, listen, local_address
from flodl_py._protocol.records import Failure
from flodl_py._relay.daemon import running_relay
from flodl_py._relay.peer_port import Peering
from flodl_py._rendezvous.daemon_spec import DaemonPorts, HostDaemonSpec, Lead, Notice
from flodl_py._rendezvous.routes import LOOPBACK
from flodl_py.errors import ConfigError, FlodlError

_POLL_S = 0.05
_HELD = (errno.EADDRINUSE, errno.EWOULDBLOCK)  # a port, and a folder's lock
# What a user of torchrun or Slurm has in place of the controller's flags
_SETTINGS = {
    "--state": "FLODL_STATE",
    "--status": "FLODL_STATUS",
    "--listen": "`flodl controller --listen`, and name it in FLODL_CONTROLLER",
}


class _BorrowedStderr(io.TextIOWrapper):
    """It is the first rank's, whose launcher may end while another's ranks still need the relay."""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            super().write(text)
        return len(text)


@contextlib.contextmanager
def _telling_failure(handles: HandleServer) -> Iterator[None]:
    try:
        yield
    except FlodlError as error:
        handles.tell(Notice(failure=Failure.of(error)))
        raise


async def _lead(
    stack: contextlib.AsyncExitStack, lead: Lead, at: Address, salt: Salt, deadlines: Deadlines
) -> tuple[Address, asyncio.Future[None]]:
    """Starts the controller. The daemon from before a restart may need a moment more to end."""
    now, extras = asyncio.get_running_loop().time, lead.extras
    give_up = now() + deadlines.silence_s
    host = at.host if lead.alone else "::" if ":" in at.host else "0.0.0.0"
    while True:
        controller = assemble_controller(
            ControllerConfig(lead.world_size, None, deadlines),
            Address(host, at.port),
            lambda _: salt,
            state=Path(extras.state) if extras.state else None,
            status=extras.status,
            only_run=find_run_name() if extras.state else None,
        )
        try:
            bound, crashed = await stack.enter_async_context(controller)
            return Address(at.host, bound.port), crashed
        except ConfigError as error:
            if getattr(error.__context__, "errno", None) not in _HELD or now() > give_up:
                text = re.sub("|".join(_SETTINGS), lambda flag: _SETTINGS[flag[0]], str(error))
                raise ConfigError(text) from None
        await asyncio.sleep(_POLL_S)


async def _until_relays_are_gone(port: int, crashed: asyncio.Future[None]) -> None:
    """Each hangs up when its own ranks are gone, and the controller drops one that is silent."""
    while not crashed.done() and any(  # the kernel has no event for this
        link.status == psutil.CONN_ESTABLISHED and link.laddr[1] == port
        for link in psutil.Process().net_connections("tcp")
    ):
        await asyncio.wait([crashed], timeout=_POLL_S)
    if crashed.done():
        crashed.result()


async def _serve(spec: HostDaemonSpec, handles: HandleServer) -> None:
    salt, deadlines, log = require_salt(), Deadlines.from_environment(), get_logger("relay")
    # Slurm and systemd signal every process, but ranks need this one to finish their window.
    stop_signal(same_signal_s=SAME_SIGNAL_S).add_done_callback(
        lambda _: log.warning("stopping after this host's ranks, or at a second signal")
    )
    controller, crashes = spec.controller, []
    async with contextlib.AsyncExitStack() as stack:
        if spec.lead:
            controller, crash = await _lead(stack, spec.lead, controller, salt, deadlines)
            log.info("holding the controller", address=str(controller))
            crashes.append(crash)
        sock = listen(Address(LOOPBACK, 0), "FLODL_RELAY")
        ready = DaemonPorts(local_address(sock).port, controller.port)
        name = host_name(socket.gethostname())
        peering = Peering(dial_only=spec.lead is not None and spec.lead.alone)
        async with running_relay(sock, controller, name, salt, deadlines, peering) as crashed:
            with _telling_failure(handles):  # before the ranks see their relay go
                handles.tell(Notice(ready))
                await first_of(handles.all_gone, crashed, *crashes)
        if spec.lead and not spec.lead.alone:  # ranks on other hosts may have rounds left
            await _until_relays_are_gone(controller.port, *crashes)


async def _run(listener: socket.socket, spec: HostDaemonSpec) -> None:
    handles = HandleServer(listener)
    with _telling_failure(handles):
        await _serve(spec, handles)


def main() -> None:
    listener, spec = socket.socket(fileno=int(sys.argv[1])), sys.argv[2]
    raw = io.FileIO(2, "w", closefd=False)  # unbuffered, so that only `write` can fail
    sys.stderr = _BorrowedStderr(raw, errors="backslashreplace", write_through=True)
    try:
        run_daemon(_run(listener, msgspec.json.decode(spec, type=HostDaemonSpec)))
    except FlodlError as error:
        with contextlib.suppress(FlodlError):  # it may be the log's own setting that is bad
            get_logger("relay").error("stopped", why=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
