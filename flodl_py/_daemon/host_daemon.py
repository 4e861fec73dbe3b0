"""A host's relay, and on one host the controller too, for as long as ranks need them.

`election.py` runs it as `python -m flodl_py._daemon.host_daemon DOOR_FD PLAN`. It never imports torch.
"""

import asyncio
import contextlib
import io
import socket
import sys
from collections.abc import Iterator

import msgspec
import uvloop

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import get_logger
from flodl_py._base.salt import require_salt
from flodl_py._daemon.controller import start_controller, until_relays_are_gone
from flodl_py._daemon.handle_server import Doorman
from flodl_py._daemon.process import allow_all_descriptors, keep_freed_chunks, stop_signal
from flodl_py._net.address import Address, host_name, listen, local_address
from flodl_py._protocol.records import Failure
from flodl_py._relay.daemon import running_relay
from flodl_py._relay.peer_port import Peering
from flodl_py._rendezvous.daemon_spec import Notice, Plan, Ready
from flodl_py._rendezvous.routes import LOOPBACK
from flodl_py.errors import FlodlError


class _BorrowedStderr(io.TextIOWrapper):
    """It is the first rank's, whose launcher may end while another's ranks still need the relay."""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            super().write(text)
        return len(text)


@contextlib.contextmanager
def _telling_failure(doorman: Doorman) -> Iterator[None]:
    try:
        yield
    except FlodlError as error:
        doorman.tell(Notice(failure=Failure.of(error)))
        raise


async def _keep(plan: Plan, doorman: Doorman) -> None:
    salt, deadlines, log = require_salt(), Deadlines.from_environment(), get_logger("relay")
    # Slurm and systemd signal every process, but ranks need this one to finish their window.
    stop_signal().add_done_callback(
        lambda _: log.warning("stopping after this host's ranks, or at a second signal")
    )
    controller, crashes = plan.controller, []
    async with contextlib.AsyncExitStack() as stack:
        if plan.lead:
            controller, crash = await start_controller(
                stack, plan.lead, controller, salt, deadlines
            )
            log.info("holding the controller", address=str(controller))
            crashes.append(crash)
        sock = listen(Address(LOOPBACK, 0), "FLODL_RELAY")
        ready = Ready(local_address(sock).port, controller.port)
        name = host_name(socket.gethostname())
        peering = Peering(dial_only=plan.lead is not None and plan.lead.alone)
        async with running_relay(sock, controller, name, salt, deadlines, peering) as crashed:
            with _telling_failure(doorman):  # before the ranks see their relay go
                doorman.tell(Notice(ready))
                reasons = [doorman.all_gone, crashed, *crashes]
                for reason in (await asyncio.wait(reasons, return_when="FIRST_COMPLETED"))[0]:
                    reason.result()
        if plan.lead and not plan.lead.alone:  # ranks on other hosts may have rounds left
            await until_relays_are_gone(controller.port, *crashes)


async def _run(door: socket.socket, plan: Plan) -> None:
    doorman = Doorman(door)
    with _telling_failure(doorman):
        await _keep(plan, doorman)


def main() -> None:
    descriptor, plan = sys.argv[1:]
    raw = io.FileIO(2, "w", closefd=False)  # unbuffered, so that only `write` can fail
    sys.stderr = _BorrowedStderr(raw, errors="backslashreplace", write_through=True)
    keep_freed_chunks()
    allow_all_descriptors()
    try:
        uvloop.run(
            _run(socket.socket(fileno=int(descriptor)), msgspec.json.decode(plan, type=Plan))
        )
    except FlodlError as error:
        with contextlib.suppress(FlodlError):  # it may be the log's own setting that is bad
            get_logger("relay").error("stopped", why=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
