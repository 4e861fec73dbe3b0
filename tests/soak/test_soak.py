from tests.soak.run import soak


def test_a_short_soak_has_no_wrong_result_no_hang_and_no_leak():
    report = soak(seconds=20, least_faults=20, seed=1)
    assert len(report["by kind"]) >= 6
    assert report["rounds"] > report["faults"]
