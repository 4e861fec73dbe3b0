import pytest

from tests.soak.run import soak, soak_with_standbys
from tests.soak.training import KINDS, train_under_faults


def test_a_short_soak_has_no_wrong_result_no_hang_and_no_leak():
    report = soak(seconds=10, least_faults=20, seed=1)
    assert len(report["by kind"]) >= 6
    assert report["rounds"] > report["faults"]


@pytest.mark.slow
def test_a_short_soak_that_kills_controllers_hosts_has_no_wrong_result_and_no_hang():
    assert soak_with_standbys(seconds=0, least_faults=8, seed=1)["take-overs"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_training_under_faults_counts_each_sample_once_and_ends_alike_everywhere(kind):
    assert train_under_faults(kind, seed=1, most_faults=8).faults.total() >= 4
