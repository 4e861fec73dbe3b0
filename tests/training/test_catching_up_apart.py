"""A late joiner that fetches the state from one rank, which trains on meanwhile."""

import threading
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._client.connecting import find_destination
from flodl_py._localsgd import donor, estimates, newcomer, recovery, roll_call, transfer
from flodl_py._localsgd.snapshot import OPTIMIZER
from tests.harness.cluster import in_background
from tests.harness.processes import PATIENCE_S, wait_until
from tests.training.kit import assert_identical, fit, regression

MODEL_BYTES = 4 * 700 * 700  # but for its small layers


class Trainee:
    """It trains until one of them stops the run."""

    def __init__(self, daemons, host, make_optimizer, **options):
        self.model = nn.Sequential(nn.Linear(4, 700), nn.Linear(700, 700), nn.Linear(700, 1))
        self.optimizer = make_optimizer(self.model.parameters())
        self.run, self.stops = None, False
        self.before_a_step = lambda: None
        self.result = in_background(self._train, daemons.relay_addresses[host], options)

    def _train(self, relay, options):
        threading.current_thread().relay = relay
        loader = DataLoader(regression(40_000), 4)
        self.run = flodl_py.join(self.model, self.optimizer, loader, **{"policy": "sync"} | options)
        for _ in self.run.epochs(1):
            for batch in self.run.loader:
                self.before_a_step()
                fit(self.model, self.optimizer, batch)
                time.sleep(0.03)  # so that a newcomer gains on it
                if self.stops:
                    self.run.stop()

    @property
    def windows(self):
        if self.result.done():
            self.result.result()
        return self.run._driver.local.replicated.windows if self.run else 0

    def await_windows(self, count):
        target = self.windows + count
        wait_until(lambda: self.windows >= target, "it has trained on")


def finish(founder, joiner):
    wait_until(lambda: joiner.windows, "it has joined")
    joiner.await_windows(2)
    founder.stops = True
    for rank in (founder, joiner):
        rank.result.result(PATIENCE_S)
    assert_identical([founder.model, joiner.model])


@pytest.fixture
def daemons(cluster, monkeypatch):
    """Two hosts, of which one has a rank at first. Any transfer counts as long."""
    hosts = cluster([1, 0], proxied=True)

    def destination():
        return find_destination(threading.current_thread().relay, None, hosts.salt, trains=True)

    monkeypatch.setattr("flodl_py._training.run.find_training_destination", destination)
    monkeypatch.setattr(roll_call, "LONGEST_PAUSE_S", 0.0)
    monkeypatch.setattr(donor, "LOG_FACTOR", 20)  # however slowly a relay starts
    return hosts


def sgd(weights):
    return torch.optim.SGD(weights, 1e-4)


def test_it_holds_nobody_up_and_goes_on_where_its_link_broke(daemons, monkeypatch, capsys):
    link, downloaded, add = daemons.proxies[1].down, [], transfer.Download.add

    def count_and_stall(self, spans):
        add(self, spans)
        downloaded.append(sum(len(data) for _, _, data in spans))
        if len(downloaded) == 2:
            link.hold()

    monkeypatch.setattr(transfer.Download, "add", count_and_stall)
    options = {"wire": "sparse", "outer": "average"}
    founder = Trainee(daemons, 0, sgd, **options)
    founder.await_windows(2)
    joiner = Trainee(daemons, 1, sgd, **options)
    wait_until(lambda: not link.flowing.is_set(), "a part has come")
    founder.await_windows(3)
    assert joiner.run is None
    assert MODEL_BYTES / 4 < sum(downloaded) < MODEL_BYTES
    daemons.relays[1].kill()
    link.release()
    daemons.start_relay(1)
    finish(founder, joiner)
    # It has the windows since its snapshot from the donor's log, or they would be a second model.
    assert MODEL_BYTES < sum(downloaded) < 1.1 * MODEL_BYTES
    assert "before the break" in capsys.readouterr().err


def test_roll_calls_allow_for_the_donors_copy_and_the_newcomers_last_window(daemons, monkeypatch):
    # A donor gives up a log that outgrows its limit, and then no last window is fetched.
    monkeypatch.setattr(donor, "LOG_FACTOR", 10**6)
    expected_s, tell_all = [], recovery._tell_all

    def noting(local, note, work_s):
        if local.rank == 0 and local.is_current:
            expected_s.append(work_s)
        return tell_all(local, note, work_s)

    founder = Trainee(daemons, 0, sgd)
    founder.await_windows(1)
    monkeypatch.setattr(recovery, "_tell_all", noting)
    finish(founder, Trainee(daemons, 1, sgd))
    assert [seconds > 0 for seconds in expected_s[:3]] == [False, True, True]


def test_a_newcomer_without_room_for_the_log_gets_in_as_all_wait(daemons, monkeypatch):
    load = newcomer.Newcomer._load

    def refuse(pieces):
        refused.append(pieces)
        raise flodl_py.ConfigError("No room.")

    async def then_fill_the_disk(self, pair):
        await load(self, pair)
        self._log.append = refuse
        founder.await_windows(2)

    monkeypatch.setattr(newcomer.Newcomer, "_load", then_fill_the_disk)
    founder, refused = Trainee(daemons, 0, sgd), []
    founder.await_windows(1)
    finish(founder, Trainee(daemons, 1, sgd))
    assert refused


@pytest.mark.slow
def test_the_others_do_not_wait_for_the_optimizer_to_come_again(daemons, monkeypatch):
    asked, receive = [], transfer.receive

    async def note_what_is_wanted(run, donor, contents, held, wanted, download):
        asked.append(any(name.startswith(OPTIMIZER) for name in wanted))
        return await receive(run, donor, contents, held, wanted, download)

    monkeypatch.setattr(transfer, "receive", note_what_is_wanted)
    monkeypatch.setattr(estimates, "best", partial(estimates.tuned, "whole"))
    founder = Trainee(daemons, 0, torch.optim.Adam, policy="auto")
    founder.await_windows(1)
    finish(founder, Trainee(daemons, 1, torch.optim.Adam, policy="auto"))
    assert asked[:2] == [True, False]


def test_only_a_moving_average_is_left_as_the_snapshot_had_it(daemons, monkeypatch):
    """A copy of the best weights would stay out of date, beside a best loss that is not."""
    ours, theirs = ({"best": torch.zeros(9000), "average": torch.zeros(9000)} for _ in range(2))
    founder, load = Trainee(daemons, 0, sgd, extra_state=ours), newcomer.load
    founder.before_a_step = lambda: ours["average"].add_(1)

    async def as_the_founder_improves(*arguments, **keywords):
        await load(*arguments, **keywords)
        loaded.append(theirs["average"].clone())
        ours["best"].fill_(7)
        founder.await_windows(4)

    loaded = []
    monkeypatch.setattr(newcomer, "load", as_the_founder_improves)
    founder.await_windows(1)
    joiner = Trainee(daemons, 1, sgd, extra_state=theirs)
    wait_until(lambda: joiner.windows, "it has joined")
    joined_with = {name: each.clone() for name, each in theirs.items()}
    finish(founder, joiner)
    assert joined_with["best"].eq(7).all()
    assert joined_with["average"].equal(loaded[-1])


class WithOwnCopy(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            own = self.state[weight].setdefault("f64", weight.double())
            weight.copy_(own.sub_(weight.grad, alpha=1e-4))


def test_the_donors_unsent_work_does_not_come_with_an_optimizers_copy_of_the_weights(daemons):
    def make(weights):
        return WithOwnCopy(weights, {})

    founder = Trainee(daemons, 0, make, wire="sparse")
    founder.await_windows(3)
    joiner, are_same = Trainee(daemons, 1, make, wire="sparse"), []
    joiner.before_a_step = lambda: are_same.extend(
        torch.equal(joiner.optimizer.state[weight]["f64"].float(), weight)
        for weight in joiner.model.parameters()
    )
    finish(founder, joiner)
    assert are_same
    assert all(are_same)
