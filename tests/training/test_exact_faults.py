"""What `join` promises holds under `policy="exact"` too, in real processes."""

import signal

import pytest

from tests.harness.remote import RemoteError, everywhere
from tests.training.exact_rank import BATCH, ExactRank
from tests.training.kit import counted_once
from tests.training.test_faults import prepared

BATCHES, EPOCHS = 20, 2


def started(hosts, count):
    ranks = prepared(hosts, [0] * count)
    everywhere(ranks, "from tests.training.exact_rank import *")
    return ranks


def begin(rank, hook="", batches=BATCHES, options=""):
    rank.begin(f"r = ExactRank({batches}, {EPOCHS}, {options}); r.train({hook})")


def assert_whole(ranks, batches=BATCHES):
    """With the same bits in the weights and the optimizers, and at the end of the schedule."""
    first, *others = (rank.finish() for rank in ranks)
    assert all(other == first for other in others)
    assert counted_once(first["sums"]) == (list(range(EPOCHS * batches * BATCH)), [])
    assert first["scheduler's steps"] == EPOCHS * batches


def seen(rank, field):
    return [event[field] for event in rank.events("batch")]


def rows_of(ranks):
    return [row for rank in ranks for rows in seen(rank, "rows") for row in rows]


def test_a_death_costs_one_step(cluster):
    killed, *survivors = started(cluster([3]), 3)
    begin(killed, "signalled_at(9, 'SIGKILL')")  # in mid-window
    for rank in survivors:
        begin(rank)
    assert killed.wait() == -signal.SIGKILL
    assert_whole(survivors)
    assert set(rows_of([killed])) & set(rows_of(survivors)) == set(seen(killed, "rows")[-1])
    assert seen(survivors[0], "rate") == seen(survivors[1], "rate")
    assert len(seen(survivors[0], "rate")) == EPOCHS * BATCHES + 1


def test_a_late_rank_with_a_fresh_loss_scaler_takes_the_same_steps(cluster, gate):
    *early, late = started(cluster([2]), 3)
    batches = 150
    for rank in early:
        begin(rank, f"Gate({str(gate.path)!r})", batches, "scale=4.0")
    early[0].wait_for("batch", 5)
    begin(late, "", batches, "scale=65536.0")
    late.wait_for("batch", 5)
    gate.open()
    assert_whole([*early, late], batches)
    rates = seen(late, "rate")
    assert rates == seen(early[0], "rate")[-len(rates) :]
    assert len(rows_of([*early, late])) == EPOCHS * batches * BATCH


def rates_alone():
    alone = ExactRank(BATCHES, EPOCHS)
    alone.optimizer.step()
    for _ in range(EPOCHS * BATCHES):
        yield alone.optimizer.param_groups[0]["lr"]
        alone.scheduler.step()


def test_a_run_resumes_at_the_next_step_from_a_checkpoint(cluster, tmp_path):
    hosts = cluster([2], flags=["--state", tmp_path])
    ranks = started(hosts, 2)
    for rank in ranks:
        begin(rank, "signalled_at(9, 'SIGTERM')")
    for rank in ranks:
        with pytest.raises(RemoteError, match="SystemExit: 0"):
            rank.finish()
    hosts.controller.wait_for("run ended")
    resumed = started(hosts, 2)
    for rank in resumed:
        begin(rank)
    assert_whole(resumed)
    assert seen(ranks[0], "rate") + seen(resumed[1], "rate") == list(rates_alone())
    assert len(rows_of(ranks + resumed)) == EPOCHS * BATCHES * BATCH


def test_a_step_on_nan_is_left_out_everywhere_and_its_samples_are_tried_again(cluster):
    ranks = faulty, sound = started(cluster([2]), 2)
    begin(faulty, "at_batch(9, lambda _: float('nan'))")
    begin(sound)
    assert_whole(ranks)
    assert len(rows_of(ranks)) == (EPOCHS * BATCHES + 1) * BATCH


BUSY = """
from tests.harness.processes import wait_until
def be_busy(rank):
    with rank.run.busy():
        wait_until(Gate(PATH).path.exists, "the test lets it go on")
"""


def test_the_others_go_on_without_a_rank_that_stays_busy(cluster, gate, tmp_path):
    ranks = busy, steady = started(cluster([2], scale=0.3), 2)
    batches, released = 150, tmp_path / "released"
    busy.do(f"PATH = {str(released)!r}\n{BUSY}")
    begin(busy, "at_batch(9, be_busy)", batches)
    begin(steady, f"Gate({str(gate.path)!r})", batches)
    steady.wait_for("batch", workers=[1])
    released.touch()
    busy.wait_for("caught up")
    busy.wait_for("batch", 12)
    gate.open()
    assert_whole(ranks, batches)
    assert set(rows_of([busy])) & set(rows_of([steady])) <= set(seen(busy, "rows")[8])
