"""`flodl drain` and `flodl stop` at awkward moments of a training."""

import threading
from concurrent.futures import wait

import pytest

from flodl_py import FlodlError
from flodl_py._cli.requests import ask_to_drain
from flodl_py._client.connecting import find_destination
from flodl_py._localsgd.saving import Saver
from flodl_py._net.address import parse_address
from tests.harness.cluster import each, in_background
from tests.harness.processes import wait_until
from tests.training.kit import Tallying, counted_once


def drain(daemons, host=None):
    """Returns once the controller has the request, with a future of the command's answer."""
    answer = in_background(ask_to_drain, parse_address(daemons.address, "it"), host)
    daemons.controller.wait_for("draining")
    return answer


def train_until_stopped(daemons, rank, batches):
    answers = []

    def stop(_):
        if len(rank.batches) == batches:
            answers.append(drain(daemons))

    return in_background(rank.train, stop).exception(60), answers[0]


def test_a_stop_loses_no_batch_and_the_resume_repeats_none(host, tmp_path):
    daemons = host(1, flags=["--state", tmp_path])
    first = Tallying(400, pause_s=0.001)
    ending, answer = train_until_stopped(daemons, first, 1)
    assert (type(ending), ending.code) == (SystemExit, 0)
    assert f"resumes from {tmp_path}" in answer.result(60)
    second = Tallying(400).train()
    second.assert_each_counted_once()
    assert len(first.batches) + len(second.batches) == 100


def test_a_stop_in_the_last_window_lets_the_script_end(host, tmp_path):
    daemons = host(1, flags=["--state", tmp_path])
    ending, answer = train_until_stopped(daemons, Tallying(400), 100)
    assert ending is None
    assert "the training has finished" in answer.result(60)


def test_a_stop_whose_checkpoint_cannot_be_written_fails_on_both_sides(host, tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_RESCUE_DIR", str(tmp_path / "runs"))  # which fails too
    daemons = host(1, flags=["--state", tmp_path])
    rank, answers = Tallying(400), []

    def stop(_):
        if not answers:
            (tmp_path / "runs").write_text("in the way")
            answers.append(drain(daemons))

    assert in_background(rank.train, stop).exception(60).code == 1
    with pytest.raises(FlodlError, match="their last windows are lost"):
        answers[0].result(60)


def test_a_stop_waits_for_a_controller_that_is_restarting(host, tmp_path, monkeypatch):
    daemons = host(1, flags=["--state", tmp_path])
    save_last, restarts = Saver.save_last, []

    def lose_the_controller_first(saver, **options):
        daemons.controller.kill()
        restarts.append(in_background(daemons.start_controller))
        return save_last(saver, **options)

    monkeypatch.setattr(Saver, "save_last", lose_the_controller_first)
    ending, answer = train_until_stopped(daemons, Tallying(400), 1)
    wait([answer, *restarts], 60)
    assert ending.code == 0
    assert daemons.controller.wait_for("checkpoint stored")


def test_a_drained_rank_stays_until_one_that_is_away_has_its_weights(cluster, monkeypatch):
    daemons, own = cluster([1, 1]), threading.local()
    monkeypatch.setenv("FLODL_SALT", daemons.salt)
    monkeypatch.setattr(
        "flodl_py._training.run.find_training_destination",
        lambda: find_destination(daemons.relay_addresses[own.host], trains=True),
    )
    away, drained = Tallying(4000), Tallying(4000, pause_s=0.001)
    is_away, committed = threading.Event(), []

    def validate(rank):
        if not is_away.is_set():
            with rank.run.busy():
                is_away.set()
                drain(daemons, "h1")
                windows = (
                    wait_until(lambda: drained.run, "it has joined") and drained.progress.windows
                )
                wait_until(lambda: drained.progress.windows > windows + 2, "it has trained on")
                committed.extend(drained.batches[: drained.progress.ledger.batches])

    def play(host):
        own.host = host
        if host:
            with pytest.raises(SystemExit):
                drained.train(lambda _: is_away.wait(60))
        else:
            away.train(validate)

    each([0, 1], play)
    assert counted_once(away.model.sums.detach()) == (list(range(4000)), [])
    assert [batch for batch in committed if batch not in away.batches]
