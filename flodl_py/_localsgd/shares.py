"""Dividing a batch among ranks."""

import heapq
from collections.abc import Mapping
from typing import TypeAlias

from flodl_py._localsgd.profile import RankProfile

Shares: TypeAlias = dict[int, int]  # by rank, the samples that it takes of each batch


def fastest_first(profiles: Mapping[int, RankProfile]) -> list[int]:
    return sorted(profiles, key=lambda rank: (profiles[rank].pace, rank))


def fitting(batch: int, profiles: Mapping[int, RankProfile]) -> list[int]:
    """The fastest ranks that can each have their least share, and at least one."""
    ranks: list[int] = []
    for rank in fastest_first(profiles):
        batch -= profiles[rank].least
        if ranks and batch < 0:
            break
        ranks.append(rank)
    return ranks


def by_speed(batch: int, profiles: Mapping[int, RankProfile]) -> Shares:
    """So that the last rank is done as soon as can be. Those that do not fit get no share."""
    ranks = sorted(fitting(batch, profiles))
    if len(ranks) == 1:
        return {ranks[0]: batch}
    shares = {rank: profiles[rank].least for rank in ranks}
    free = batch - sum(shares.values())
    while free:
        # In lots while many are left, so that a batch of thousands costs no more than a small one.
        lot = max(free // (8 * len(ranks)), 1)
        ends = [(profiles[rank].step_s(shares[rank] + lot), rank) for rank in ranks]
        heapq.heapify(ends)
        for _ in range(min(free // lot, 4 * len(ranks))):
            rank = ends[0][1]
            shares[rank] += lot
            free -= lot
            heapq.heapreplace(ends, (profiles[rank].step_s(shares[rank] + lot), rank))
    return shares


def lopsided(batch: int, profiles: Mapping[int, RankProfile]) -> Shares:
    """All that it can to the fastest rank, whose time for a whole batch that shows."""
    fastest, *others = fitting(batch, profiles)
    shares = {rank: profiles[rank].least for rank in others}
    return dict(sorted((shares | {fastest: batch - sum(shares.values())}).items()))


def of_a_short_batch(samples: int, shares: Shares, least: Mapping[int, int]) -> Shares:
    """In the same proportions, among as many ranks as can have their `least`. Others get 0."""
    whole, largest_first = sum(shares.values()), sorted(shares, key=lambda rank: -shares[rank])
    short, free = dict.fromkeys(shares, 0), samples
    for rank in largest_first:
        if free == samples or free >= least[rank]:
            short[rank] = min(max(least[rank], 1), free)
            free -= short[rank]
    able = [rank for rank in largest_first if short[rank]]
    for _ in range(free):
        short[min(able, key=lambda rank: short[rank] * whole / shares[rank])] += 1
    return short


def step_s(shares: Shares, profiles: Mapping[int, RankProfile]) -> float:
    return max(profiles[rank].step_s(share) for rank, share in shares.items())
