"""Each check on a GPU, and on the CPU with a stand-in for one."""

from unittest import SkipTest

import pytest

from tests.gpu.checks import CHECKS
from tests.gpu.pair import Pair

_QUICK = {
    "a_step_is_timed_on_the_device[cadence]",
    "a_graph_of_a_step_is_refused[before the loop]",
    "a_graph_of_a_step_is_refused[in the loop]",
    "a_graph_of_a_step_is_refused[in an exact step]",
    "autocast_and_gradscaler_train[exact]",
    "ranks_that_share_a_gpu_are_told",
    "the_backend_takes_a_device_id",
}
_CASES = [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in CHECKS]
_CASES += [
    pytest.param("cpu", name, marks=[] if name in _QUICK else pytest.mark.slow) for name in CHECKS
]


@pytest.fixture(scope="module")
def pairs():
    standing = {}
    yield standing
    for pair in standing.values():
        pair.close()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("device", "name"), _CASES)
def test_check(pairs, device, name):
    pair = pairs[device] = pairs.get(device) or Pair(device)
    try:
        CHECKS[name](pair)
    except (Exception, pytest.fail.Exception) as error:
        if not isinstance(error, SkipTest):
            pairs.pop(device).close()  # its ranks may be in the middle of a run
        raise
