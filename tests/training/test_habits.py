"""What ordinary scripts do, which must work as it does on one machine."""

import contextlib
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._cli.export import export_weights
from tests.harness.cluster import each
from tests.harness.forkserver import TORCH
from tests.harness.processes import Process
from tests.training.kit import fit, mlp, regression


def parts(size=2000, batch=4):
    model = mlp()
    return model, torch.optim.SGD(model.parameters(), 0.01), DataLoader(regression(size), batch)


def test_even_a_very_slow_rank_gets_a_batch_of_each_epoch(world):
    def train(pause_s):
        model, optimizer, loader = parts(64, 16)
        run, counts = flodl_py.join(model, optimizer, loader), []
        for _ in run.epochs(5):
            counts.append(0)
            for batch in run.loader:
                fit(model, optimizer, batch)
                time.sleep(pause_s)
                counts[-1] += 1
        return counts

    world(2)
    for counts in each([0.0, 0.05], train):
        assert len(counts) == 5
        assert all(counts)


def test_a_rank_is_not_given_an_epoch_that_has_no_batch_for_it(world):
    def train(_):
        model, optimizer, loader = parts(4)
        scheduler = lr.StepLR(optimizer, 1, 0.5)
        run, counts = flodl_py.join(model, optimizer, loader, scheduler), []
        for _ in run.epochs(3):
            counts.append(len([fit(model, optimizer, batch) for batch in run.loader]))
            scheduler.step()
        return counts, scheduler.last_epoch

    world(2)
    assert sorted(each(range(2), train)) == [([], 3), ([1, 1, 1], 3)]


def test_a_rank_that_evaluates_for_long_misses_epochs_but_not_their_decay(host):
    last_epoch = threading.Event()

    def train(evaluates):
        model, optimizer, loader = parts(200)
        run, counts = flodl_py.join(model, optimizer, loader), {}
        for epoch in run.epochs(4):
            if epoch in (2, 3):
                optimizer.param_groups[0]["lr"] *= 0.1
            for batch in run.loader:
                fit(model, optimizer, batch)
                counts[epoch] = counts.get(epoch, 0) + 1
                if epoch == 3:
                    last_epoch.set()
                    time.sleep(0.02)  # so that the other may come back within it
            assert epoch in counts
            assert not evaluates or last_epoch.wait(60)
        return list(counts), optimizer.param_groups[0]["lr"]

    host(2, scale=0.2)
    (_, steady), (epochs, late) = each([False, True], train)
    assert epochs in ([0], [0, 3])
    assert steady == pytest.approx(1e-4)
    assert late == steady


def test_a_decay_by_hand_is_not_applied_again_on_resuming_within_its_epoch(host, tmp_path):
    def train(stops):
        model, optimizer, loader = parts(40)
        run = flodl_py.join(model, optimizer, loader, policy="sync")
        with contextlib.closing(run.epochs(3)) as epochs:
            for epoch in epochs:
                if epoch == 1:
                    optimizer.param_groups[0]["lr"] *= 0.1
                for index, batch in enumerate(run.loader):
                    fit(model, optimizer, batch)
                    if stops and (epoch, index) == (1, 5):
                        return None
        return optimizer.param_groups[0]["lr"]

    hosts = host(1, flags=["--state", tmp_path])
    train(stops=True)
    hosts.controller.wait_for("run ended")
    assert train(stops=False) == pytest.approx(1e-3)


def test_a_scheduler_that_is_stepped_every_hundredth_batch_from_the_first(world):
    def train(_):
        model, optimizer, loader = parts()
        scheduler, step = lr.ExponentialLR(optimizer, 0.9), 0
        run = flodl_py.join(model, optimizer, loader, scheduler)
        for _ in run.epochs(2):
            for batch in run.loader:
                fit(model, optimizer, batch)
                if step % 100 == 0:
                    scheduler.step()
                step += 1
        return optimizer.param_groups[0]["lr"]

    world(2)
    assert each(range(2), train) == pytest.approx([0.01 * 0.9**10] * 2)


def test_epochs_that_are_cut_short_count_as_they_would_alone(world):
    def train(_):
        model, optimizer, loader = parts()
        scheduler, places = lr.OneCycleLR(optimizer, 0.01, total_steps=200), []
        run = flodl_py.join(model, optimizer, loader, scheduler)
        for _ in run.epochs(4):
            places.append(scheduler.last_epoch)
            for index, batch in enumerate(run.loader):
                fit(model, optimizer, batch)
                scheduler.step()
                if index == 49:
                    break
        return [*places, scheduler.last_epoch]

    world(2)
    assert each(range(2), train) == [[0, 50, 100, 150, 200]] * 2


def test_a_scheduler_that_is_given_its_place_is_left_alone(world):
    def train(_):
        model, optimizer, loader = parts(200)
        scheduler = lr.CosineAnnealingWarmRestarts(optimizer, 10)
        run = flodl_py.join(model, optimizer, loader, scheduler)
        for epoch in run.epochs(4):
            for index, batch in enumerate(run.loader):
                assert not index or scheduler.T_cur == epoch + (index - 1) / len(loader)
                fit(model, optimizer, batch)
                scheduler.step(epoch + index / len(loader))

    world(2)
    each(range(2), train)


def test_windows_go_on_closing_when_the_script_changes_optimizer(world):
    world(1)
    model, optimizer, loader = parts(40)
    run = flodl_py.join(model, optimizer, loader, policy="sync")
    for _ in run.epochs(2):
        optimizer = torch.optim.Adam(model.parameters())
        for batch in run.loader:
            fit(model, optimizer, batch)
        with pytest.raises(flodl_py.ConfigError, match="used up"):
            next(iter(run.loader))
    assert run._driver.local.replicated.windows >= 20


def test_a_compiled_model_is_exported_under_its_own_names(host, tmp_path):
    host(1, flags=["--state", tmp_path / "state"])
    model, optimizer, loader = parts(8)
    run = flodl_py.join(torch.compile(model, backend="eager"), optimizer, loader)
    for _ in run.epochs(1):
        for batch in run.loader:
            fit(model, optimizer, batch)
    export_weights(tmp_path / "state", None, tmp_path / "out", trainable=False, part=None)
    torch.testing.assert_close(load_file(tmp_path / "out"), dict(model.state_dict()))


SCRIPT = """
from tests.training.kit import *
Tallying(4000, pause_s=0.01, loader={"num_workers": 2}).train(report_windows(lambda: None))
"""


def test_a_rank_drains_when_its_data_workers_get_the_signal_too(host):
    hosts = host(1)
    with Process([sys.executable, "-c", SCRIPT], server=TORCH) as rank:
        rank.wait_for("window")
        for process in (*psutil.Process(rank.pid).children(), rank):
            os.kill(process.pid, signal.SIGTERM)
        assert rank.wait() == 0, rank.lines
    hosts.controller.wait_for("rank left")
