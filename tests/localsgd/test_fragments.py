"""What partial windows send, what they leave in a rank's weights, and the weight that it has."""

import numpy as np
import pytest

from flodl_py._localsgd.rotation import Rotation, Turn, UnsentSamples
from flodl_py._localsgd.strategy import Strategy
from tests.localsgd.kit import Rank, average, tensors

SHAPES = (64, 100), (7,), (30, 3, 20)
SPARSE = Turn(1, 0, is_sparse=True)


def window(ranks, turn, weights=(1, 1)):
    changes = [rank.offer(turn, is_idle=not w) for rank, w in zip(ranks, weights, strict=True)]
    average(changes, weights)
    for rank, change in zip(ranks, changes, strict=True):
        rank.apply(change)


@pytest.fixture
def ranks():
    return [Rank(tensors(*SHAPES), lossy=True) for _ in range(2)]


@pytest.mark.parametrize(
    "turns",
    [[Turn(4, 0), Turn(4, 1), Turn(2, 1)], [SPARSE] * 3, [Turn(2, 0, True), Turn(8, 4), SPARSE]],
    ids=["fragments", "sparse", "both"],
)
def test_partial_windows_and_a_whole_one_add_up_to_the_mean_of_all_work(ranks, turns):
    expected, seeds = ranks[0].values, iter(range(100))
    for turn in turns:
        expected += sum(rank.train(next(seeds)) for rank in ranks) / 2
        window(ranks, turn)
        assert not np.array_equal(ranks[0].values, ranks[1].values)
        assert np.array_equal(ranks[0].anchors, ranks[1].anchors)
    window(ranks, Turn(4))
    assert np.array_equal(ranks[0].values, ranks[1].values)
    np.testing.assert_allclose(ranks[0].values, expected, atol=1e-5)


@pytest.mark.parametrize("turn", [Turn(4, 1), SPARSE], ids=["a fragment", "sparse"])
def test_work_during_the_round_stays_on_top_of_its_result(turn):
    rank = Rank(tensors(*SHAPES), lossy=True)
    rank.train(0)
    change = rank.offer(turn, trains_on=True)
    rank.train(1)
    before = rank.values
    rank.apply(change)  # the mean of one
    np.testing.assert_allclose(rank.values, before, atol=1e-5)
    assert rank.weights.has_changed()


def test_a_rank_with_no_weight_keeps_what_sparse_windows_have_left_it(ranks):
    for seed, rank in enumerate(ranks):
        rank.train(seed)
    window(ranks, SPARSE)
    rest = ranks[1].values - ranks[1].anchors
    window(ranks, SPARSE, weights=(1, 0))
    np.testing.assert_allclose(ranks[1].values - ranks[1].anchors, rest, atol=1e-5)


def test_a_whole_window_has_no_round_without_values():
    """NaN in any round is shown in the first, and a tensor of one row cannot be cut."""
    change = Rank(tensors((1, 1000), (10,))).offer(Turn(8))
    assert [sum(len(part.values) for part in parts) for parts in change.changes.values()] == [1010]


def test_a_turn_goes_on_from_where_one_of_another_cut_has_left_off():
    rotation, sent = Rotation(), []
    for fragments in (4, 8, 8, 2, 2):
        turn = rotation.turn(Strategy("whole", {0: 1}, 1, "int8", fragments=fragments), 0)
        sent.append(turn.among(8))
        rotation.advance(turn, 1)
    assert sent == [range(2), range(2, 3), range(3, 4), range(4, 8), range(4)]


def test_a_fragment_weighs_the_samples_since_its_last_turn():
    unsent, weights = UnsentSamples(), []
    for index, samples in enumerate((1, 10, 100, 0, 0)):
        weights.append(unsent.carried_by(turn := Turn(2, index % 2), samples))
        unsent.commit(turn, samples)
    assert weights == [1, 11, 110, 100, 0]
    assert not unsent


def test_what_a_sparse_window_leaves_has_its_weight_until_a_dense_one():
    unsent = UnsentSamples()
    unsent.commit(SPARSE, 12)
    unsent.commit(SPARSE, 0)
    assert (unsent.carried_by(SPARSE, 0), unsent.carried_by(Turn(), 0)) == (0, 12)
    unsent.commit(Turn(), 0)
    assert not unsent


def test_rounding_errors_are_carried_only_within_one_cut(ranks):
    turns = Turn(4, 1), Turn(4), Turn(8, 1)
    partial, whole, recut = (ranks[0].offer(turn).layout for turn in turns)
    assert partial == whole != recut
