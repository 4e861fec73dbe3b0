"""Exchanges and agreements over real relays."""

import asyncio
import contextlib
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import flodl_py
from flodl_py import Agreement, ConfigError
from flodl_py.testing import LocalWorld
from tests.client.exchange.kit import assert_agreed, assert_named, rows, swap
from tests.harness.cluster import Cluster, each, errors_of, in_background
from tests.harness.processes import PATIENCE_S, ROOT, flodl

TOPOLOGIES = {
    "one host": ([2], "auto"),
    "two hosts": ([2, 2], "auto"),
    "socket": ([3, 1], "socket"),
}


@pytest.fixture(scope="module", params=TOPOLOGIES)
def groups(request):
    ranks_on, transport = TOPOLOGIES[request.param]
    with contextlib.closing(Cluster(ranks_on, scale=4)) as cluster:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FLODL_TRANSPORT", transport)
            connected = cluster.start().connect_all()
        yield connected
    cluster.assert_no_internal_errors()


@pytest.mark.parametrize(
    ("cap", "count"), [(None, None), (None, 0), (100, None), (None, 150_001), (1 << 20, 150_001)]
)
def test_rows_reach_their_ranks(groups, cap, count):
    each(groups, partial(swap, cap=cap, count=count))


def rounds_of(groups, call):
    before = groups[0]._session.last.number
    each(groups, call)
    return groups[0]._session.last.number - before


def test_rows_go_with_their_sizes_once_every_rank_is_known_to_have_room(groups):
    def gather(group, count):
        arrived = group.exchange({0: rows(group.rank, 0, count if group.rank else 1)})
        assert group.rank or np.array_equal(arrived[1], rows(1, 0, count))

    assert rounds_of(groups, swap) == 1
    assert rounds_of(groups, partial(gather, count=100_000)) == 3  # far more than rank 0 sends
    assert rounds_of(groups, partial(gather, count=100_000)) == 1
    assert rounds_of(groups, partial(swap, cap=100, count=50)) > 3


def test_a_rank_that_has_named_its_room_does_not_fail_alone_afterwards(cluster, monkeypatch):
    groups, free = cluster([2]).connect_all(), [0, 0, 1 << 40, 1 << 40]
    monkeypatch.setattr("flodl_py._client.exchange_buffers._UNCHECKED_BYTES", 0)
    monkeypatch.setattr("flodl_py._client.exchange_buffers.available_bytes", free.pop)
    assert rounds_of(groups, swap) == 1


def test_a_result_outlives_the_next_call(groups):
    def twice(group):
        first = group.exchange({0: rows(group.rank, 0, 50_000)})
        swap(group, count=60_000)
        return first

    for source, got in each(groups, twice)[0].items():
        assert np.array_equal(got, rows(source, 0, 50_000))


def test_calls_from_two_threads_do_not_interleave(groups):
    each([*groups, *groups], partial(swap, cap=200))


def test_a_subgroup_exchanges_on_its_own(groups):
    ends = [groups[0], groups[-1]]
    each(ends, lambda group: swap(group.subgroup([end.rank for end in ends])))


def test_bad_input_on_one_rank_is_agreed(groups):
    errors = errors_of(groups, lambda group: swap(group, cap=-1 if group.rank == 1 else None))
    assert_agreed(errors, 1, ConfigError, "max_chunk_bytes")


@pytest.mark.parametrize("collective", [swap, lambda group: group.all_reduce([np.ones(1 << 18)])])
def test_a_failed_step_is_agreed(groups, collective):
    def work(group):
        Agreement(group).run([int, lambda: 1 / (group.rank - 1), partial(collective, group)])

    assert_agreed(errors_of(groups, work), 1, ZeroDivisionError, step=1)
    each(groups, swap)


def test_a_local_world_gives_the_same_results(groups):
    def everything(group):
        rank, size = group.rank, len(group.members)
        floats = [np.arange(8, dtype=kind) * (rank + 1) for kind in ("f4", "f2", "f8")]
        floats[0][0] = np.nan if rank == 0 else 1
        done = group.average(floats, weight=rank + 1)
        idle = group.average([np.ones(1)], weight=0)
        bits, sent = np.array([1 << rank]), np.full(3, rank)
        group.all_reduce([bits], "xor")
        group.broadcast([sent], root=size - 1)
        gathered = np.stack(list(group.all_gather(np.array([rank])).values()))
        arrays = [*floats, bits, sent, gathered, group.reduce_scatter(np.arange(8) * rank, "max")]
        return done.mass, done.ranks, done.rejected, idle.mass, [x.tolist() for x in arrays]

    assert LocalWorld(len(groups)).run(everything) == each(groups, everything)


def test_a_rank_killed_between_chunks_fails_the_survivors_alike(cluster):
    started = cluster([2, 1])
    doomed = started.remote(2)
    doomed.begin("g = flodl_py.connect()")
    survivors = each([0, 1], started.connect)
    doomed.finish()
    exchanges = [in_background(swap, group, 48, 8) for group in survivors]
    doomed.begin(
        "g._runner.faults.check = lambda at: at == 'chunk' and os.kill(os.getpid(), 9)\n"
        "g.exchange({rank: np.ones((8, 3), int) for rank in g.members})"
    )
    assert_named([exchange.exception(PATIENCE_S) for exchange in exchanges], 2)
    each(survivors, swap)
    survivors[1].close()
    assert_named(errors_of(survivors[:1], swap), 1)


async def test_an_async_group_exchanges(cluster):
    started = cluster([2])

    async def work(rank):
        async with await flodl_py.connect_async(
            started.relay_of(rank), rank, started.salt
        ) as group:
            return await group.exchange({1 - rank: rows(rank, 1 - rank)}, max_chunk_bytes=500)

    first, second = await asyncio.gather(work(0), work(1))
    assert np.array_equal(first[1], rows(1, 0)) and np.array_equal(second[0], rows(0, 1))


def test_the_manuals_examples_run(tmp_path):
    page = (ROOT / "docs/exchange.md").read_text()
    *for_ranks, for_a_test = re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)
    (tmp_path / "example.py").write_text("\n".join(for_ranks))
    result = flodl("run", "-n", 2, tmp_path / "example.py")
    assert for_ranks and result.returncode == 0, result.stderr
    subprocess.run([sys.executable, "-c", for_a_test], check=True, timeout=PATIENCE_S)
