"""What an exchange delivers, and in how many rounds."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import flodl_py
from flodl_py._client.chunk_schedule import ChunkSchedule
from flodl_py.testing import LocalWorld
from tests.client.exchange.kit import kinds, rows, swap

ROW_BYTES = 24


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_an_exchange_is_a_size_swap_one_vote_and_one_chunk(size):
    world = LocalWorld(size)
    world.run(swap)
    assert kinds(world) == ["sizes", "vote"] + ["chunk"] * (size > 1)


def test_a_world_of_one_returns_a_copy():
    with flodl_py.connect() as group:
        sent = rows(0, 0, 4)
        got = group.exchange({0: sent}, max_chunk_bytes=1)[0]
        assert (got == sent).all() and not np.shares_memory(got, sent)
        assert group.exchange({}) == {}


def test_an_empty_tensor_arrives_and_an_omitted_one_does_not():
    plans = [{1: np.empty((0, 2), "f4"), 2: np.ones((1, 2), "f4")}, {}, {}]
    got = LocalWorld(3).run(lambda group: group.exchange(plans[group.rank]))
    shapes = [{rank: (x.shape, x.dtype) for rank, x in each.items()} for each in got]
    assert shapes == [{}, {0: ((0, 2), "f4")}, {0: ((1, 2), "f4")}]


def test_rows_without_elements_keep_their_count():
    world = LocalWorld(2)
    got = world.run(lambda group: group.exchange({1 - group.rank: np.empty((5, 0))}))
    assert got[0][1].shape == got[1][0].shape == (5, 0)
    assert "chunk" not in kinds(world)


@pytest.mark.parametrize("dtype", [bool, "u1", ">i4", "f2", ml_dtypes.bfloat16, "c16"])
@pytest.mark.parametrize("cap", [None, 7])
def test_any_dtype_and_strides_arrive_exactly(dtype, cap):
    def make(rank):
        return (np.arange(60).reshape(3, 4, 5) % (rank + 3)).astype(dtype).T[::-2]

    got = LocalWorld(2).run(lambda g: g.exchange({0: make(g.rank), 1: make(g.rank)}, cap))
    assert all((each[rank] == make(rank)).all() for each in got for rank in (0, 1))
    assert got[0][1].dtype == np.dtype(dtype).newbyteorder("=") and got[0][1].flags.writeable


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_tensors_come_back_as_torch_tensors(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    sent = torch.arange(12, dtype=torch.bfloat16, device=device).view(3, 4).t().requires_grad_()
    plans = [{0: sent[:1], 1: sent, 2: sent[1:]}, {0: sent}, {}]
    got = LocalWorld(3).run(lambda group: group.exchange(plans[group.rank], 8))
    assert torch.equal(got[0][0], sent[:1]) and torch.equal(got[0][1], sent)
    assert torch.equal(got[1][0], sent)
    assert torch.equal(got[2][0], sent[1:].cpu())  # it passed no tensor to name a device


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("share", "chunks"), [(1, 1), (0.999, 2), (0.5, 2), (0.26, 4), (0.24, 8), (1 / 64, 64)]
)
def test_the_fewest_power_of_two_chunks_fit_the_cap(size, share, chunks):
    cap = int((size - 1) * 64 * ROW_BYTES * share)
    world = LocalWorld(size)
    world.run(lambda group: swap(group, cap, count=64))
    assert kinds(world) == ["sizes", "vote"] + ["chunk"] * chunks
    assert max(max(traffic.received.values()) for traffic in world.traffic) <= cap


@pytest.mark.parametrize(("caps", "chunks"), [([None, 400], 4), ([None, 600, 300, 2000], 16)])
def test_the_tightest_cap_of_any_rank_decides(caps, chunks):
    world = LocalWorld(len(caps))
    world.run(lambda group: swap(group, caps[group.rank], count=64))
    assert kinds(world).count("chunk") == chunks


def test_a_cap_may_be_smaller_than_a_row():
    world = LocalWorld(4)
    world.run(lambda group: swap(group, 1, count=1))
    assert max(max(traffic.received.values()) for traffic in world.traffic) == 1


def test_a_table_of_sizes_too_long_for_a_note_is_gathered(monkeypatch):
    monkeypatch.setattr("flodl_py._client.exchange.MAX_NOTE_BYTES", 24)
    world = LocalWorld(4)

    def to_higher_ranks(group):
        return group.exchange({rank: rows(group.rank, rank) for rank in range(group.rank, 4)})

    for rank, got in enumerate(world.run(to_higher_ranks)):
        assert list(got) == list(range(rank + 1))
        assert all(np.array_equal(got[source], rows(source, rank)) for source in got)
    assert kinds(world) == ["sizes", "all_gather", "vote", "chunk"]


RANKS = st.integers(0, 5)


@given(st.dictionaries(RANKS, st.dictionaries(RANKS, st.integers(0, 40))), st.integers(1, 200))
def test_the_chunks_cover_every_byte_once_within_the_cap(table, cap):
    schedule = ChunkSchedule(table, row_bytes=3)
    moved = {}
    for parts in schedule.chunks(max(schedule.halvings_for(rank, cap) for rank in range(6))):
        for rank in range(6):
            assert sum(part.stop - part.start for part in parts if part.target == rank) <= cap
        for source, target, start, stop in parts:
            assert moved.get((source, target), 0) == start < stop
            moved[source, target] = stop
    assert moved == {(s, t): 3 * n for s in table for t, n in table[s].items() if n and s != t}
