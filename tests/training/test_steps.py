"""`run.steps`, `next_batch`, `share`, `evaluate` and `stop`, and lists of what `join` takes."""

import contextlib
import copy
import time

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._localsgd.gradient_sync import GradientSync
from flodl_py._localsgd.planner import Planner
from tests.harness.cluster import each
from tests.training import plans
from tests.training.kit import assert_identical, fit, mlp, regression
from tests.training.ranks import fit_epoch, on_two, parts, warnings_in

WHOLE = pytest.mark.parametrize("policy", ["cadence", "sync", "async"])
ALL = pytest.mark.parametrize("policy", ["cadence", "async", "exact", "auto"])
HELD_OUT = DataLoader(regression(50, seed=1), 7, shuffle=True)


def loss_of(model):
    return lambda batch: (model(batch[0]) - batch[1]).square().mean()


@WHOLE
def test_each_step_and_each_sample_goes_to_one_rank(world, policy):
    def script(pause_s):
        model, optimizer, loader = parts(size=40)
        scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 100)
        run, steps, seen = flodl_py.join(model, optimizer, loader, scheduler, policy=policy), [], []
        for step in run.steps(50):
            assert run.share(8) == 8
            batches = [run.next_batch() for _ in range(2)]
            fit(model, optimizer, batches[0])
            scheduler.step()
            time.sleep(pause_s)
            steps.append(step)
            seen += torch.cat([batch[2] for batch in batches]).tolist()
        assert scheduler.last_epoch == 50
        return model, steps, seen

    world(2)
    models, steps, seen = zip(*each([0.0, 0.002], script), strict=True)
    assert_identical(models)
    assert all(steps)
    assert sorted(steps[0] + steps[1]) == list(range(50))
    assert sorted(seen[0] + seen[1]) == sorted(20 * list(range(40)))


def accumulating(start, *, evaluates=False, policy=None):
    """With a rate set by hand, and three batches a step."""
    model, losses = copy.deepcopy(start), []
    optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(regression(80), 8)
    run = flodl_py.join(model, optimizer, loader, policy=policy or "exact")
    for step in run.steps(30):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 30)
        if evaluates and step % 7 == 0:
            losses.append(run.evaluate(HELD_OUT, loss_of(model)))
        for _ in range(3):
            loss_of(model)(run.next_batch()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return model, losses


@pytest.mark.parametrize("evaluates", [False, True])
def test_exact_steps_are_one_processs_and_sync_once_each(world, monkeypatch, capsys, evaluates):
    start, finish, syncs = mlp(), GradientSync.finish, []
    alone, losses = accumulating(start, evaluates=evaluates)
    monkeypatch.setattr(GradientSync, "finish", lambda *x, **y: syncs.append(1) or finish(*x, **y))
    world(2)
    for model, theirs in on_two(lambda _: accumulating(start, evaluates=evaluates)):
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-5)
        assert theirs[-4:] == pytest.approx(losses[-4:], abs=1e-5)
    assert len(syncs) == 2 * 29
    assert not warnings_in(capsys)


def test_a_loop_of_steps_evaluates_through_every_strategy(world, monkeypatch):
    monkeypatch.setattr(Planner, "_choice", Planner._choice)
    plans.follow(*plans.every_strategy(8))

    def script(_):
        model, optimizer, _ = parts()
        run, shares, modes = flodl_py.join(model, optimizer, policy="auto"), [], set()
        for step in run.steps(150):
            if step % 5 == 0:
                run.evaluate(HELD_OUT, loss_of(model))
            shares.append(run.share(8))
            fit(model, optimizer, regression(shares[-1], step).tensors)
            shares[-1] *= not run._driver.machine.evaluator.is_step_void
            modes.add(plans.strategy_of(run))
        return model, sum(shares), modes

    world(2)
    models, samples, modes = zip(*on_two(script), strict=True)
    assert_identical(models)
    assert 150 * 8 <= sum(samples) < 165 * 8  # copying a state drops the steps during a round
    assert modes[0] | modes[1] == {"exact", "divided", "whole", "alone"}


@pytest.mark.parametrize("policy", ["auto", "exact"])
def test_a_script_that_never_asks_for_its_share_is_never_divided(world, capsys, policy):
    def script(_):
        model, optimizer, _ = parts()
        run, steps = flodl_py.join(model, optimizer, policy=policy), []
        for step in run.steps(40):
            fit(model, optimizer, regression(8, step).tensors)
            steps.append(step)
        return model, steps

    world(2)
    models, steps = zip(*on_two(script), strict=True)
    assert_identical(models)
    assert sorted(steps[0] + steps[1]) == list(range(40))
    assert ["never asks" in each for each in warnings_in(capsys)] == [True] * (policy == "exact")


@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize("policy", ["cadence", "auto"])
def test_a_loop_of_few_steps_ends(world, policy, count):
    def script(_):
        model, optimizer, loader = parts()
        run = flodl_py.join(model, optimizer, loader, policy=policy)
        return [step for step in run.steps(count) if fit(model, optimizer, run.next_batch())]

    world(2)
    assert set(sum(on_two(script), [])) == set(range(count))  # noqa: RUF017


def test_a_loop_of_steps_resumes_where_it_stood_and_may_be_longer(host, tmp_path):
    def train(count, last=None):
        model, optimizer, loader = parts(size=800)
        run, seen = flodl_py.join(model, optimizer, loader, policy="sync"), {}
        with contextlib.closing(run.steps(count)) as steps:
            for step in steps:
                if step == last:
                    break
                fit(model, optimizer, batch := run.next_batch())
                seen[step] = int(batch[2][0]), torch.rand(()).item()
        return seen

    hosts = host(1, flags=["--state", tmp_path])
    seen = train(20, last=12)
    hosts.controller.wait_for("run ended")
    with pytest.raises(flodl_py.ConfigError, match=r"counts by run\.steps"):
        next(flodl_py.join(*parts(size=800)).epochs(1))
    hosts.controller.wait_for("run ended", 2)
    resumed = train(30)
    assert list(resumed) == list(range(12, 30))
    firsts, draws = zip(*(seen | resumed).values(), strict=True)
    assert firsts == tuple(range(0, 240, 8))
    assert len(set(draws)) == 30


@ALL
def test_ranks_share_an_evaluation_and_get_one_processs_mean(world, policy):
    def script(_):
        model, optimizer, loader = parts(lambda: mlp(nn.Dropout(0.5)))
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        run = flodl_py.join(model, optimizer, loader, scheduler, policy=policy)
        results, sizes = {}, []

        def judge(batch):
            sizes.append(len(batch[0]))
            return {"loss": loss_of(model)(batch), "number": batch[2].double().mean()}

        for epoch in run.epochs(3):
            fit_epoch(run, model, optimizer)
            results[epoch] = run.evaluate(HELD_OUT, judge)
            scheduler.step(results[epoch]["loss"])
            assert model.training
        whole = loss_of(model.eval())(HELD_OUT.dataset.tensors).item()
        return results, sum(sizes), {"loss": pytest.approx(whole), "number": pytest.approx(24.5)}

    world(2)
    (ours, our_samples, last), (theirs, their_samples, _) = on_two(script)
    assert (ours | theirs) == (theirs | ours)
    assert (ours | theirs)[2] == last
    assert our_samples + their_samples == 3 * 50


@pytest.mark.parametrize("policy", ["cadence", "exact"])
def test_different_evaluations_at_one_time_are_not_blended(world, policy):
    def script(_):
        model, optimizer, loader = parts()
        run, found = flodl_py.join(model, optimizer, loader, policy=policy), []
        for _ in run.epochs(2):
            fit_epoch(run, model, optimizer)
            if run.is_leader:
                assert run.evaluate([1] * 9, float) == 1
            found += [run.evaluate([value] * 9, float) for value in (2, 3)]
        return found

    world(2)
    fewer, more = sorted(on_two(script), key=len)
    assert more == [2, 3, 2, 3]
    # A rank that is still evaluating may find that the other has trained the whole second epoch.
    assert fewer == more or (policy, fewer) == ("cadence", [2, 3])


@pytest.mark.parametrize("kind", ["plateau", "by hand", "seldom", "seldom, told"])
def test_what_one_rank_does_at_a_step_reaches_the_others(world, capsys, kind):
    def script(_):
        model, optimizer, loader = parts(lr=0.08)
        model[0].requires_grad_(False)
        scheduler = {
            "plateau": lambda: lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0),
            "by hand": lambda: None,
        }.get(kind, lambda: lr_scheduler.ExponentialLR(optimizer, 0.5))()
        options = {"scheduler_period": 31} if "told" in kind else {}
        seen = {"steps": []}
        run = flodl_py.join(
            model, optimizer, loader, scheduler, policy="sync", extra_state=seen, **options
        )
        for step in run.steps(100):
            fit(model, optimizer, run.next_batch())
            if kind == "plateau" and step % 31 == 0:
                scheduler.step(run.evaluate([-step], float))
            elif step % 31 == 30 and kind != "plateau":
                seen["steps"].append(step)
                model.requires_grad_()
                optimizer.param_groups[0]["lr"] /= 1 if scheduler else 2
                scheduler and scheduler.step()
        assert (
            kind == "plateau"
            or (seen["steps"] == [30, 61, 92] and model[0].weight.requires_grad)
            or "told" in kind
        )
        return optimizer.param_groups[0]["lr"]

    world(2)
    assert on_two(script) == pytest.approx([0.01] * 2)
    assert not warnings_in(capsys)


def test_ranks_that_draw_from_equal_generators_are_told(world, capsys):
    def script(_):
        model, optimizer, _ = parts()
        run, own = flodl_py.join(model, optimizer), torch.Generator().manual_seed(0)
        for _ in run.steps(30):
            fit(model, optimizer, (torch.randn(run.share(8), 4, generator=own), 0, None))

    world(2)
    on_two(script)
    assert ["same first batch" in each for each in warnings_in(capsys)] == [True]


def test_the_others_do_the_part_of_a_rank_whose_function_fails(world):
    def script(fails):
        model, optimizer, loader = parts()
        run, result = flodl_py.join(model, optimizer, loader), None
        for _ in run.epochs(1):
            fit_epoch(run, model, optimizer)
            with contextlib.suppress(ZeroDivisionError):
                batches = list(torch.arange(100.0).split(5))
                result = run.evaluate(batches, lambda batch: batch.mean().item() / (not fails))
        return result

    world(2)
    assert on_two(script) == [49.5, None]


@ALL
@pytest.mark.parametrize("where", ["batch", "epoch", "epoch and break"])
def test_one_rank_stops_the_run_for_all(world, policy, where):
    def script(_):
        model, optimizer, loader = parts()
        run, epoch = flodl_py.join(model, optimizer, loader, policy=policy), 0
        for epoch in run.epochs(50):
            for batch in run.loader:
                fit(model, optimizer, batch)
                if where == "batch" and run.is_leader and epoch >= 1:
                    run.stop()
            if run.is_leader and epoch >= 1:
                run.stop()
                if where == "epoch and break":
                    break
        assert run._driver.local.replicated.finished
        assert epoch <= 2
        return model

    world(2)
    assert_identical(on_two(script))


def test_a_script_alone_counts_steps_evaluates_and_stops():
    model, optimizer, loader = parts(size=20)
    run, seen = flodl_py.join(model, optimizer, loader), []
    for step in run.steps(100):
        seen.append((step, run.share(8), int(run.next_batch()[2][0])))
        if step == 3:
            run.stop()
    assert seen == [(0, 8, 0), (1, 8, 8), (2, 8, 16), (3, 8, 0)]
    assert run.evaluate(loader, lambda batch: batch[2].float().mean()) == pytest.approx(9.5)
    run = flodl_py.join(model, optimizer, loader)
    assert isinstance(run.loader, DataLoader)
    assert [run.stop() for _ in run.epochs(3) for _ in run.loader] == [None]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda run: run.loader, "needs a loader"),
        (lambda run: run.epochs(1), "needs a loader"),
        (lambda run: run.steps(-1), "steps must be 0 or more"),
        (lambda run: run.share(0), "1 or more"),
        (lambda run: run.evaluate([], float), "nothing to average"),
        (lambda run: run.evaluate([1], lambda _: torch.ones(2)), "must be one number"),
        (lambda run: run.evaluate([1], lambda _: dict.fromkeys(range(999), 1)), "Give fewer"),
        (lambda _: flodl_py.join(*parts()).next_batch(), r"inside `for step"),
        (lambda _: flodl_py.join([mlp(), 3], parts()[1]), "holds a int"),
        (lambda _: flodl_py.join(mlp(), {}), "is empty"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(flodl_py.ConfigError, match=words):
        mistake(flodl_py.join(*parts()[:2]))


def gan(start, policy, pause_s=0.0):
    models = copy.deepcopy(start)
    optimizers = {name: torch.optim.Adam(each.parameters(), 0.01) for name, each in models.items()}
    schedulers = [lr_scheduler.ExponentialLR(each, 0.97) for each in optimizers.values()]
    run = flodl_py.join(models, optimizers, DataLoader(regression(), 8), schedulers, policy=policy)
    for _ in run.epochs(3):
        for noise, real, _ in run.loader:
            time.sleep(pause_s)
            fake, critic = models["generator"](noise), models["critic"]
            optimizers["critic"].zero_grad()
            (critic(fake.detach()).square() + (critic(real) - 1).square()).mean().backward()
            optimizers["critic"].step()
            optimizers["generator"].zero_grad()
            (critic(fake) - 1).square().mean().backward()
            optimizers["generator"].step()
            for scheduler in schedulers:
                scheduler.step()
    return nn.ModuleDict(models), [each.param_groups[0]["lr"] for each in optimizers.values()]


@pytest.mark.parametrize("policy", ["cadence", "exact"])
def test_several_models_optimizers_and_schedulers(world, policy):
    start = {"generator": mlp(), "critic": nn.Linear(1, 1)}
    alone, rates = gan(start, policy)
    world(2)
    models, theirs = zip(
        *each([0.0, 0.002], lambda pause_s: gan(start, policy, pause_s)), strict=True
    )
    assert_identical(models)
    assert list(theirs) == [pytest.approx(rates)] * 2
    if policy == "exact":
        torch.testing.assert_close(models[0].state_dict(), alone.state_dict(), rtol=0, atol=1e-5)
