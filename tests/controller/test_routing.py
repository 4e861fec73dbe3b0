"""Which route the controller picks, and who owns how much, on links of known speed."""

from collections import Counter
from itertools import permutations

import pytest

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import MIB
from flodl_py._controller.hosts import Hosts
from flodl_py._controller.planning import _pattern
from flodl_py._controller.routing import Router
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.records import CONTROLLER, Bandwidth


def route(mbit, controller=200, unlinked=(), choice="auto", nbytes=16 * MIB, **options):
    hosts, names = Hosts(Outbox(), Deadlines(), 5.0), tuple("abcdefgh"[: len(mbit)])
    for name, speed in zip((CONTROLLER, *names), (controller, *mbit), strict=True):
        hosts.bandwidths[name] = Bandwidth(speed / 8e-6, 0.001)
        if name:
            hosts.expect(name, name, 0.0)
    for one, other in permutations(names, 2):
        hosts.note_link(hosts.by_id[one], other, one + other not in unlinked)
    return Router(hosts, choice, 65536).route(names, nbytes, **options)


def test_links_that_differ_by_noise_share_equally():
    assert route([200, 180, 190, 160]).shares == pytest.approx(dict.fromkeys("abcd", 0.25))


def test_a_slow_host_owns_nothing_and_a_fast_one_more():
    assert route([200, 200, 200, 20]).shares == pytest.approx(dict.fromkeys("abc", 1 / 3))
    shares = route([400, 200, 200, 200]).shares
    assert shares == pytest.approx({"a": 0.7, "b": 0.1, "c": 0.1, "d": 0.1})
    assert Counter(_pattern(shares, 60)) == {"a": 42, "b": 6, "c": 6, "d": 6}


def test_the_star_is_for_brief_rounds_and_for_a_controller_with_a_fast_link():
    assert CONTROLLER in route([200] * 4, nbytes=1024).shares
    assert CONTROLLER in route([200] * 4, controller=1000).shares
    assert CONTROLLER not in route([200] * 4, controller=1000, choice="mesh", nbytes=8).shares


def test_a_small_round_is_not_brief_on_slow_links():
    assert CONTROLLER not in route([1] * 4, controller=1, nbytes=30_000).shares


def test_a_controller_that_may_not_own_the_chunks_forwards_them_if_there_is_no_mesh():
    chosen = route([200] * 3, nbytes=1024, controller_may_own=False)
    assert (set(chosen.shares), chosen.detoured) == (set("abc"), ())
    chosen = route([200] * 3, unlinked=["ab", "ac", "bc"], controller_may_own=False)
    assert (set(chosen.shares), chosen.detoured) == (set("abc"), tuple("abc"))


def test_a_link_counts_only_if_both_ends_report_it():
    chosen = route([200] * 4, unlinked=["ab"])
    assert (set(chosen.shares), chosen.detoured) == ({"c", "d"}, ())


def test_a_host_without_links_goes_through_the_controller_and_the_rest_keep_their_mesh():
    chosen = route([200] * 8, unlinked=["h" + other for other in "abcdefg"])
    assert (set(chosen.shares), chosen.detoured) == (set("abcdefg"), ("h",))
    assert CONTROLLER in route([200] * 2, unlinked=["ab"], choice="mesh").shares
