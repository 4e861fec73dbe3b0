"""Puts a rank's planner on a fixed course, so that a test depends on no timing."""

from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.strategy import Strategy

_WINDOW, _STEPS_EACH = 3, 9


def follow(*plan):
    """For the rest of this process. After its calibration, the run takes each entry in turn.

    An entry is a mode, the ranks' shares in a list, and optionally whether windows overlap.
    """

    def choice(planner, given):
        planner.candidates = tuple(given.profiles)
        mode, shares, *overlaps = plan[min(planner.steps // _STEPS_EACH, len(plan) - 1)]
        shares = {rank: share for rank, share in enumerate(shares) if share}
        if not shares.keys() <= given.profiles.keys():
            mode, shares = "divided", {min(given.profiles): given.batch}
        return Strategy(mode, shares, _WINDOW, given.wire or "f32", *overlaps)

    if plan:
        Planner._choice = choice


def every_strategy(batch):
    """On two ranks. Each rests for a while, and every mode is entered from several others."""
    unequal, whole = [batch - batch // 3, batch // 3], [batch, batch]
    return [
        ("exact", unequal),
        ("divided", unequal, True),
        ("whole", whole),
        ("divided", [0, batch], True),
        ("exact", unequal[::-1]),
        ("whole", whole, True),
        ("exact", unequal),
        ("divided", [batch, 0]),
        ("divided", unequal),
    ]


def strategy_of(run):
    strategy = run._driver.local.strategy
    return "alone" if strategy.is_alone else strategy.mode
