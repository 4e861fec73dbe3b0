"""Rows that name their sender and receiver, and what an agreed failure looks like."""

import numpy as np

from flodl_py import PeerFailedError


def rows(source, target, count=None):
    count = (5 * source + 3 * target) % 7 * 10 if count is None else count
    return np.arange(count * 3).reshape(count, 3) + 10_000 * source + 1000 * target


def swap(group, cap=None, count=None):
    """An exchange between all members, whose result is checked."""
    members = group.members
    got = group.exchange({rank: rows(group.rank, rank, count) for rank in members}, cap)
    assert tuple(got) == members
    for rank in members:
        np.testing.assert_array_equal(got[rank], rows(rank, group.rank, count), strict=True)


def kinds(world):
    return [traffic.kind for traffic in world.traffic]


def assert_agreed(errors, culprit, kind, text="", step=None):
    """The culprit raised its own error, and every other rank named it."""
    assert isinstance(errors[culprit], kind) and text in str(errors[culprit]), errors
    assert_named([e for rank, e in enumerate(errors) if rank != culprit], culprit, step)


def assert_named(errors, rank, step=None):
    found = [(type(e), getattr(e, "rank", None), getattr(e, "step", "none")) for e in errors]
    assert found == [(PeerFailedError, rank, step)] * len(errors), errors
