"""Ranks that come late, stay away or produce NaN."""

import contextlib
import copy
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._cli.requests import ask_for_status
from flodl_py._net.address import parse_address
from flodl_py._training.integration import RunControl
from tests.harness.cluster import each, errors_of, in_background
from tests.harness.processes import wait_until
from tests.training.kit import Tallying, assert_identical, fit, mlp, regression


@pytest.mark.parametrize("policy", ["cadence", "sync", "async"])
@pytest.mark.parametrize("says_so", [True, False], ids=["busy", "late"])
def test_a_rank_that_stays_away_holds_nobody_and_gets_the_final_weights(
    world, monkeypatch, policy, says_so
):
    world(2)
    # With a scale of 100, waiting out the grace would outlast the test.
    monkeypatch.setenv("FLODL_NET_TIMEOUT_SCALE", "100" if says_so else "0.1")
    steady, away = (Tallying(400, 2, policy=policy) for _ in range(2))

    def stay_away(rank):
        if len(rank.batches) == 5:
            with rank.run.busy() if says_so else contextlib.nullcontext():
                wait_until(
                    lambda: steady.run and steady.progress.finished, "the other has finished"
                )

    each([steady, away], lambda rank: rank.train(stay_away) if rank is away else rank.train())
    assert_identical([steady.model, away.model])
    away.assert_each_counted_once()
    assert steady.run.is_leader != away.run.is_leader


@pytest.mark.parametrize("policy", ["cadence", "async"])
def test_what_a_rank_logs_while_it_falls_behind_still_reaches_the_status(host, policy):
    daemons = host(2)
    steady, away = (Tallying(400, policy=policy) for _ in range(2))
    gone_on = threading.Event()

    def validate(rank):
        if len(rank.batches) == 1:
            with rank.run.busy():
                wait_until(lambda: steady.run and steady.progress.windows > 1, "it is behind")
                rank.run.log(validation_loss=1.5)
            gone_on.set()

    def linger(rank):
        if rank.progress.windows > 1:
            assert gone_on.wait(60)

    hooks = {steady: linger, away: validate}
    each(hooks, lambda rank: rank.train(hooks[rank]))
    assert ask_for_status(parse_address(daemons.address, "it")).metrics == {"validation_loss": 1.5}


def test_a_rank_that_gives_up_ends_nothing_for_one_that_is_away(world):
    world(2)
    quitter, away = Tallying(200, 3), Tallying(200, 3)
    is_away = threading.Event()

    def give_up(_):
        run = quitter.run = flodl_py.join(
            quitter.model, quitter.optimizer, quitter.loader, outer="average"
        )
        for _ in run.epochs(3):
            assert is_away.wait(60)
            RunControl(run).give_up()

    def validate(rank):
        if not is_away.is_set():
            with rank.run.busy():
                is_away.set()
                wait_until(lambda: quitter.run and quitter.progress.windows > 1, "it has synced")

    each([give_up, away.train], lambda play: play(validate))
    away.assert_each_counted_once()
    assert_identical([quitter.model, away.model])


def test_a_short_spell_of_being_busy_costs_no_work(world, capsys):
    controller = parse_address(world(2).address, "it")
    together = threading.Barrier(2)

    def is_away(rank):
        return ask_for_status(controller).ranks[rank.run.rank].state == "away"

    def pause(rank):
        if len(rank.batches) == 1:
            with rank.run.busy():
                wait_until(lambda: is_away(rank), "the controller has heard")
            wait_until(lambda: not is_away(rank), "the other's offer cannot overtake that")
            together.wait(60)

    ranks = each([Tallying(200), Tallying(200)], lambda rank: rank.train(pause))
    assert sum(len(rank.batches) for rank in ranks) == 50
    assert "fell behind" not in capsys.readouterr().err


def test_ranks_that_take_turns_at_being_busy_lose_no_committed_work(world):
    world(2)
    one, other = Tallying(2000), Tallying(2000)
    turns = [threading.Event(), threading.Event()]

    def first_away(rank):
        if len(rank.batches) == 1:
            with rank.run.busy():
                assert turns[0].wait(60)
            turns[1].set()

    def then_away(rank):
        if rank.progress.windows >= 3 and not turns[0].is_set():
            with rank.run.busy():
                turns[0].set()
                assert turns[1].wait(60)

    hooks = {one: first_away, other: then_away}
    each(hooks, lambda rank: rank.train(hooks[rank]))
    one.assert_each_counted_once()
    early = {index for batch in other.batches[:3] for index in batch}
    assert early.isdisjoint(index for batch in one.batches for index in batch)


def test_a_late_joiner_gets_all_of_the_state_with_no_callbacks(world, gate):
    cluster = world(1)
    joins, begun = len(cluster.controller.events("rank admitted")), threading.Event()
    history, joined = [], []

    def train(first):
        model, ema = mlp(), mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 if first else 0.5)
        extra = {"ema": ema, "best": torch.zeros(2), "log": [], "rng": 0}
        loader = DataLoader(regression(4000), 4)
        run = flodl_py.join(model, optimizer, loader, outer="nesterov", extra_state=extra)

        def everything():
            arrays = run._driver.replica.weights.anchors.arrays()
            state = optimizer.state_dict()
            plain = {**extra, "ema": ema.state_dict()}
            return copy.deepcopy([arrays, state["state"], state["param_groups"][0]["lr"], plain])

        if not first:
            joined.append(everything())
            gate.open()
        for _ in run.epochs(1):
            for batch in run.loader:
                if first and not (joined and len(history) > joined[0][3]["best"][0]):
                    history.append(everything())
                extra["log"] = [fit(model, optimizer, batch).item(), float("inf")]
                extra["best"] += 1
                extra["rng"] = np.arange(len(history))
                if run._driver.local.replicated.windows > 1:
                    begun.set()
                    gate()
        return model

    founder = in_background(train, True)
    assert begun.wait(60)
    assert_identical([train(False), founder.result(60)])
    assert len(cluster.controller.events("rank admitted")) == joins + 1
    (got,) = joined
    steps = int(got[3]["best"][0])
    assert any(name.startswith("momentum/") for name in got[0])
    assert got[1][0]["step"] == steps > 0
    assert got[2] == 0.01
    torch.testing.assert_close(got, history[steps], rtol=0, atol=0)


def _spoil(model):
    with torch.no_grad():
        model.sums[0, 0] = torch.nan


@pytest.mark.parametrize("policy", ["cadence", "sync", "async"])
def test_a_rank_that_gives_nan_once_catches_up_and_its_samples_are_done_again(world, policy):
    world(2)
    sound, faulty = (Tallying(800, policy=policy) for _ in range(2))

    def glitch(rank):
        if rank is faulty and len(rank.batches) == 5:
            _spoil(rank.model)

    each([sound, faulty], lambda rank: rank.train(glitch))
    assert_identical([sound.model, faulty.model])
    sound.assert_each_counted_once()


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_optimizer_that_nan_has_reached_is_mended(world, ranks):
    world(ranks)
    models = [mlp() for _ in range(ranks)]

    def train(model):
        optimizer, count = torch.optim.AdamW(model.parameters()), 0
        run = flodl_py.join(model, optimizer, DataLoader(regression(400), 4))
        for _ in run.epochs(2):
            for x, y, indices in run.loader:
                count += 1
                spoiled = model is models[0] and count == 10
                fit(model, optimizer, (x * torch.nan if spoiled else x, y, indices))
        return [value for state in optimizer.state.values() for value in state.values()]

    assert all(value.isfinite().all() for state in each(models, train) for value in state)
    assert_identical(models)
    assert models[0][0].weight.isfinite().all()


@pytest.mark.parametrize(
    ("ranks", "policy"), [(1, "cadence"), (3, "cadence"), (2, "sync"), (2, "async")]
)
def test_a_sample_that_always_gives_nan_is_named_after_a_few_tries(world, ranks, policy):
    world(ranks)
    tries = []

    def poison(rank):
        if 123 in rank.batches[-1]:
            tries.append(rank.batches[-1])
            _spoil(rank.model)

    errors = errors_of(
        [Tallying(600, policy=policy) for _ in range(ranks)], lambda r: r.train(poison)
    )
    assert 3 <= len(tries) <= 6
    for error in errors:
        assert isinstance(error, flodl_py.FlodlError)
        assert f"samples {sorted(tries[-1])} of the dataset" in str(error)


def test_a_rank_that_always_gives_nan_fails_alone(world):
    world(2)
    sound, faulty = Tallying(800, policy="sync"), Tallying(800, policy="sync")
    errors = errors_of(
        [sound, faulty], lambda r: r.train(lambda _: r is faulty and _spoil(r.model))
    )
    assert errors[0] is None
    assert "8 windows in a row" in str(errors[1])
    sound.assert_each_counted_once()
