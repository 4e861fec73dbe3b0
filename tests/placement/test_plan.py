import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_py import FlodlError
from flodl_py.placement import (
    CoverageError,
    Indices,
    Local,
    Omit,
    OnRank,
    PlacementError,
    PlacementPlan,
    Range,
    Replicated,
    Shard,
)


@pytest.fixture
def plan():
    return PlacementPlan(rank=1, world_size=2)


@pytest.mark.parametrize(("rank", "world_size"), [(0, 0), (2, 2), (-1, 2), ("0", 2), (0, 1.0)])
def test_the_rank_must_be_in_the_world(rank, world_size):
    with pytest.raises(PlacementError, match=r"rank|world"):
        PlacementPlan(rank, world_size)


@pytest.mark.parametrize(
    ("placement", "resolved"),
    [
        (Replicated(), Local()),
        (Local(), Local()),
        (Omit(), Omit()),
        (OnRank(1), Local()),
        (OnRank(0), Omit()),
        (Shard(axis=1, index=2, parts=3), Range(1, 4, 6)),
        (Shard(np.int64(0), np.int64(1), np.int64(2)), Range(0, 2, 4)),
        (Range(0, 1, 4), Range(0, 1, 4)),
        (Indices(1, np.array([5, 0])), Indices(1, [5, 0])),
    ],
)
def test_each_placement_resolves_by_name_and_as_the_default(plan, placement, resolved):
    plan.add("w", placement)
    for each in (plan, PlacementPlan(1, 2, default=placement)):
        assert each.resolve("w", (4, 6)) == resolved
        assert each.is_local("w") == (resolved != Omit())


@settings(derandomize=True, max_examples=40)
@given(parts=st.integers(1, 9), width=st.integers(1, 2**70))
def test_shards_tile_their_axis(parts, width):
    plans = [PlacementPlan(rank, parts, Shard(0, rank, parts)) for rank in range(parts)]
    ranges = [plan.resolve("w", (parts * width,)) for plan in plans]
    assert ranges == [Range(0, rank * width, (rank + 1) * width) for rank in range(parts)]


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        (OnRank(2), "rank 2, is not in a world of 2"),
        (OnRank(-1), "integer of 0 or more"),
        (Shard(0, 0, 0), "no shard 0 of 0"),
        (Shard(0, 2, 2), "no shard 2 of 2"),
        (Shard(-1, 0, 2), "axis must be"),
        (Shard(0, True, 2), "index must be"),
        (Range(0, 3, 3), "3:3 is empty"),
        (Range(0, 4, 3), "4:3 is empty"),
        (Range(0, 0, 1.5), "end must be"),
        (Indices(0, []), "empty"),
        (Indices(0, [1, 2, 1]), "index 1 is listed more than once"),
        (Indices(0, [-1]), "index must be"),
        (Replicated, "expected a placement"),
        ("shard", "expected a placement"),
    ],
)
def test_an_impossible_placement_is_refused_without_a_shape(plan, placement, message):
    with pytest.raises(PlacementError, match=f"tensor 'w': .*{message}"):
        plan.add("w", placement)
    assert plan.placement("w") is None
    with pytest.raises(PlacementError, match=f"default placement: .*{message}"):
        PlacementPlan(1, 2, default=placement)


@pytest.mark.parametrize("indices", [3, [0.0], "01", [True, False], np.array([True, False])])
def test_indices_must_be_integers(indices):
    with pytest.raises(PlacementError, match="sequence of integers"):
        Indices(0, indices)


@pytest.mark.parametrize(
    ("placement", "shape", "message"),
    [
        (Shard(2, 0, 2), (4, 6), "no axis 2"),
        (Range(2, 0, 1), (4, 6), "no axis 2"),
        (Indices(0, [0]), (), "no axis 0"),
        (Shard(1, 0, 4), (4, 6), "does not split into 4"),
        (Shard(0, 0, 2), (0, 6), "does not split into 2"),
        (Range(0, 2, 5), (4, 6), "2:5 runs past"),
        (Indices(0, [4, 0]), (4, 6), "index 4 is past"),
    ],
)
def test_a_misfit_is_refused_as_soon_as_the_shape_is_known(plan, placement, shape, message):
    with pytest.raises(PlacementError, match=f"tensor 'w': .*{message}"):
        plan.add("w", placement, expected_shape=shape)
    plan.add("w", placement)
    with pytest.raises(PlacementError, match=f"tensor 'w': .*{message}"):
        plan.resolve("w", shape)


@pytest.mark.parametrize("placement", [Replicated(), Omit(), Shard(0, 0, 2)])
def test_the_expected_shape_must_match(plan, placement):
    plan.add("w", placement, expected_shape=[4, 6])
    with pytest.raises(PlacementError, match=r"'w': .*expects shape \(4, 6\), but it is \(6, 4\)"):
        plan.resolve("w", (6, 4))


def test_adding_again_replaces_the_placement_and_the_shape(plan):
    plan.add("w", Omit(), expected_shape=(1,))
    plan.add("w", Local())
    assert plan.resolve("w", (2,)) == Local()


@pytest.mark.parametrize("biases", [False, True])
def test_quantized_companions_share_a_placement(plan, biases):
    shard = Shard(0, 1, 2)
    plan.add_quantized("fc", shard, biases=biases)
    assert plan.placement("fc.weight") == plan.placement("fc.scales") == shard
    assert plan.placement("fc.biases") == (shard if biases else None)


def test_a_name_beats_the_first_pattern_which_beats_the_default():
    plan = PlacementPlan(0, 1, default=Replicated())
    plan.add_pattern("h.[01].*", Omit())
    plan.add_pattern("h.*", Local())
    plan.add("h.0.w", OnRank(0))
    placements = [plan.placement(name) for name in ("h.0.w", "h.1.w", "h.10.w", "xh.1.w")]
    assert placements == [OnRank(0), Omit(), Local(), None]
    assert plan.is_local("xh.1.w")


def test_a_strict_plan_refuses_an_unnamed_tensor(plan):
    with pytest.raises(CoverageError, match="unexpected: 'w'"):
        plan.is_local("w")
    with pytest.raises(CoverageError, match="unexpected: 'w'"):
        plan.resolve("w", (1,))


def test_coverage_lists_what_this_rank_misses_and_what_is_unexpected(plan):
    for name, placement in [("z", Local()), ("a", OnRank(1)), ("b", OnRank(0)), ("c", Omit())]:
        plan.add(name, placement)
    plan.add_pattern("typo.*", Local())
    plan.add_pattern("optional.*", Omit())
    with pytest.raises(FlodlError, match=r"'a', 'typo.\*', 'z'; unexpected: 'x', 'y'") as caught:
        plan.check_coverage(["y", "x", "y"])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.missing, error.unexpected) == (("a", "typo.*", "z"), ("x", "y"))
    plan.check_coverage(["a", "z", "typo.1"])


def test_a_long_coverage_error_is_shortened_only_in_its_message(plan):
    with pytest.raises(CoverageError, match="and 992 more") as caught:
        plan.check_coverage(str(number) for number in range(1000))
    assert len(caught.value.unexpected) == 1000


def test_a_pattern_hidden_by_an_earlier_one_is_refused(plan):
    plan.add_pattern("h.*", Replicated())
    plan.add_pattern("h.*.weight", Shard(0, 1, 2))
    with pytest.raises(PlacementError, match=r"'h.\*.weight' has no effect"):
        plan.check_coverage(["h.0.weight", "h.0.bias"])
