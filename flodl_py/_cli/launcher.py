"""`flodl run`: a relay and some ranks on this host, and a controller unless one is named."""

import asyncio
import contextlib
import os
import signal
import socket
from contextlib import AbstractAsyncContextManager
from typing import Any

import uvloop

from flodl_py._base.deadlines import SAME_SIGNAL_S, Deadlines
from flodl_py._base.logs import get_logger
from flodl_py._base.salt import Salt
from flodl_py._cli.children import Children
from flodl_py._cli.devices import usable_gpus
from flodl_py._cli.lease import RankLease
from flodl_py._cli.rank_ending import RankEnding
from flodl_py._cli.settings import LaunchSettings
from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.state_folder import StateFolder
from flodl_py._daemon.controller import assemble_controller
from flodl_py._daemon.process import stop_signal
from flodl_py._net.address import ANY_LOOPBACK_PORT, Address, listen, local_address
from flodl_py._net.dialing import Dialer
from flodl_py._rendezvous.stored_salts import salt_for

_RESTART_PAUSE_S = 0.2  # keeps a relay that dies at once from spinning


def launch(settings: LaunchSettings) -> int:
    """Returns the exit status."""
    if settings.state and settings.controller:  # now, or the relay would start again and again
        StateFolder(settings.state).close()
    elif settings.state and settings.origin:  # now, and not once the script has loaded its model
        CheckpointStore(settings.state).refuse_if_no_origin(settings.run, settings.origin)
    return uvloop.run(_Launcher(settings).run())


def _describe_exit(status: int) -> str:
    return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or "a signal"


class _Launcher:
    def __init__(self, settings: LaunchSettings) -> None:
        self._settings = settings
        self._log = get_logger("launcher")
        self._deadlines = Deadlines.from_environment()
        self._salt = salt_for(settings.controller) if settings.controller else Salt.generate()
        self._gpus = usable_gpus()
        self._count = settings.ranks or len(self._gpus) or 1
        self._stop_ranks = asyncio.Event()
        self._stop_relay = asyncio.Event()

    async def run(self) -> int:
        stopped = stop_signal(signal.SIGHUP, same_signal_s=SAME_SIGNAL_S)
        reasons_to_stop: list[asyncio.Future[Any]] = [stopped]
        async with contextlib.AsyncExitStack() as stack:
            controller = self._settings.controller
            if controller is None:
                controller, crash = await stack.enter_async_context(self._own_controller())
                reasons_to_stop.append(crash)
            for reason in reasons_to_stop:
                reason.add_done_callback(lambda _: self._stop_ranks.set())
            dialer = Dialer(self._salt, self._deadlines, self._log)
            lease = RankLease(controller, dialer, self._count, self._settings.name)
            stack.callback(asyncio.create_task(lease.hold()).cancel)
            await asyncio.wait([lease.granted, *reasons_to_stop], return_when="FIRST_COMPLETED")
            statuses = await self._supervise(controller, lease) if lease.granted.done() else [1]
            for crashed in reasons_to_stop[1:]:
                if crashed.done():
                    crashed.result()
        if any(statuses) and stopped.done():
            return 128 + stopped.result()
        return next((status if status > 0 else 1 for status in statuses if status), 0)

    def _own_controller(self) -> AbstractAsyncContextManager[tuple[Address, asyncio.Future[None]]]:
        return assemble_controller(
            ControllerConfig(self._count, self._settings.max_wait_s, self._deadlines),
            ANY_LOOPBACK_PORT,
            lambda _: self._salt,
            state=self._settings.state,
            status=self._settings.status,
            checkpoint_every_s=self._settings.checkpoint_every_s,
            only_run=self._settings.run,
        )

    async def _supervise(self, controller: Address, lease: RankLease) -> list[int]:
        leased = lease.granted.result()
        # The launcher keeps the relay's socket, so ranks can dial it even while the relay restarts.
        with (
            listen(ANY_LOOPBACK_PORT, "flodl relay") as sock,
            contextlib.closing(Children()) as children,
        ):
            shared = os.environ | {
                "FLODL_CONTROLLER": str(controller),
                "FLODL_RELAY": str(local_address(sock)),
                "FLODL_SALT": self._salt.secret.hex(),
            }
            environment = self._rank_defaults() | shared
            environment["FLODL_RUN"] = self._settings.run
            if self._settings.origin:
                environment["FLODL_FROM"] = self._settings.origin
            environment["FLODL_GRACE_FILE"] = children.grace_file
            environment["WORLD_SIZE"] = str(leased.world_size)
            environment["LOCAL_WORLD_SIZE"] = str(self._count)
            if self._gpus:  # so that `cuda:LOCAL_RANK` is one that works
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus)
            relay = asyncio.create_task(self._keep_relay(children, sock, shared))
            statuses = await asyncio.gather(
                *(
                    self._keep_rank(children, lease, rank, environment | {"LOCAL_RANK": str(local)})
                    for local, rank in enumerate(leased.ranks)
                )
            )
            children.release()
            if self._settings.stands_by:  # it may be the controller, which other hosts still need
                stopped = asyncio.create_task(self._stop_ranks.wait())
                await asyncio.wait([relay, stopped], return_when="FIRST_COMPLETED")
                stopped.cancel()
            self._stop_relay.set()
            await relay
        return statuses

    def _rank_defaults(self) -> dict[str, str]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return {
            "OMP_NUM_THREADS": str(max((cores or 1) // self._count, 1)),
            "PYTHONUNBUFFERED": "1",  # their output is a pipe
        }

    async def _keep_relay(
        self, children: Children, sock: socket.socket, environment: dict[str, str]
    ) -> None:
        arguments = ["-m", "flodl_py", "relay", "--listen-fd", str(sock.fileno())]
        arguments += [f"--name={self._settings.name}", "--status=off"]
        arguments += self._settings.peering.flags()
        if self._settings.stands_by:
            arguments.append(f"--state={self._settings.state}")
        while not children.is_released:
            status = await children.run(
                arguments,
                environment,
                self._stop_relay,
                descriptors=[sock.fileno()],
                grace_s=self._settings.stop_grace_s if self._settings.stands_by else None,
                outlasts=True,
            )
            if not children.is_released:
                self._log.warning("restarting the relay", why=_describe_exit(status))
                await asyncio.sleep(_RESTART_PAUSE_S)

    async def _keep_rank(
        self, children: Children, lease: RankLease, rank: int, environment: dict[str, str]
    ) -> int:
        for restarts in range(self._settings.max_restarts + 1):
            own = environment | {"RANK": str(rank), "FLODL_RESTARTS": str(restarts)}
            ending = RankEnding(rank, own["FLODL_RELAY"], self._salt)
            status = await children.run(
                self._settings.command,
                own,
                self._stop_ranks,
                prefix=f"[rank {rank}] ",
                on_error_line=ending.note_line,
                grace_s=self._settings.stop_grace_s,
            )
            if not status or self._stop_ranks.is_set() or rank in lease.drained:
                break
            await ending.report(status)
            left = self._settings.max_restarts - restarts
            self._log.error(
                "rank failed", rank=rank, why=_describe_exit(status), restarts_left=left
            )
        lease.retire(rank)
        return status
