import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_py import ConfigError

ASSIGNMENT = torch.tensor([[1, 0], [0, 1], [1, 1]], dtype=torch.uint8)
SCORES = torch.tensor([4, 2, 2], dtype=torch.int32)
CLAUSES = torch.tensor([[0, -1], [1, 3], [-1, 4]], dtype=torch.int32)


def satisfied(values, clause):
    valid = [literal for literal in clause if 0 <= literal < 2 * len(values)]
    return any(bool(values[literal // 2]) != bool(literal % 2) for literal in valid)


@pytest.mark.usefixtures("tiling")
class TestAgainstReference:
    @settings(derandomize=True, deadline=None, max_examples=80)
    @given(
        scores=st.lists(st.sampled_from([-(2**31), -1, 0, 3, 2**31 - 1]), min_size=1, max_size=30),
        variables=st.integers(0, 9),
        clause_shape=st.tuples(st.integers(0, 12), st.integers(0, 4)),
        dtype=st.sampled_from([np.int32, np.int64]),
        seed=st.integers(0, 2**32 - 1),
    )
    def test_flags_best_and_extraction(self, acc, scores, variables, clause_shape, dtype, seed):
        rng = np.random.default_rng(seed)
        assignment = rng.choice(np.array([0, 0, 1, 255], np.uint8), (len(scores), variables))
        clauses = rng.integers(-3, 2 * variables + 3, clause_shape, dtype)
        flags, score, walker = acc.sat_best(assignment, np.array(scores, dtype), clauses)
        assert flags.tolist() == [[satisfied(row, c) for c in clauses] for row in assignment]
        assert (score, walker) == (min(scores), scores.index(min(scores)))
        assert acc.sat_extract(assignment, walker).tolist() == assignment[int(walker)].tolist()


def test_known_answer(acc):
    flags, score, walker = acc.sat_best(ASSIGNMENT, SCORES, CLAUSES)
    assert flags.tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 0]]
    assert (flags.dtype, int(score), int(walker)) == (torch.uint8, 2, 1)


def test_a_tie_among_many_walkers_goes_to_the_first(acc):
    scores = torch.ones(100_000, dtype=torch.int32)
    scores[[70_001, 300, 99_999]] = 0
    assert acc.sat_best(torch.zeros(100_000, 1, dtype=torch.bool), scores, CLAUSES)[2] == 300


@pytest.mark.parametrize("walker", [-1, 3, 2**31 - 1])
@pytest.mark.parametrize("wrap", [int, np.int32, torch.tensor, lambda n: np.array([n])])
def test_a_walker_out_of_range_means_walker_zero(acc, walker, wrap):
    assert acc.sat_extract(ASSIGNMENT, wrap(walker)).tolist() == [1, 0]


def test_extraction_is_a_copy(acc):
    assignment = ASSIGNMENT.to(acc.device, copy=True)
    acc.sat_extract(assignment, 2).zero_()
    assert assignment[2].tolist() == [1, 1]


def test_extraction_can_be_queued_behind_the_search(acc):
    assignment = ASSIGNMENT.to(acc.device)
    *_, walker = acc.sat_best(assignment, SCORES, CLAUSES, non_blocking=True)
    values = acc.sat_extract(assignment, walker, non_blocking=True)
    acc.synchronize()
    assert values.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ASSIGNMENT[:0], SCORES[:0], CLAUSES), "at least one walker"),
        ((ASSIGNMENT[0], SCORES, CLAUSES), r"assignment must have shape \[walkers, variables\]"),
        ((ASSIGNMENT.float(), SCORES, CLAUSES), "assignment must be uint8 or bool"),
        ((ASSIGNMENT, SCORES[:2], CLAUSES), r"scores must have shape \[3\]"),
        ((ASSIGNMENT, SCORES.float(), CLAUSES), "scores must be int32 or int64"),
        ((ASSIGNMENT, SCORES, CLAUSES[0]), "clauses must have shape"),
    ],
)
def test_the_search_refuses_bad_arguments(acc, arguments, message):
    with pytest.raises(ConfigError, match=message):
        acc.sat_best(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ASSIGNMENT[:0, :0], 0), "at least one walker"),
        ((ASSIGNMENT, 1.0), "best_walker must be an integer"),
        ((ASSIGNMENT, SCORES), "best_walker must have one element, got 3"),
    ],
)
def test_extraction_refuses_bad_arguments(acc, arguments, message):
    with pytest.raises(ConfigError, match=message):
        acc.sat_extract(*arguments)
