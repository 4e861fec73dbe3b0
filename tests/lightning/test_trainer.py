"""A Trainer's settings mean on several ranks what they mean on one."""

import signal

import pytest

slow = pytest.mark.slow


def both(start, pair, **options):
    ranks = [start("regress", pair, r, **{"pause_s": 0.003 * r} | options) for r in range(2)]
    return [rank.result() for rank in ranks]


def assert_on_schedule(results, alone):
    rate_at = dict(alone["rates"])
    for result in results:
        steps, rates = zip(*result["rates"], strict=True)
        assert list(steps) == sorted(steps)
        assert list(rates) == [rate_at[step] for step in steps]
        assert result["ended_at"] == alone["ended_at"]
        assert result["weights"] == results[0]["weights"]


def test_a_model_trains_on_unequal_ranks_through_a_kill(start, pair, tmp_path):
    fast, victim = (start("regress", pair, r, max_epochs=5, gated=True) for r in range(2))
    victim.wait_for("window")
    victim.signal(signal.SIGKILL)
    victim.status()
    slow = start("regress", pair, 1, restarts=1, max_epochs=5, gated=True, pause_s=0.01)
    slow.wait_for("window")
    (tmp_path / "gate").touch()
    results = [fast.result(), slow.result()]
    assert_on_schedule(results, start("regress", max_epochs=5).result())
    (_, untrained), *_, (_, trained) = results[0]["validations"]
    assert trained < untrained / 3
    assert results[0]["batches"] > results[1]["batches"]


@pytest.mark.parametrize(
    "schedule", ["step", *(pytest.param(s, marks=slow) for s in ("epoch", "plateau"))]
)
def test_schedulers_validation_and_checkpoints_follow_the_run(start, pair, tmp_path, schedule):
    options = {"schedule": schedule, "max_epochs": 3, "accumulate_grad_batches": 4}
    results = both(start, pair, **options)
    saved = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.ckpt"))
    assert saved == [
        "final-0.ckpt",
        "saved/epoch=2-step=39.ckpt",
        "saved/rank-1/epoch=2-step=39.ckpt",
    ]
    assert_on_schedule(results, start("regress", **options).result())
    assert sum(result["batches"] for result in results) == 3 * 51
    assert results[0]["validations"][1:] == results[1]["validations"][1:]
    for result in results:
        assert [step for step, _ in result["validations"]] == [0, 13, 26, 39]
        assert result["best"] == result["weights"]
        assert result["logged"] == ["flat", "loss", "val_loss"]


@slow
def test_max_steps_counts_the_steps_of_all_ranks(start, pair):
    results = both(start, pair, max_steps=80)
    assert results[0]["weights"] == results[1]["weights"] == results[0]["best"]
    assert sum(result["batches"] for result in results) == pytest.approx(80, abs=15)
    assert [result["ended_at"] for result in results] == [[2, 80]] * 2


@slow
def test_one_rank_validates_and_saves_at_the_steps_that_lightning_would(start, cluster, tmp_path):
    options = {"max_steps": 40, "accumulate_grad_batches": 2, "val_check_interval": 20}
    options["saver"] = {"every_n_train_steps": 13, "save_top_k": -1}
    in_a_run = start("regress", cluster([1]), **options).result()
    saved = sorted(path.name for path in (tmp_path / "saved").iterdir())
    (tmp_path / "saved").rename(tmp_path / "earlier")
    alone = start("regress", **options).result()
    assert saved == sorted(path.name for path in (tmp_path / "saved").iterdir())
    assert [step for step, _ in in_a_run["validations"]] == [s for s, _ in alone["validations"]]
    assert (in_a_run["rates"], in_a_run["ended_at"]) == (alone["rates"], alone["ended_at"])


@slow
def test_a_checkpoint_every_n_steps_is_not_leapt_over(start, pair, tmp_path):
    both(start, pair, max_epochs=4, saver={"every_n_train_steps": 34, "save_top_k": -1})
    for folder in (tmp_path / "saved", tmp_path / "saved" / "rank-1"):
        steps = sorted(int(path.stem.rpartition("=")[2]) for path in folder.glob("*.ckpt"))
        assert steps[-1] == 204 and len(steps) >= 3 and not any(step % 34 for step in steps)


@slow
def test_a_newcomer_stops_early_together_with_the_others(start, pair, tmp_path):
    options = {"max_epochs": 50, "limit_train_batches": 12, "patience": 25, "gated": True}
    survivor, victim = (start("regress", pair, r, schedule="epoch", **options) for r in range(2))
    victim.wait_for("epoch 2")
    victim.signal(signal.SIGKILL)
    victim.status()
    newcomer = start("regress", pair, 1, restarts=1, schedule="epoch", **options)
    newcomer.wait_for("window")
    (tmp_path / "gate").touch()
    results = [survivor.result(), newcomer.result()]
    assert results[1]["epochs"][0] >= 2
    assert [result["epochs"][-1] for result in results] == [25, 25]
    assert_on_schedule(results, start("regress", schedule="epoch", **options).result())


@slow
def test_a_rank_that_validates_for_long_holds_nobody_up_and_misses_epochs(start, pair, tmp_path):
    options = {"schedule": "epoch", "max_epochs": 8, "limit_train_batches": 30}
    quick = start("regress", pair, 0, pause_s=0.02, **options)
    stalled = start("regress", pair, 1, stalls=True, **options)
    quick.wait_for("epoch 3")
    (tmp_path / "gate").touch()
    results = [quick.result(), stalled.result()]
    assert results[1]["epochs"][0] == 0 and 2 not in results[1]["epochs"]
    assert_on_schedule(results, start("regress", **options).result())


@slow
def test_ranks_that_run_out_of_time_in_mid_epoch_end_with_the_same_weights(start, pair):
    options = {"schedule": "epoch", "max_epochs": -1, "max_time": {"seconds": 2}, "gated": True}
    results = both(start, pair, **options | {"pause_s": 0.2})
    assert results[0]["weights"] == results[1]["weights"] == results[0]["best"]
    assert 0 < sum(result["batches"] for result in results) < 51


def test_what_cannot_be_honoured_is_refused_by_name(start, cluster):
    messages = start("refusals", cluster([1])).result()
    assert len(messages) > 15
    assert {words: message for words, message in messages.items() if words not in message} == {}
