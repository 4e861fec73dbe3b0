"""The rate in `param_groups` follows the progress of all ranks."""

import math
import threading
import time

import pytest
import torch
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._localsgd.ledger import Ledger
from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.strategy import Strategy
from flodl_py._training.schedule import Schedule
from tests.harness.cluster import each, in_background
from tests.training.kit import fit, mlp, regression

SIZE, EPOCHS = 600, 3

BY_BATCH = {
    "one cycle": lambda o, n: lr.OneCycleLR(o, 0.05, total_steps=n),
    "warm-up and cosine": lambda o, n: lr.SequentialLR(
        o, [lr.LinearLR(o, 0.1, total_iters=30), lr.CosineAnnealingLR(o, n - 30)], [30]
    ),
    "lambda": lambda o, n: lr.LambdaLR(o, lambda step: min(step / 30, (n - step) / (n - 30))),
    "chained": lambda o, n: lr.ChainedScheduler(
        [lr.ExponentialLR(o, 0.99), lr.MultiStepLR(o, [9])]
    ),
}


def rates_alone(make, steps):
    optimizer = torch.optim.SGD(mlp().parameters(), lr=0.05)
    scheduler, rates = make(optimizer, steps), []
    optimizer.step()
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    return [*rates, optimizer.param_groups[0]["lr"]]


def train(make, batch=4, pause_s=0.0, every=1, after_batch=lambda epoch: None, **options):
    """The rate at each sample's place in the unshuffled data, and the last rate."""
    model, loader = mlp(), DataLoader(regression(SIZE), batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scheduler, rates = make(optimizer, EPOCHS * (len(loader) // every)), {}
    group = optimizer.param_groups[0]
    run = flodl_py.join(model, optimizer, loader, scheduler=scheduler, **options)
    for epoch in run.epochs(EPOCHS):
        for index, batch in enumerate(run.loader):
            rates[epoch * SIZE + int(batch[2][0])] = group["lr"]
            model(batch[0]).mean().backward()
            if (index + 1) % every == 0:
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            time.sleep(pause_s)
            after_batch(epoch)
    return rates, group["lr"]


@pytest.mark.parametrize("name", BY_BATCH)
def test_in_sync_each_step_has_the_rate_of_a_single_process_at_that_sample(world, name):
    world(2)
    alone = rates_alone(BY_BATCH[name], EPOCHS * SIZE // 4)
    for rates, last in each(range(2), lambda _: train(BY_BATCH[name], policy="sync")):
        assert last == pytest.approx(alone[-1], abs=1e-12)
        assert rates == pytest.approx({place: alone[place // 8 * 2] for place in rates})


@pytest.mark.parametrize("policy", ["cadence", "async"])
@pytest.mark.parametrize("every", [1, 4])
def test_unequal_ranks_and_a_late_one_end_where_a_single_process_would(world, policy, every, gate):
    cluster = world(2)
    make, in_decay = BY_BATCH["one cycle"], threading.Event()
    joins = len(cluster.controller.events("rank admitted"))

    def hold_back(epoch):
        if epoch == 1:
            in_decay.set()
            gate()

    shapes = [(4, 0.001), (7, 0.004), (4, 0.0)]
    runs = [in_background(train, make, *s, every, hold_back, policy=policy) for s in shapes[:2]]
    assert in_decay.wait(60)
    runs.append(in_background(train, make, *shapes[2], every, policy=policy))
    cluster.controller.wait_for("rank admitted", joins + 1)
    gate.open()
    for (batch, _), run in zip(shapes, runs, strict=True):
        rates, last = run.result(60)
        alone = rates_alone(make, EPOCHS * (math.ceil(SIZE / batch) // every))
        assert last == pytest.approx(alone[-1], abs=1e-12)
        # Within an epoch's worth of steps, since ranks take a window's samples side by side.
        for place, rate in rates.items():
            step, reach = place * len(alone) // (EPOCHS * SIZE), len(alone) // EPOCHS
            near = alone[max(step - reach, 0) : step + reach]
            assert min(near) <= rate <= max(near)
    assert runs[2].result()[0]


@pytest.mark.parametrize("plateau", [False, True])
def test_a_scheduler_that_is_stepped_by_the_epoch_survives_missed_epochs(world, plateau):
    world(2)
    third_epoch = threading.Event()

    def by_epoch(away):
        model, rates = mlp(), {}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        scheduler = (
            lr.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            if plateau
            else lr.StepLR(optimizer, 1, 0.5)
        )
        if plateau:
            scheduler.step(1.0)
        run = flodl_py.join(model, optimizer, DataLoader(regression(), 4), scheduler)
        for epoch in run.epochs(6):
            rates[epoch] = optimizer.param_groups[0]["lr"]
            for batch in run.loader:
                fit(model, optimizer, batch)
                if away and not third_epoch.is_set():
                    with run.busy():
                        assert third_epoch.wait(60)
                elif epoch == 3:
                    third_epoch.set()
            scheduler.step(*[1.0] * plateau)
        return rates, optimizer.param_groups[0]["lr"]

    stayed, left = each([False, True], by_epoch)
    assert stayed == ({epoch: 0.05 / 2**epoch for epoch in range(6)}, 0.05 / 2**6)
    assert left[0].items() <= stayed[0].items()
    assert 1 not in left[0]
    assert left[1] == stayed[1]


class Halving:
    """Its rate is halved after each epoch, in a way that only the script can repeat."""

    def __init__(self, size, *, by_hand=False, leaves_at=None):
        self.model, self.rates, self.leaves_at = mlp(), {}, leaves_at
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.5)
        self.loader, self.plateau = DataLoader(regression(size), 4), None
        if not by_hand:
            self.plateau = lr.ReduceLROnPlateau(self.optimizer, factor=0.5, patience=0)
            self.plateau.step(1.0)

    @property
    def rate(self):
        return self.optimizer.param_groups[0]["lr"]

    @property
    def steps(self):
        return int(self.optimizer.state[self.model[0].weight]["step"])

    def train(self, policy="cadence"):
        run = flodl_py.join(self.model, self.optimizer, self.loader, self.plateau, policy=policy)
        for epoch in run.epochs(6):
            self.rates[epoch] = self.rate
            for batch in run.loader:
                if epoch == self.leaves_at and run.rank == 1:
                    return self  # before its step, as on a fault
                fit(self.model, self.optimizer, batch)
            if self.plateau:
                self.plateau.step(1.0)
            else:
                self.optimizer.param_groups[0]["lr"] /= 2
        return self


def by_epochs_trained(ranks):
    return sorted(ranks, key=lambda rank: list(rank.rates))


def test_a_plateau_scheduler_follows_epochs_that_have_no_batch_for_its_rank(world):
    world(2)
    idle, trained = by_epochs_trained(each([Halving(4), Halving(4)], Halving.train))
    assert (idle.rates, len(trained.rates)) == ({}, 6)
    assert idle.rate == trained.rate == 0.5 / 2**6


@pytest.fixture
def plan(monkeypatch):
    """Call it with a function from the epoch to the ranks that "auto" is to train on in it."""

    def choose_by(takers):
        real = Planner.plan

        def plan(self, ledger, *arguments, **keywords):
            ranks = [r for r in takers(ledger.epoch) if r in ledger.workers] or list(ledger.workers)
            chosen.strategy = Strategy("divided", dict.fromkeys(ranks, 4 // len(ranks)), 9, "f32")
            self.candidates = tuple(ledger.workers)
            return real(self, ledger, *arguments, **keywords)

        chosen = threading.local()
        monkeypatch.setattr(Planner, "plan", plan)
        monkeypatch.setattr(Planner, "_choice", lambda *_: chosen.strategy)

    return choose_by


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_rank_that_rested_goes_on_with_the_rate_and_optimizer_of_one_that_trained(
    world, plan, by_hand
):
    world(2)
    plan(lambda epoch: [1] if epoch < 4 else [0, 1])
    ranks = each([Halving(80, by_hand=by_hand) for _ in range(2)], lambda r: r.train("auto"))
    trained, rested = by_epochs_trained(ranks)
    assert trained.rates == {epoch: 0.5 / 2**epoch for epoch in range(6)}
    assert rested.rates == {epoch: trained.rates[epoch] for epoch in (0, 4, 5)}
    assert rested.steps == trained.steps


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_rank_that_rested_takes_over_at_the_last_rate_that_was_trained_with(world, plan, by_hand):
    world(2)
    plan(lambda epoch: [1])
    ranks = [Halving(80, by_hand=by_hand, leaves_at=4) for _ in range(2)]
    gone, rested = by_epochs_trained(each(ranks, lambda rank: rank.train("auto")))
    assert list(gone.rates) == [0, 1, 2, 3, 4]
    assert rested.rates[4] == gone.rates[3]


def test_a_rank_with_no_slice_of_the_short_last_batch_keeps_up_with_the_schedule(world, plan):
    world(2)
    plan(lambda epoch: [0, 1])

    def steps_taken(_):
        model, loader = mlp(), DataLoader(regression(81), 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        scheduler = lr.OneCycleLR(optimizer, 0.05, total_steps=3 * len(loader))
        run = flodl_py.join(model, optimizer, loader, scheduler, policy="auto")
        for _ in run.epochs(3):
            for batch in run.loader:
                fit(model, optimizer, batch)
                scheduler.step()
        return scheduler.last_epoch

    assert each(range(2), steps_taken) == [3 * 21] * 2


def halvings(steps_after, **options):
    """How often the rate has been halved at each of this rank's batches. An epoch has 20."""
    model, found = mlp(), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    scheduler = lr.StepLR(optimizer, 1, 0.5)
    loader = DataLoader(regression(80), 4)
    run = flodl_py.join(model, optimizer, loader, scheduler, policy="sync", **options)
    for epoch in run.epochs(2):
        for index, batch in enumerate(run.loader):
            found[20 * epoch + int(batch[2][0]) // 4] = -3 - math.log2(scheduler.get_last_lr()[0])
            fit(model, optimizer, batch)
            if steps_after(index):
                scheduler.step()
    return found


def every_fourth(group=None):
    return halvings(lambda index: index % 4 == 3, scheduler_period=4, inner_group=group)


def test_a_given_period_makes_the_first_rates_right_in_an_inner_group_too(world, group_of_one):
    world(2)
    first, second = each([None, None], every_fourth)
    assert first | second == {batch: batch // 4 for batch in range(40)}
    member = group_of_one()
    member.do("from tests.training.test_schedule import every_fourth")
    member.begin("list(every_fourth(dist.group.WORLD).items())")
    assert every_fourth() | dict(member.finish()) == first | second


def test_a_step_by_the_epoch_may_be_made_inside_the_loaders_loop(world):
    world(2)
    for found in each(range(2), lambda _: halvings(lambda i: i == 0, scheduler_period="epoch")):
        assert list(found.values()) == [0] + [1] * 10 + [2] * 9


def test_a_break_does_not_turn_a_step_by_the_epoch_into_one_by_the_batch(world):
    world(1)
    model, rates = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scheduler = lr.StepLR(optimizer, 1, 0.5)
    run = flodl_py.join(model, optimizer, DataLoader(regression(), 4), scheduler)
    for epoch in run.epochs(5):
        for count, batch in enumerate(run.loader):
            fit(model, optimizer, batch)
            if epoch == 1 and count == 5:
                break
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert rates == [0.5 / 2**epoch for epoch in range(5)]


def test_a_newcomers_unfinished_step_at_an_epochs_end_does_not_lengthen_its_period():
    optimizer = torch.optim.SGD(mlp().parameters())
    optimizer.step()
    scheduler = lr.LambdaLR(optimizer, lambda step: 1.0)
    schedule, periods = Schedule(scheduler, optimizer, 4, 150), set()
    for epoch, batches in ((1, 3), (2, 8)):
        schedule.begin_epoch(ledger := Ledger(SIZE, epoch), 4)
        for index in range(batches):
            schedule.before_batch(ledger, 4, 0, 0)
            if (index + 1) % 4 == 0:
                scheduler.step()
            schedule.after_batch(0, is_last=False)
            periods.add(schedule.period)
    assert periods == {0, 4}  # unknown, and then right


@pytest.mark.parametrize(("epoch", "rate"), [(1, 0.25), (2, 0.125)])
def test_a_rank_that_has_left_the_epoch_does_not_hand_on_its_step_for_it_twice(epoch, rate):
    def halving():
        optimizer = torch.optim.SGD(mlp().parameters(), lr=0.5)
        scheduler = lr.StepLR(optimizer, 1, 0.5)
        optimizer.step()
        return scheduler, Schedule(scheduler, optimizer, 4, 150)

    (theirs, donor), (ours, newcomer) = halving(), halving()
    for ledger in (Ledger(SIZE, 0), Ledger(SIZE, 1)):
        donor.begin_epoch(ledger, 0)
        donor.before_batch(ledger, 0, 0, 0)
        theirs.step()
    donor.begin_epoch(ledger, 0)  # as after a recovery, while the others finish that epoch
    newcomer.load_later(donor.state(ledger, 0, is_spent=True))
    newcomer.begin_epoch(Ledger(SIZE, epoch), 0)
    assert ours.optimizer.param_groups[0]["lr"] == rate


@pytest.mark.parametrize("by_hand", [False, True])
def test_it_hands_on_what_else_has_changed_the_rate_in_the_epoch_that_it_left(by_hand):
    def warming_up():
        optimizer = torch.optim.SGD(mlp().parameters(), lr=0.5)
        given = [lr.StepLR(optimizer, 1, 0.5)]
        given += [] if by_hand else [lr.LinearLR(optimizer, 0.01, total_iters=3)]
        optimizer.step()
        schedules = [Schedule(scheduler, optimizer, 4, 150) for scheduler in given]
        for schedule in schedules:
            schedule.keep_with(schedules)
        return given, schedules[0]

    ((decay, *warm_up), donor), (_, newcomer) = warming_up(), warming_up()
    donor.begin_epoch(ledger := Ledger(SIZE), 0)
    for batch in range(5):
        donor.before_batch(ledger, 0, 0, 0)
        if warm_up:
            warm_up[0].step()
        elif batch == 2:
            donor.optimizer.param_groups[0]["lr"] = 0.004
    decay.step()
    newcomer.load_later(donor.state(ledger, 0, is_spent=True))
    newcomer.begin_epoch(Ledger(SIZE, 1), 0)
    rate = 0.002 if by_hand else 0.25
    assert newcomer.optimizer.param_groups[0]["lr"] == pytest.approx(rate)
