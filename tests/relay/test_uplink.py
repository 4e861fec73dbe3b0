import pytest

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import Sizing
from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.machine import Arrival, Controller
from flodl_py._controller.snapshot import Snapshot
from flodl_py._protocol.actions import Close, Outbox, Send
from flodl_py._protocol.messages import Heartbeat
from flodl_py._protocol.records import JoinRequest
from flodl_py._relay.machine import Relay
from flodl_py._relay.uplink import Uplink


def test_a_link_that_comes_back_only_one_way_is_replaced():
    uplink = Uplink(Outbox(), Deadlines(), 0.0)
    uplink.replace("link", 0.0)

    def wants_dial_after(beat, now):
        uplink.heard(now)
        uplink.take_beat(beat, now)
        return uplink.wants_dial(now)

    assert not wants_dial_after(Heartbeat(unheard=True), 1.0)  # only a queue on the way up
    assert not wants_dial_after(Heartbeat(), 4.0)
    assert wants_dial_after(Heartbeat(unheard=True), 4.0)
    assert not wants_dial_after(Heartbeat(), 4.2)


def take(machine):
    actions = [action for action in machine.outbox if isinstance(action, Send | Close)]
    machine.outbox.clear()
    return actions


def deliver(actions, link, machine, now):
    for action in actions:
        if action.peer == link and isinstance(action, Close):
            machine.closed(link, "its connection closed", now)
        elif action.peer == link:
            machine.heard(link, now)
            machine.receive(link, action.message, None, now)


@pytest.mark.parametrize("delay_s", [0.0, 0.3])
def test_a_relay_that_replaces_its_link_keeps_its_ranks_though_its_hello_is_late(delay_s):
    controller = Controller(
        ControllerConfig(2), Snapshot(), 0.0, lambda: "run", lambda _: Arrival()
    )
    relays = {name: Relay(name, name, Deadlines(), Sizing(), None, 0.0) for name in ("a", "b")}
    for rank, (name, relay) in enumerate(relays.items()):
        relay.attach("rank", JoinRequest(rank), False, 0.0)
        relay.link(name, None, 0.0)
        deliver(take(relay), name, controller, 0.0)
    deliver(take(controller), "a", relay := relays["a"], 0.0)

    def run_until(end):
        while (now := controller.deadline) <= end:
            controller.heard("b", now)
            controller.tick(now)

    run_until(2.0)
    relay.link("new", None, 2.0)
    sent = take(relay)
    deliver(sent, "a", controller, 2.0)  # two connections keep no order between them
    run_until(2.0 + delay_s)
    deliver(sent, "new", controller, 2.0 + delay_s)
    assert sorted(controller.roster.members) == [0, 1]
    deliver(take(controller), "new", relay, 2.5)
    assert Close("a") in [*sent, *take(relay)]  # the controller's own close may never arrive
