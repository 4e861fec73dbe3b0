"""Subgroups and reduce_scatter."""

import gc

import numpy as np
import pytest
import torch

import flodl_py
from flodl_py import ConfigError, ConnectionLostError, PeerFailedError, SchemaMismatchError
from tests.harness.cluster import each, errors_of, in_background


def total(group, size=1):
    values = np.full(size, 10**group.rank)
    group.all_reduce([values])
    assert values.min() == values.max()
    return values[0]


def split(groups, ranks):
    return [groups[rank].subgroup(ranks) for rank in ranks]


def test_subgroups_run_apart_from_each_other_and_from_the_whole(cluster):
    groups = cluster([2, 2]).connect_all()
    assert groups[1].subgroup([0, 2]) is None
    even, again, low = split(groups, [0, 2]), split(groups, [2, 0])[::-1], split(groups, [0, 1, 2])
    assert (even[1].rank, even[1].members) == (2, (0, 2))
    waiting = in_background(total, even[0], 300_000)
    assert each(again, total) == [101] * 2
    assert each([*low, *groups], lambda g: total(g, 300_000)) == [111] * 3 + [1111] * 4
    assert (total(even[1], 300_000), waiting.result(60)) == (101, 101)
    assert each([group.subgroup([1, 2]) for group in low[1:]], total) == [110] * 2
    assert total(groups[3].subgroup([3])) == 1000


def test_a_subgroup_shrinks_with_a_loss_and_ends_with_its_rank(cluster):
    groups = cluster([2, 2]).connect_all()
    subgroups = split(groups, [0, 1, 2, 3])
    subgroups[0].close()
    assert each(subgroups[1:], total) == [1110] * 3
    assert each(groups, total) == [1111] * 4
    groups[3].close()
    assert each(subgroups[1:3], total) == [110] * 2
    with pytest.raises(ConnectionLostError):
        total(subgroups[3])


def test_a_strict_subgroup_fails_only_for_its_own_ranks(cluster):
    groups = cluster([2, 2]).connect_all(strict=True)
    low, high = split(groups, [0, 1]), split(groups, [2, 3])
    groups[3].close()
    with pytest.raises(PeerFailedError, match="without rank 3"):
        high[0].barrier()
    assert each(low, total) == [11] * 2


def test_subgroups_outlive_the_controller(cluster, tmp_path):
    hosts = cluster([2, 1], flags=["--state", tmp_path])
    groups = hosts.connect_all()
    old = split(groups, [0, 1, 2])
    assert each(old, total) == [111] * 3
    hosts.controller.kill()
    old[0].close()
    new = split(groups, [0, 2])
    calls = [in_background(total, group) for group in (*old[1:], *new)]
    hosts.start_controller()
    assert [call.result(60) for call in calls] == [110, 110, 101, 101]
    assert [r.number for r in each(old[1:], lambda g: g.all_reduce([]))] == [3, 3]


def test_a_rank_that_rejoins_meets_the_others_in_a_new_subgroup(cluster):
    hosts = cluster([1, 1])
    groups = hosts.connect_all()
    old = split(groups, [0, 1])
    groups[1].close()
    hosts.controller.wait_for("rank left")
    back = in_background(hosts.connect, 1)
    hosts.controller.wait_for("rank waits for admit()")
    groups[0].admit()
    assert each(split([groups[0], back.result(60)], [0, 1]), total) == [11] * 2
    assert total(old[0]) == 1


def test_a_subgroup_keeps_its_parent_alive_and_checks_its_ranks(cluster):
    hosts = cluster([1])
    for connect in (flodl_py.connect, lambda: flodl_py.connect(hosts.relay_of(0), 0, hosts.salt)):
        subgroup = connect().subgroup([0])
        gc.collect()
        assert total(subgroup) == 1
        for bad in ([], [0, 0], [0, 5], [-1], 0, ["0"]):
            with pytest.raises(ConfigError):
                subgroup.subgroup(bad)
        with pytest.raises(ConfigError, match="cannot grow"):
            subgroup.admit()


async def test_the_asyncio_front_has_both():
    async with await flodl_py.connect_async() as group, await group.subgroup([0]) as subgroup:
        assert (await subgroup.reduce_scatter(np.arange(3))).tolist() == [0, 1, 2]


def test_reduce_scatter_gives_each_member_its_slice(cluster):
    groups = cluster([2, 1]).connect_all()
    whole = torch.arange(600_000.0).reshape(100_000, 6).T
    slices = each(groups, lambda g: g.reduce_scatter(whole * (g.rank + 1), "max"))
    assert torch.equal(torch.cat(slices), whole * 3)
    assert each(groups, lambda g: g.reduce_scatter(np.ones((3, 0))).shape) == [(1, 0)] * 3
    for shape in ((4,), ()):
        for error in errors_of(groups, lambda g, shape=shape: g.reduce_scatter(np.ones(shape))):
            assert "3 equal slices" in str(error)
    mixed = errors_of(groups, lambda g: (g.reduce_scatter if g.rank else g.all_reduce)(np.ones(3)))
    assert all(isinstance(error, SchemaMismatchError) for error in mixed)
    groups.pop().close()
    assert [error.rank for error in errors_of(groups, lambda g: g.reduce_scatter(whole))] == [2, 2]
    assert torch.equal(torch.cat(each(groups, lambda g: g.reduce_scatter(whole))), whole * 2)


@pytest.mark.parametrize("route", ["star", "mesh"])
def test_an_all_to_all_round_takes_each_block_to_its_rank(cluster, route):
    hosts = cluster([2, 1, 1], flags=["--route", route], reach=["direct", *["dial-only"] * 2])
    groups, rng = hosts.connect_all(), np.random.default_rng(0)
    for most in (3, 5000, 3_000_000):
        sizes = rng.integers(0, most, (4, 4)) * rng.integers(0, 2, (4, 4))
        data = [[rng.integers(0, 256, size, np.uint8) for size in row] for row in sizes]

        def call(group, data=data):
            received = group._runner.all_to_all(dict(enumerate(data[group.rank])))
            return {r: got.tobytes() for r, got in received.items()}

        for rank, got in enumerate(each(groups, call)):
            assert got == {r: row[rank].tobytes() for r, row in enumerate(data) if len(row[rank])}


def test_subgroups_still_pair_up_after_a_failed_admit_or_step(cluster):
    def make_after_failures(group):
        group.subgroup([0, 1])
        with pytest.raises(SchemaMismatchError):
            (group.barrier if group.rank else group.admit)()
        assert total(group.subgroup([0, 1])) == 11
        with pytest.raises((ZeroDivisionError, PeerFailedError)):
            flodl_py.Agreement(group).run([lambda: 1 / group.rank and group.subgroup([0, 1])])
        return total(group.subgroup([0, 1]))

    assert each(cluster([2]).connect_all(), make_after_failures) == [11] * 2


def test_no_rank_passes_a_barrier_that_a_failed_step_never_reached(cluster):
    passed = []

    def step(group):
        if group.rank == 2:
            raise OSError("the disk is full")
        group.barrier()
        passed.append(group.rank)

    groups = cluster([3]).connect_all()
    *others, own = errors_of(groups, lambda g: flodl_py.Agreement(g).run([lambda: step(g)]))
    assert ([error.rank for error in others], type(own), passed) == ([2, 2], OSError, [])
