"""Rounds that a relay decides or begins by itself."""

import numpy as np

from flodl_py import PeerFailedError
from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import Sizing
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.records import BY_A_RELAY, WORLD, Call, Contribution, JoinRequest, Outcome
from flodl_py._reduce.layout import encode_schema
from flodl_py._relay.machine import Relay
from flodl_py._relay.peers import Peers
from flodl_py._relay.uplink import Uplink
from tests.harness.cluster import UNMEASURED, each, errors_of
from tests.mesh.kit import average, inputs


def was_begun_by_a_relay(groups):
    return groups[0]._session.last.attempt.incarnation == BY_A_RELAY


def test_rounds_on_one_host_need_no_word_from_the_controller_and_it_hears_of_them(cluster):
    started = cluster([3], proxied=True, scale=UNMEASURED)
    groups, proxy = started.connect_all(), started.proxies[0]
    each(groups, lambda g: g.admit())  # by its end, the lease has come
    proxy.down.hold()
    for size in (2, 1_000_000):
        values = inputs(groups, size)
        mean = np.average([*values.values()], 0, [1, 2, 1])
        assert np.allclose(average(values, [1, 2, 1]), mean, atol=1e-6)
    proxy.down.release()
    assert each(groups, lambda g: g.admit().number) == [4] * 3


def test_a_strict_group_on_one_host_stays_broken(cluster):
    started = cluster([3])
    *groups, leaver = started.connect_all(strict=True)
    each([*groups, leaver], lambda g: g.barrier())
    leaver.close()
    for _ in range(3):
        assert all(
            type(error) is PeerFailedError for error in errors_of(groups, lambda g: g.barrier())
        )


def test_a_repeated_round_begins_at_once_and_a_changed_one_still_gets_its_own_mean(cluster):
    groups = cluster([2, 1], flags=["--route", "star"], scale=UNMEASURED).connect_all()
    begun = []
    for seed, weights in enumerate([[1, 2, 3]] * 3 + [[1, 2, 5]] * 3):
        values = inputs(groups, 100, seed)
        mean = np.average([*values.values()], 0, weights)
        assert np.allclose(average(values, weights), mean, atol=1e-6)
        begun.append(was_begun_by_a_relay(groups))
        each(groups, lambda g: g.barrier())
    assert begun == [False, False, True] * 2


def test_a_link_that_is_sent_on_and_stays_silent_is_given_up_though_no_round_uses_it():
    outbox, deadlines = Outbox(), Deadlines()
    peers = Peers("a", Uplink(outbox, deadlines, 0.0), outbox, deadlines)
    for host in ("silent", "idle"):
        peers.attach(host, host, 0.0)
    peers.send("silent", m.Heartbeat())
    for beat in range(13):
        peers.tick((), 0.0, beat * deadlines.heartbeat_s)
    assert list(peers.by_host) == ["idle"]


def test_a_lease_ends_by_the_time_at_which_the_relay_asked_and_not_that_of_the_answer():
    relay, lease_s = Relay("a", "a", Deadlines(), Sizing(), None, 0.0), Deadlines().lease_s
    relay.link("controller", None, 0.0)
    relay.attach("rank", JoinRequest(0), False, 0.0)
    start, late_s = Outcome("run", WORLD, 0, (0,)), 0.9 * lease_s
    for message in (m.Welcome(1, None), m.Admitted(1, 0, start), m.RoundLease((WORLD,), 0.0)):
        relay.receive("controller", message, None, late_s)
    relay.outbox.clear()
    for number, now in ((1, late_s), (2, lease_s)):
        offer = m.Offer(WORLD, Call("barrier", encode_schema([])), Contribution(number))
        relay.receive("rank", offer, None, now)
    assert [type(send.message) for send in relay.outbox] == [m.Done, m.LeasedRounds, m.Offers]
