import asyncio
import threading

import numpy as np
import pytest
import uvloop

import flodl_py
from tests.harness.cluster import in_background


async def connect_all(started):
    relay = started.relay_of(0)
    ranks = range(len(started.homes))
    return await asyncio.gather(*(flodl_py.connect_async(relay, r, started.salt) for r in ranks))


async def test_several_ranks_share_one_loop(cluster):
    assert isinstance(asyncio.get_running_loop(), uvloop.Loop)

    async def work(group):
        async with group:
            mean, total, copy = (np.full(200_000, group.rank + 1.0) for _ in range(3))
            done = await group.average([mean], weight=group.rank * 2 + 1)
            await group.all_reduce([total])
            await group.broadcast([copy], root=1)
            await group.admit()
            gathered = await group.all_gather(np.array(group.rank))
            members = group.members
            await group.barrier()
        with pytest.raises(flodl_py.ConnectionLostError):
            await group.barrier()
        return done.mass, mean[-1], total[-1], copy[-1], list(gathered), members

    results = await asyncio.gather(*map(work, await connect_all(cluster([2]))))
    assert results == [(4, 1.75, 3, 2, [0, 1], (0, 1))] * 2
    assert "flodl" not in [thread.name for thread in threading.enumerate()]


async def test_a_cancelled_rank_leaves_with_its_tensors_as_they_were(cluster):
    started = cluster([2], scale=0.2)
    first, second = await connect_all(started)
    values = np.ones(3)
    waiting = asyncio.create_task(first.average([values]))
    await asyncio.wrap_future(in_background(started.controller.wait_for, "waiting for late ranks"))
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting
    started.controller.wait_for("rank lost", rank=0)
    assert (await second.average([np.zeros(3)])).ranks == (1,)
    assert (values == 1).all()
    await asyncio.gather(first.close(), second.close())


async def test_cancelling_a_connect_frees_the_rank(cluster):
    started = cluster([2])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(flodl_py.connect_async(started.relay_of(0), 0, started.salt), 0.3)
    groups = await connect_all(started)
    assert [group.members for group in groups] == [(0, 1)] * 2
    await asyncio.gather(*(group.close() for group in groups))
