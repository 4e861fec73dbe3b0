"""Whatever goes wrong in an exchange, every rank raises and none waits."""

import tracemalloc

import numpy as np
import pytest
import torch

from flodl_py import ConfigError, ConnectionLostError, FlodlError, SchemaMismatchError
from flodl_py.testing import LocalWorld
from tests.client.exchange.kit import assert_agreed, assert_named, kinds, rows, swap

BAD_INPUT = {
    "a mapping from rank to tensor": ([rows(0, 0)], None),
    "must be a whole number": ({"0": rows(0, 0)}, None),
    "one of the members": ({9: rows(0, 0)}, None),
    "not list": ({0: [1, 2]}, None),
    "no axis of rows": ({0: np.float32(1)}, None),
    "cannot carry": ({0: np.array(["a"])}, None),
    "must be dense": ({0: torch.eye(2).to_sparse()}, None),
    "only in their number of rows": ({0: np.ones((1, 2)), 1: np.ones((1, 3))}, None),
    "sends at most 64 GiB": ({0: np.broadcast_to(0, (1 << 34, 3))}, None),
    "at least 1, but is 0": ({}, 0),
    "whole number, but is 1.5": ({}, 1.5),
}


@pytest.mark.parametrize("text", BAD_INPUT)
def test_one_ranks_bad_input_is_a_no(text):
    world = LocalWorld(4)
    errors = world.errors(lambda g: g.exchange(*BAD_INPUT[text]) if g.rank == 2 else swap(g))
    assert_agreed(errors, 2, ConfigError, text)
    assert text in str(errors[0])
    assert kinds(world) == ["sizes"]
    world.run(swap)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_rank_that_cannot_make_room_votes_no_before_any_row_moves(size):
    world, error = LocalWorld(size), MemoryError("no room")
    world.inject(size - 1, "reserve", error)
    errors = world.errors(swap)
    assert_agreed(errors, size - 1, MemoryError)
    assert errors[-1] is error and kinds(world) == ["sizes", "vote"]
    world.run(swap)


def test_more_than_the_free_memory_is_refused_though_the_kernel_would_grant_it(monkeypatch):
    monkeypatch.setattr("flodl_py._client.exchange_buffers.available_bytes", lambda: 100 << 20)
    world, block = LocalWorld(4), np.empty(40 << 20, "u1")
    errors = world.errors(lambda group: group.exchange({3: block}))
    assert_agreed(errors, 3, MemoryError, f"needs {160 << 20} bytes")
    assert isinstance(errors[3], FlodlError) and "chunk" not in kinds(world)


@pytest.mark.parametrize(
    ("limit", "value", "cap", "text"),
    [("MAX_ROUND_BYTES", 64, None, "receives at most"), ("MAX_CHUNKS", 8, 8, "at least 9")],
)
def test_a_receiver_that_is_sent_one_row_too_many_votes_no(monkeypatch, limit, value, cap, text):
    monkeypatch.setattr(f"flodl_py._client.chunk_schedule.{limit}", value)
    world = LocalWorld(2)

    def send(count):
        return lambda group: group.exchange({0: np.ones(count, "u1")} if group.rank else {}, cap)

    assert len(world.run(send(64))[0][1]) == 64
    assert_agreed(world.errors(send(65)), 0, ConfigError, text)
    assert "chunk" not in kinds(world)


def test_a_kept_error_does_not_keep_the_room_that_was_made():
    world, block = LocalWorld(2), np.empty(8 << 20, "u1")
    world.inject(1, "reserve")
    tracemalloc.start()
    try:
        errors = world.errors(lambda group: group.exchange({0: block}))
        held, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert all(errors) and most >= 2 * block.nbytes and held < block.nbytes / 4


def test_each_failed_rank_raises_its_own_error_and_the_others_name_the_lowest():
    world = LocalWorld(4)
    world.inject(3, "reserve", KeyError("three"))
    world.inject(1, "reserve", OSError("one"))
    errors = world.errors(swap)
    assert_agreed(errors[:3], 1, OSError)
    assert isinstance(errors[3], KeyError)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("chunk", [0, 1, 7])
def test_a_rank_that_fails_between_chunks_sees_the_rest_through(size, chunk):
    world = LocalWorld(size)
    world.inject(size - 1, "chunk", MemoryError("midway"), skip=chunk)
    errors = world.errors(lambda group: swap(group, cap=(size - 1) * 24, count=8))
    assert_agreed(errors, size - 1, MemoryError, "midway")
    assert kinds(world) == ["sizes", "vote", *["chunk"] * 8, "vote"]
    world.run(swap)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("at", "chunks"), [("send", 1), ("receive", 2)])
def test_a_link_that_dies_after_the_vote_fails_every_rank(size, at, chunks):
    world = LocalWorld(size)
    world.inject(size - 1, at, skip=1)
    errors = world.errors(lambda group: swap(group, cap=24, count=8))
    assert_agreed(errors, size - 1, ConnectionLostError, "injected")
    assert kinds(world).count("chunk") == chunks


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("strict", [False, True])
def test_a_dead_link_counts_as_a_no(size, strict):
    world = LocalWorld(size, strict=strict)
    world.cut(1)
    assert_agreed(world.errors(swap), 1, ConnectionLostError, "cut")
    assert "chunk" not in kinds(world)


def test_after_a_loss_the_survivors_can_exchange_but_not_with_the_lost():
    world = LocalWorld(3)
    world.cut(2)
    world.errors(lambda group: group.barrier())
    errors = world.errors(lambda group: group.exchange({2 * group.rank: np.ones(1)}))
    assert_named(errors[:2], 2)
    assert world.errors(swap)[:2] == [None, None]


@pytest.mark.parametrize("odd", [np.ones((2, 3), "f8"), np.ones((2, 4), "i8")])
def test_ranks_with_different_rows_all_raise_a_mismatch(odd):
    world = LocalWorld(3)
    errors = world.errors(lambda group: group.exchange({0: odd}) if group.rank else swap(group))
    assert {(type(error), str(error)) for error in errors} == {
        (SchemaMismatchError, str(errors[0]))
    }
    assert f"int64[n, 3] on rank 0; {odd.dtype}[n, {odd.shape[1]}] on rank 1" in str(errors[0])
    world.run(swap)


@pytest.mark.parametrize("other", [lambda g: g.barrier(), lambda g: g.all_reduce([np.ones(1)])])
def test_a_rank_in_another_collective_is_a_mismatch(other):
    world = LocalWorld(2)
    errors = world.errors(lambda group: other(group) if group.rank else swap(group))
    assert isinstance(errors[0], SchemaMismatchError)
    world.run(swap)


@pytest.mark.parametrize("message", ["é" * 5000, "\udc80"])
def test_any_message_fits_a_vote(message):
    world = LocalWorld(2)
    world.inject(0, "start", ValueError(message))
    assert_agreed(world.errors(swap), 0, ValueError, message)


def test_an_interrupt_between_rounds_takes_the_rank_out(monkeypatch):
    def interrupt(buffers, rank, *_):
        if rank == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr("flodl_py._client.exchange_buffers.ExchangeBuffers.reserve", interrupt)
    assert_agreed(LocalWorld(3).errors(swap), 1, KeyboardInterrupt)
