"""The controller's own work for a round on the mesh, as hosts are added.

The real state machine plans and commits, and what it says is encoded and encrypted. Sockets are
not counted.
"""

import statistics
import sys
import time

from benchmarks.report import Table, ms
from benchmarks.stage import MIB
from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.machine import Arrival, Controller
from flodl_py._controller.snapshot import Snapshot
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Send
from flodl_py._protocol.frames import Framing
from flodl_py._protocol.record_protection import Encrypted
from flodl_py._protocol.records import WORLD, Call, Contribution, JoinRequest
from flodl_py._reduce.layout import encode_schema

ROUNDS = 7
NOTE = bytes(100)  # about what a training rank sends
CALL = Call("average", encode_schema([("float32", (128 * MIB,))]))


def round_cost(count: int) -> tuple[float, int]:
    """Seconds of CPU, and bytes sent."""
    hosts = tuple(f"{host:016x}" for host in range(count))
    controller = Controller(
        ControllerConfig(count), Snapshot(), 0.0, lambda: "run", lambda _: Arrival()
    )
    for rank, host in enumerate(hosts):
        sessions = {1: m.SessionReport(JoinRequest(rank), False)}
        controller.receive(
            host, m.HostHello(host, host, 1, sessions, (), (), (), None, hosts), None, 0
        )
        controller.outbox.clear()
    for host in hosts:  # a relay has no link to itself
        controller.receive(host, m.Linked(host, False), None, 0)
    framing, costs = Framing(Encrypted(bytes(32)), Encrypted(bytes(32))), []
    for number in range(1, ROUNDS + 1):
        began = time.process_time()
        for host in hosts:
            offers = m.Offers(WORLD, CALL, {1: Contribution(number, 1.0, note=NOTE)})
            controller.receive(host, offers, None, 0)
        sends = (action for action in controller.outbox if isinstance(action, Send))
        plan = next(send.message.plan for send in sends if isinstance(send.message, m.Start))
        assert set(plan.owners) == set(hosts)
        for host in hosts:
            controller.receive(host, m.Held(plan.id), None, 0)
        sends = (action for action in controller.outbox if isinstance(action, Send))
        sent = sum(len(framing.encode(send.message)[0]) for send in sends)
        controller.outbox.clear()
        costs.append(time.process_time() - began)
    return statistics.median(costs), sent


if __name__ == "__main__":
    table = Table("Hosts", "CPU a round", "For each host", "Sent a round", "For each", "Target")
    for size in (4, 16, 64, 256, 1024):
        seconds, nbytes = round_cost(size)
        sent = (f"{nbytes / MIB:.2f} MiB", f"{nbytes / size / 1024:.1f} KiB")
        met = seconds <= 0.15 and nbytes <= 8 * MIB if size == 1024 else None
        target = "" if met is None else "0.15 s and 8 MiB"
        table.row(str(size), ms(seconds), ms(seconds / size), *sent, target, met=met)
    sys.exit(table.missed)
