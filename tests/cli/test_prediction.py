"""What `flodl doctor` predicts. The estimates' own figures are not pinned."""

import pytest

from flodl_py._cli.prediction import Training, predict
from tests.harness.processes import flodl


def predicted(*steps_s, sync_s=0.001, parameters=1000, batch=64):
    return predict(Training(steps_s, batch, 2000), parameters, 0.0, sync_s)


def test_the_gain_is_within_the_summed_speed_and_falls_with_the_link_and_the_models_size():
    best = predicted(1, 2, 2).useful_speedup
    assert 1.5 < best <= 2
    assert predicted(1, 2, 2, sync_s=30).useful_speedup < best
    assert predicted(1, 2, 2, parameters=10**10).useful_speedup < best


def test_machines_that_are_alike_are_told_together_and_the_fastest_first():
    fast, slow = predicted(2, 1, 2).machines
    assert (fast[:3], slow[:3]) == ((1, False, 1), (2, False, 2))
    assert fast.gain > slow.gain > 0


def test_a_machine_that_is_of_no_use_rests():
    found = predicted(1, 10_000)
    assert found.strategy.is_alone
    assert [machines.rests for machines in found.machines] == [False, True]


def test_a_batch_of_one_is_not_divided():
    assert predicted(1, 1).strategy.mode == "exact"
    assert predicted(1, 1, batch=1).strategy.mode != "exact"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--step-time 0", "--step-time is the seconds"),
        ("--step-time 1 --step-time -2", "but is -2"),
        ("--step-time nan", "but is nan"),
        ("--step-time inf", "but is inf"),
        ("--step-time 250ms", "'--step-time'"),
        ("--steps 500", "--steps needs --step-time"),
        ("--batch-size 8", "--batch-size needs --step-time"),
        ("--step-time 1 --batch-size 0", "--batch-size must be 1 or more"),
        ("--step-time 1 --batch-size 10000000000", "--batch-size must be at most"),
        ("--step-time 1 --steps -1", "--steps must be 1 or more"),
        pytest.param("--step-time 1 " * 4097, "at most 4096 times", id="too many machines"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_tried(flags, cause):
    # With no valid address, a flag that got through could reach nobody.
    refused = flodl("doctor", "--controller", "nowhere", *flags.split())
    assert (refused.returncode, refused.stdout) == (2, "")
    assert cause in refused.stderr
