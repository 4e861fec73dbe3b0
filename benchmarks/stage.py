"""Starts daemons and benchmark ranks, on loopback or in namespaces."""

import contextlib
import json
import secrets
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tests.harness.namespaces import Network
from tests.harness.processes import FLODL, Process

MIB = 1 << 20
RANK = [sys.executable, "-m", "benchmarks.rank"]
LONGEST_S = 900


def case(engine: str, rounds: int, nbytes: int = 0, shapes: Sequence[Any] = ()) -> dict[str, Any]:
    return {"engine": engine, "rounds": rounds, "shapes": shapes or [[nbytes // 4]]}


def medians(reports: Sequence[dict[str, Any]], of: str = "seconds") -> list[float]:
    """For each case, the median over the rounds of the ranks' largest figure."""
    by_case = zip(*(report[of] for report in reports), strict=True)
    return [statistics.median(map(max, zip(*ranks, strict=True))) for ranks in by_case]


@dataclass
class Stage:
    controller: Process
    relays: list[Process]
    ranks: list[Process]
    start_rank: Callable[[int], Process]  # one more, on that host

    def reports(self) -> list[dict[str, Any]]:
        return [rank.wait_for("timed", seconds=LONGEST_S) for rank in self.ranks]

    def medians(self, of: str = "seconds") -> list[float]:
        return medians(self.reports(), of)


@contextlib.contextmanager
def staged(
    ranks_on: Sequence[int],
    cases: object,
    *,
    program: Sequence[str] = RANK,
    route: str = "auto",
    transport: str = "auto",
    network: Network | None = None,
    flags: Sequence[object] = (),
) -> Iterator[Stage]:
    """The controller runs on the first host, with these `flags`."""
    with contextlib.ExitStack() as stack:
        shared = {
            "FLODL_SALT": secrets.token_hex(16),
            "FLODL_TRANSPORT": transport,
            "WORLD_SIZE": str(sum(ranks_on)),
            "OMP_NUM_THREADS": "1",
            "GLOO_STORE": f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store",
            "GLOO_SOCKET_IFNAME": "eth0" if network else "lo",
        }

        def start(host: int, command: list[Any], **env: str) -> Process:
            process = Process([*(network.on(host) if network else ()), *command], shared | env)
            stack.callback(process.kill)
            return process

        def start_rank(host: int) -> Process:
            relay = stage.relays[host].wait_for("listening")["address"]
            own = {"RANK": str(len(stage.ranks)), "FLODL_RELAY": relay}
            stage.ranks.append(start(host, [*program, json.dumps(cases)], **own))
            return stage.ranks[-1]

        listen = f"{network.addresses[0]}:1337" if network else "127.0.0.1:0"
        flags = ["--world-size", sum(ranks_on), "--listen", listen, "--route", route, *flags]
        stage = Stage(start(0, [*FLODL, "controller", *flags]), [], [], start_rank)
        flags = ["--controller", stage.controller.wait_for("listening")["address"]]
        for host, count in enumerate(ranks_on):
            own_flags = ["--listen", "127.0.0.1:0", "--name", f"h{host}"]
            stage.relays.append(start(host, [*FLODL, "relay", *flags, *own_flags]))
            for _ in range(count):
                start_rank(host)
        yield stage
