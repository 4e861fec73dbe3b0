"""What one rank adds to a run's speed-up, or costs it."""

from dataclasses import replace

import msgspec

from flodl_py._localsgd import estimates
from flodl_py._localsgd.estimates import Conditions
from flodl_py._localsgd.strategy import Strategy


def rank_gain(
    rank: int, now: Strategy, given: Conditions, speedup: float, *, equal_steps: bool = False
) -> float:
    """The speed-up with `rank`, less that without it. For one that rests, what it would add.

    `speedup` is that of `now`, and what else is estimated is scaled to agree with it. With
    `equal_steps`, whole batches wait for the slowest rank. There must be a second rank in `given`.
    """
    ranks = sorted(now.shares.keys() ^ {rank}) or sorted(given.profiles.keys() - {rank})
    if rank in now.shares and (len(ranks) == 1 or now.is_alone):  # the one left never syncs
        return speedup - given.alone_s / given.among(ranks).alone_s
    if now.is_alone:
        other = estimates.best_together(given.among(ranks))
    else:
        shares = estimates.shares_for(now.mode, given.among(ranks))
        other = msgspec.structs.replace(now, shares=shares)
    estimate = _at_the_slowest_pace if equal_steps else estimates.speedup
    change = speedup * (estimate(other, given) / estimate(now, given) - 1)
    return -change if rank in now.shares else change


def _at_the_slowest_pace(strategy: Strategy, given: Conditions) -> float:
    profiles = {rank: given.profiles[rank] for rank in strategy.shares}
    step_s = max(p.step_s(p.batch) for p in profiles.values())
    slowed = {r: msgspec.structs.replace(p, pace=step_s / p.stride) for r, p in profiles.items()}
    waiting = replace(given, profiles=slowed)
    return estimates.speedup(strategy, waiting) * given.alone_s / waiting.alone_s
