"""A planner that chooses at random, so that every strategy and switch is met whatever they cost."""

import contextlib
import random
from unittest import mock

from flodl_py._localsgd import estimates
from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.strategy import Strategy


@contextlib.contextmanager
def choosing_at_random(seed):
    """Each choice is a function of the replicated state, as the real ones are."""
    choice, steps_a_choice = Planner._choice, random.Random(seed).choice((1, 4, 12))

    def choose(planner, given):
        wanted = choice(planner, given)
        if planner.is_calibrating or not planner.has_chosen:
            return wanted
        rng = random.Random(f"{seed} {planner.steps // steps_a_choice} {list(given.profiles)}")
        if planner.steps and not planner.is_exact and rng.random() < 0.05:
            planner.recalibrate()
            return planner._calibration(given)
        return _draw(rng, given, is_exact=planner.is_exact)

    def quickly(given):
        """The real choice is thrown away, and would take a sixth of the simulator's time."""
        return Strategy("whole", estimates.shares_for("whole", given), 1, "int8")

    with (
        mock.patch.object(Planner, "_choice", choose),
        mock.patch.object(estimates, "best", quickly),
    ):
        yield


def _draw(rng, given, *, is_exact):
    ranks = list(given.profiles)
    if not is_exact and rng.random() < 0.4:  # the others rest
        ranks = rng.sample(ranks, rng.randint(1, len(ranks)))
    given = given.among(ranks)
    mode = "exact" if is_exact else rng.choice(("exact", "exact", "divided", "whole"))
    shares = estimates.shares_for(mode if given.divides else "whole", given)
    if len(shares) == 1:
        mode = "divided"
    elif not given.divides:
        mode = "whole"
    steps, wire = rng.choice((1, 2, 4, 7)), given.wire or rng.choice(("int8", "ternary", "sparse"))
    if mode == "exact":
        return Strategy(mode, shares, steps, wire, buckets=rng.choice((1, 2, 3)))
    overlaps, fragments = rng.random() < 0.5, rng.choice((1, 1, 2, 8))
    return Strategy(mode, shares, steps, wire, overlaps, fragments=fragments)
