import pytest

from flodl_py._localsgd.outer_step import Nesterov, Rescaled


@pytest.mark.parametrize(("gain", "lr"), [(0, 1), (1, 1), (2.25, 1.5), (2.2500001, 1.5), (16, 2)])
def test_the_mean_is_made_no_longer_than_the_ranks_own_changes(gain, lr):
    assert Rescaled(2, 0.15).at(gain) == Nesterov(lr, 0.15)
