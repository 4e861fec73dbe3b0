"""`policy="exact"` gives one process's result, whatever the script does between its batches."""

import copy
import time

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import flodl_py
from flodl_py._base.deadlines import Deadlines
from flodl_py._localsgd import estimates
from flodl_py._localsgd.gradient_sync import GradientSync
from flodl_py.errors import ConfigError
from tests.harness.cluster import each
from tests.training.kit import assert_identical, fit, mlp, regression

EPOCHS = 3


class Script:
    """A loop that runs the same with and without a `join`."""

    size, batch, accumulation = 203, 16, 1

    def __init__(self, pause_s=0.0):
        self.pause_s, self.sizes, self.rates, self.run = pause_s, [], [], None
        self.model = copy.deepcopy(self.start())
        self.optimizer = self.make_optimizer()
        self.loader = DataLoader(regression(self.size), self.batch)
        steps = EPOCHS * -(-len(self.loader) // self.accumulation)
        self.scheduler = lr_scheduler.OneCycleLR(self.optimizer, 0.02, total_steps=steps)

    def make_model(self):
        return mlp(nn.Tanh(), nn.Linear(8, 8))

    @classmethod
    def start(cls):
        if "_start" not in vars(cls):
            torch.manual_seed(0)
            cls._start = cls.make_model(cls)
        return cls._start

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), weight_decay=0.1)

    def loss(self, x, y, epoch):
        return (self.model(x) - y).square().mean()

    def use(self, x, y, epoch, steps):
        self.loss(x, y, epoch).backward()
        if steps:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def evaluate(self):
        if self.run:
            self.run.evaluate(self.loader, lambda batch: self.loss(*batch[:2], 0))

    def train(self, joins=True):
        epochs, loader = range(EPOCHS), self.loader
        if joins:
            run = flodl_py.join(self.model, self.optimizer, loader, self.scheduler, policy="exact")
            self.run, epochs, loader = run, run.epochs(EPOCHS), run.loader
        for epoch in epochs:
            for index, (x, y, _) in enumerate(loader, 1):
                time.sleep(self.pause_s * len(x))  # a slower machine
                self.sizes.append(len(x))
                self.rates.append(self.optimizer.param_groups[0]["lr"])
                steps = index % self.accumulation == 0 or index == len(loader)
                self.use(x, y, epoch, steps)
                if steps:
                    self.scheduler.step()
        return self


def assert_exact(kind, pauses_s=(0.0002, 0.0004, 0.0008)):
    ranks = each([kind(pause_s) for pause_s in pauses_s], kind.train)
    alone = kind().train(joins=False)
    assert_identical([rank.model for rank in ranks])
    assert all(rank.rates == alone.rates for rank in ranks)
    start, theirs, ours = (
        nn.utils.parameters_to_vector(m.parameters())
        for m in (kind.start(), alone.model, ranks[0].model)
    )
    assert (ours - theirs).abs().max() < 1e-3 * (theirs - start).abs().max()
    return ranks


class Accumulating(Script):
    accumulation = 3


class OneSampleOver(Script):
    size = 193  # so two ranks have no part of the last batch


class AccumulatingOneSampleOver(OneSampleOver):
    accumulation = 2


class Closure(Script):
    def use(self, x, y, epoch, steps):
        self.optimizer.step(lambda: Script.use(self, x, y, epoch, steps=False))
        self.optimizer.zero_grad()


class TwoBackwards(Script):
    def loss(self, x, y, epoch):
        self.model(x).abs().mean().backward()
        return super().loss(x, y, epoch)


class Branching(Script):
    """One layer gets a gradient on some ranks only, and one on none."""

    def make_model(self):
        return nn.ModuleDict({"all": mlp(), "few": nn.Linear(4, 1), "none": nn.Linear(4, 1)})

    def loss(self, x, y, epoch):
        loss, few = (self.model["all"](x) - y).square().sum(), x[x[:, 0] > 1.5]
        return (loss + self.model["few"](few).square().sum() if len(few) else loss) / len(x)


class Thawing(Script):
    def make_model(self):
        model = mlp()
        model[0].requires_grad_(False)
        return model

    def use(self, x, y, epoch, steps):
        super().use(x, y, epoch, steps)
        if len(self.sizes) == 20:
            self.model.requires_grad_()


class Recomputing(Script):
    def loss(self, x, y, epoch):
        x = x.clone().requires_grad_()
        for layer in self.model:
            x = checkpoint(layer, x, use_reentrant=True)
        return (x - y).square().mean()


class Sparse(Script):
    def make_model(self):
        return nn.Embedding(50, 1, sparse=True)

    def make_optimizer(self):
        return torch.optim.SparseAdam(self.model.parameters())

    def use(self, x, y, epoch, steps):
        (self.model((x[:, 0].abs() * 10).long()) - y).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Scaling(Script):
    """One sample overflows in the second epoch, so every rank must leave that step out."""

    def __init__(self, pause_s=0.0):
        super().__init__(pause_s)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        self.scaler.scale(torch.ones(()))  # or a rank might find only its own among the threads'

    def use(self, x, y, epoch, steps):
        overflows = epoch == 1 and bool((y == self.loader.dataset[40][1]).any())
        self.scaler.scale(self.loss(x, y, epoch) * (1e38 if overflows else 1)).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


@pytest.fixture
def rounds(monkeypatch):
    """Each time that a rank averages its gradients."""
    finished, finish = [], GradientSync.finish

    async def counted(self, *arguments, **keywords):
        finished.append(self)
        await finish(self, *arguments, **keywords)

    monkeypatch.setattr(GradientSync, "finish", counted)
    return finished


@pytest.fixture
def buckets(monkeypatch):
    """As on a link that is slow enough for part of the gradients to leave during backward."""
    monkeypatch.setattr(estimates.Link, "gradients_s", lambda _, wire, count, s: abs(count - 3))


def test_unequal_ranks_divide_each_batch_by_speed(world):
    world(3)
    fast, middle, slow = assert_exact(Script, (0.001, 0.002, 0.004))
    assert sum(sum(rank.sizes) for rank in (fast, middle, slow)) == EPOCHS * Script.size
    assert fast.sizes[-2] > middle.sizes[-2] > slow.sizes[-2]


@pytest.mark.parametrize(
    "kind",
    [OneSampleOver, AccumulatingOneSampleOver, Closure, TwoBackwards, Branching, Thawing, Sparse],
)
def test_the_result_is_one_process_s(world, kind):
    world(3)
    assert_exact(kind)


@pytest.mark.parametrize("kind", [Accumulating, Branching, TwoBackwards, Recomputing])
def test_it_is_the_same_when_gradients_leave_during_backward(world, buckets, kind):
    world(3)
    assert_exact(kind)


@pytest.mark.parametrize(("kind", "most"), [(Accumulating, 5 + 2), (Recomputing, 13)])
def test_a_step_syncs_once(world, rounds, kind, most):
    """But for an epoch's first, since a script may count its batches on from the epoch before."""
    world(2)
    assert_exact(kind, (0, 0))
    assert len(rounds) <= 2 * EPOCHS * most


class SlowToBeginAnEpoch(Script):
    """The slower rank is, by twice the time for which a late one is otherwise waited for."""

    def use(self, x, y, epoch, steps):
        if self.pause_s and len(self.sizes) == len(self.loader) + 1:
            time.sleep(2 * Deadlines.from_environment().grace_s)
        super().use(x, y, epoch, steps)


def test_all_wait_for_what_one_rank_does_between_epochs(host):
    host(2, scale=0.3)
    assert_exact(SlowToBeginAnEpoch, (0, 0.0002))


class EvaluatingAfterEachStep(Scaling):
    def use(self, x, y, epoch, steps):
        super().use(x, y, epoch, steps)
        self.evaluate()


class EvaluatingBeforeEachStep(Scaling):
    def use(self, x, y, epoch, steps):
        self.evaluate()
        super().use(x, y, epoch, steps)


@pytest.mark.parametrize("kind", [Scaling, EvaluatingAfterEachStep, EvaluatingBeforeEachStep])
def test_a_loss_scaler_sees_the_whole_batch_s_overflow(world, kind):
    world(3)
    assert [rank.scaler.get_scale() for rank in assert_exact(kind)] == [512.0] * 3


def test_a_step_on_nan_is_left_out_though_an_evaluation_comes_first(world):
    class Spoiled(Script):
        def use(self, x, y, epoch, steps):
            is_spoiled = len(self.sizes) == 5
            (self.loss(x, y, epoch) * (torch.nan if is_spoiled else 1)).backward()
            if is_spoiled:
                self.evaluate()
            self.optimizer.step()
            self.optimizer.zero_grad()
            assert all(weight.isfinite().all() for weight in self.model.parameters())

    world(2)
    assert_identical([rank.model for rank in each([Spoiled(), Spoiled()], Spoiled.train)])


def test_no_sample_is_taken_again_if_a_rank_has_nan_as_the_ranks_agree_what_to_send(world):
    def train(is_faulty):
        model, rows = mlp(), []
        model.idle = nn.Parameter(torch.zeros(1), requires_grad=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        run = flodl_py.join(model, optimizer, DataLoader(regression(96), 8), policy="exact")
        for _ in run.epochs(1):
            for number, batch in enumerate(run.loader, 1):
                fit(model, optimizer, batch)
                rows += batch[2].tolist()
                if number == 12 and is_faulty:
                    model[0].weight.data.fill_(torch.nan)
                elif number == 12:  # so the window is held while the ranks agree to send it
                    model.idle.requires_grad_()
        return model, rows

    world(2)
    (one, its_rows), (other, other_rows) = each([False, True], train)
    assert sorted(its_rows + other_rows) == list(range(96))
    assert_identical([one, other])


def test_batch_norm_raises_the_least_share(world):
    class Normalising(Script):
        size, batch = 192, 32

        def make_model(self):
            return mlp(nn.BatchNorm1d(8))

    world(2)
    ranks = each([Normalising(0), Normalising(0.001)], Normalising.train)
    assert_identical([rank.model for rank in ranks])
    assert min(ranks[1].sizes) == 8


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.parametrize(
    ("optimizer", "dataset", "options", "text"),
    [
        (torch.optim.SGD, Stream(), {}, "IterableDataset"),
        (torch.optim.LBFGS, range(8), {}, "LBFGS"),
        (torch.optim.SGD, range(8), {"min_batch": 0}, "min_batch must be 1 or more"),
        (torch.optim.SGD, range(8), {"min_batch": 1.5}, "min_batch"),
    ],
)
def test_what_cannot_be_divided_is_refused_on_one_machine_too(optimizer, dataset, options, text):
    model, loader = mlp(), DataLoader(dataset, 4)
    with pytest.raises(ConfigError, match=text):
        flodl_py.join(model, optimizer(model.parameters()), loader, policy="exact", **options)
