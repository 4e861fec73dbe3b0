"""Scripts that change, peek at or count their loader, and ranks that differ."""

import contextlib
import random
import time

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Subset, default_collate

import flodl_py
from flodl_py._training.random_state import RandomState
from tests.harness.cluster import each, errors_of, in_background
from tests.training.kit import fit, regression
from tests.training.ranks import fit_epoch, on_two, parts, warnings_in

POLICIES = pytest.mark.parametrize("policy", ["cadence", "async", "exact", "auto"])


@pytest.mark.parametrize("policy", ["cadence", "async", "exact"])
def test_an_epoch_uses_the_dataset_and_batch_size_that_are_there(world, capsys, policy):
    everything, plan = list(regression(128)), [(64, 8), (128, 8), (128, 16), (32, 4)]

    def script(_):
        model, optimizer, _ = parts()
        loader = DataLoader(dataset := everything[:64], 8, shuffle=True)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.99)
        run, seen = flodl_py.join(model, optimizer, loader, scheduler, policy=policy), []
        for epoch in run.epochs(4):
            size, loader.batch_sampler.batch_size = plan[epoch]
            dataset[:] = everything[:size]
            seen.append([])
            for batch in run.loader:
                fit(model, optimizer, batch)
                scheduler.step()
                seen[-1] += batch[2].tolist()
        assert scheduler.last_epoch == 8 + 16 + 8 + 8
        return seen

    world(2)
    for (size, _), ours, theirs in zip(plan, *on_two(script), strict=True):
        assert sorted(ours + theirs) == list(range(size))
    assert not warnings_in(capsys)


def test_a_rank_whose_dataset_alone_has_grown_is_refused(world):
    def script(grows):
        model, optimizer, _ = parts()
        run = flodl_py.join(model, optimizer, DataLoader(dataset := list(regression(64)), 8))
        for _ in run.epochs(2):
            fit_epoch(run, model, optimizer)
            dataset += dataset * grows

    world(2)
    steady, grown = errors_of(range(2), script)
    assert steady is None
    assert "has 128 samples in epoch 1, but the run's has 64" in str(grown)


@POLICIES
def test_a_look_at_a_batch_loses_no_sample(world, policy):
    def script(_):
        model, optimizer, loader = parts()
        run, seen = flodl_py.join(model, optimizer, loader, policy=policy), []
        assert len(next(iter(run.loader))[0]) == 8
        for _ in run.epochs(2):
            next(iter(run.loader))
            next(iter(run.loader))
            seen += fit_epoch(run, model, optimizer)
        return seen

    world(2)
    assert sorted(sum(on_two(script), [])) == sorted(2 * list(range(96)))  # noqa: RUF017


def test_a_new_iterator_for_every_step_repeats_no_sample(world):
    def script(_):
        model, optimizer, loader = parts()
        run, seen = flodl_py.join(model, optimizer, loader), []
        for _ in run.epochs(1):
            while batch := next(iter(run.loader), None):
                fit(model, optimizer, batch)
                seen += batch[2].tolist()
        return seen

    world(2)
    assert sorted(sum(on_two(script), [])) == list(range(96))  # noqa: RUF017


def test_counting_on_the_loaders_length_is_named(world, capsys):
    def script(_):
        model, optimizer, loader = parts()
        run = flodl_py.join(model, optimizer, loader)
        for _ in run.epochs(2):
            batches = iter(run.loader)
            with pytest.raises(flodl_py.ConfigError, match=r"len\(run\.loader\)"):
                [fit(model, optimizer, next(batches)) for _ in range(len(run.loader))]
            assert 12 / len(run.loader) == 1

    world(2)
    on_two(script)
    assert ["is not a mean" in each for each in warnings_in(capsys)] == [True, True]


def test_a_mean_by_the_datasets_length_and_a_loader_of_the_scripts_own_are_named(world, capsys):
    def script(_):
        model, optimizer, loader = parts()
        run = flodl_py.join(model, optimizer, loader, policy="sync")
        run.loader.collate_fn = lambda samples: [*default_collate(samples)[:2], torch.tensor([-1])]
        with pytest.raises(AttributeError):
            run.loader = loader
        for epoch in run.epochs(3):
            if epoch == 2:
                fit(model, optimizer, next(iter(loader)))
                continue
            assert set(fit_epoch(run, model, optimizer)) == {-1}
            assert (epoch + 1) * len(run.loader) in (12, 24)
            if epoch:
                assert 96 / len(run.loader.dataset) == 1

    world(2)
    on_two(script)
    warnings = warnings_in(capsys)
    assert len(warnings) == 4
    for words in ("len(run.loader.dataset)", "without run.loader"):
        assert sum(words in each for each in warnings) == 2


def test_a_thread_that_fetches_ahead_is_refused(world):
    world(1)
    run = flodl_py.join(*parts())
    with contextlib.closing(run.epochs(1)) as epochs:
        next(epochs)
        with pytest.raises(flodl_py.ConfigError, match="another thread"):
            in_background(list, run.loader).result()


def test_a_second_scheduler_that_join_was_not_given_is_kept_in_its_place(world):
    def script(pause_s):
        model, optimizer, loader = parts(size=256)
        decay = lr_scheduler.ExponentialLR(optimizer, 0.99)
        warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=128)
        unused = lr_scheduler.StepLR(optimizer, 1)
        run = flodl_py.join(model, optimizer, loader, decay)
        for _ in run.epochs(2):
            for batch in run.loader:
                fit(model, optimizer, batch)
                decay.step()
                warm_up.step()
                time.sleep(pause_s)
        assert unused.last_epoch == 0
        return optimizer.param_groups[0]["lr"]

    world(2)
    assert each([0.0, 0.003], script) == pytest.approx([0.02 * 0.99**64 * 0.55] * 2)


def differing(*, lr=0.02, first=0, epochs=2, by_hand=False, leaves=False):
    model, optimizer, _ = parts(lr=lr)
    loader = DataLoader(Subset(regression(400), range(first, first + 320)), 8)
    run = flodl_py.join(model, optimizer, loader, policy="sync")
    for _ in run.epochs(epochs):
        for batch in run.loader:
            optimizer.param_groups[0]["lr"] *= 0.99**by_hand
            fit(model, optimizer, batch)
        if leaves and run.is_leader:
            break


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        ({"lr": 0.04}, {}, "learning rate is not the others'"),
        ({"first": 1}, {}, "the ranks' data differ"),
        ({"epochs": 1}, {}, "different numbers of epochs"),
        ({"by_hand": True}, {}, "sets its rate by the step"),
        ({"leaves": True}, {"leaves": True}, "run.stop()"),
    ],
)
def test_what_would_silently_change_the_model_is_named_once(world, capsys, ours, theirs, words):
    world(2)
    each([ours, theirs], lambda options: differing(**options))
    assert [words in each for each in warnings_in(capsys)] == [True]


def draws():
    return torch.rand(()).item(), random.random(), np.random.random()


def test_ranks_with_one_seed_draw_apart_in_the_loop_and_alike_outside():
    inside, outside = [], []
    for place in ((0, 0), (1, 0), (0, 1)):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        with RandomState().own(*place):
            inside += draws()
        outside.append(draws())
    assert len(set(inside)) == 9
    assert len(set(outside)) == 1


def test_so_they_do_on_their_gpus(monkeypatch):
    """torch.cuda's own functions, over generators on the CPU."""
    generators = [torch.Generator(), torch.Generator()]
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 2)
    inside, outside = set(), set()
    for rank in range(2):
        torch.manual_seed(0)
        with RandomState().own(rank):
            inside.add(torch.rand((), generator=generators[rank]).item())
        outside.add(torch.rand((), generator=generators[rank]).item())
    assert (len(inside), len(outside)) == (2, 1)


def test_the_random_state_carries_on_after_a_resume(host, tmp_path, monkeypatch):
    def train(last=None):
        model, optimizer, loader = parts()
        torch.manual_seed(0)
        run, found = flodl_py.join(model, optimizer, loader, policy="sync"), []
        set_up = torch.rand(()).item()
        with contextlib.closing(run.epochs(4)) as epochs:
            for epoch in epochs:
                found.append(torch.rand(()).item())
                for index, batch in enumerate(run.loader):
                    fit(model, optimizer, batch)
                    if (epoch, index) == last:
                        return set_up, found
        return set_up, found

    hosts = host(1, flags=["--state", tmp_path])
    set_up, before = train(last=(2, 5))
    hosts.controller.wait_for("run ended")
    again, after = train()
    hosts.controller.wait_for("run ended", 2)
    monkeypatch.setenv("FLODL_RUN", "whole")
    assert (again, before + after[1:]) == train()
    assert (set_up, before[-1]) == (again, after[0])
