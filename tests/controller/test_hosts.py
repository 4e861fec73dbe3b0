"""What a controller knows of its hosts, on the state machines alone."""

from benchmarks.controller import round_cost
from flodl_py._base.deadlines import Deadlines
from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.machine import Arrival, Controller
from flodl_py._controller.snapshot import SaveSnapshot, Snapshot
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Send
from flodl_py._protocol.records import WORLD, Call, Contribution, JoinRequest
from flodl_py._reduce.layout import encode_schema

BARRIER = Call("barrier", encode_schema([("float32", (0,))]))
PORT = 40_000


def controller_with_two_hosts(stored, *, ports=(PORT, PORT)):
    arrival = Arrival(0.0, True, PORT)
    controller = Controller(ControllerConfig(2), stored, 0.0, lambda: "run", lambda _: arrival)
    for rank, name in enumerate("ab"):
        sessions = {1: m.SessionReport(JoinRequest(rank, trains=True), bool(stored.members))}
        hello = m.HostHello(name, name, 1, sessions, (), (), (), port=ports[rank])
        controller.receive(name, hello, None, 0.0)
    return controller


def sent(controller, kind):
    sends = (action for action in controller.outbox if isinstance(action, Send))
    return [send.message for send in sends if isinstance(send.message, kind)]


def test_a_drain_outlives_a_restart_and_reaches_the_launcher_that_missed_it():
    first = controller_with_two_hosts(Snapshot())
    first.drain("b", 0.0)
    *_, saved = (action for action in first.outbox if isinstance(action, SaveSnapshot))
    second = controller_with_two_hosts(saved.snapshot)
    second.receive("launcher", m.Lease(1, (1,), "b"), None, 0.0)
    for name in "ab":
        second.receive(name, m.Offers(WORLD, BARRIER, {1: Contribution(1)}), None, 0.0)
    assert {start.plan.outcome.drained for start in sent(second, m.Start)} == {(1,)}
    assert sent(second, m.Retire) == [m.Retire(1)]


def test_a_host_that_comes_through_a_tunnel_is_not_local():
    hosts = controller_with_two_hosts(Snapshot(), ports=(PORT, PORT + 1)).hosts.by_id
    assert [host.is_local for host in hosts.values()] == [True, False]


def members_a_second_after_a_reset(name, *, restarts=False):
    controller = controller_with_two_hosts(Snapshot(), ports=(PORT, PORT + 1))
    controller.closed(name, "its connection was reset", 0.0)
    if restarts:
        controller.receive("new", m.HostHello("new", name, 1, {}, (), (), ()), None, 0.0)
    while (now := controller.deadline) < 1.0:
        controller.heard("b" if name == "a" else "a", now)
        controller.tick(now)
    return sorted(controller.roster.members)


def test_only_a_host_behind_a_tunnel_outlasts_a_reset_and_not_once_its_relay_has_restarted():
    assert members_a_second_after_a_reset("a") == [1]
    assert members_a_second_after_a_reset("b") == [0, 1]
    assert members_a_second_after_a_reset("b", restarts=True) == [0]


def test_after_a_take_over_a_host_that_is_gone_has_only_the_rest_of_its_time():
    first = controller_with_two_hosts(Snapshot())
    *_, saved = (action for action in first.outbox if isinstance(action, SaveSnapshot))
    arrival = Arrival(0.0, True, PORT)
    second = Controller(ControllerConfig(2), saved.snapshot, 0.0, str, lambda _: arrival, 2.5)
    second.tick(0.0)  # with no host in contact yet
    sessions = {1: m.SessionReport(JoinRequest(0, trains=True), True)}
    second.receive("a", m.HostHello("a", "a", 1, sessions, (), (), (), port=PORT), None, 0.0)
    while len(second.roster.members) == 2:
        second.heard("a", now := second.deadline)
        second.tick(now)
    assert 2.5 <= now < 3


def test_a_host_that_has_a_lease_is_not_given_up_before_that_ends():
    controller = Controller(ControllerConfig(1), Snapshot(), 0.0, str, lambda _: Arrival(port=PORT))
    for name, sessions in (("a", {1: m.SessionReport(JoinRequest(0), False)}), ("idle", {})):
        controller.receive(
            name, m.HostHello(name, name, 1, sessions, (), (), (), port=PORT), None, 0
        )
    assert sent(controller, m.RoundLease) == [m.RoundLease((WORLD,), 0.0)]
    controller.closed("a", "its connection was reset", 0.0)
    while controller.has_run:
        controller.heard("idle", now := controller.deadline)
        controller.tick(now)
    assert now == Deadlines().lease_s


def test_the_bytes_that_a_round_costs_the_controller_are_linear_in_the_hosts():
    assert round_cost(256)[1] < 4.1 * round_cost(64)[1]
