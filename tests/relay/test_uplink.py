from flodl_py._base.deadlines import Deadlines
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.messages import Heartbeat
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
