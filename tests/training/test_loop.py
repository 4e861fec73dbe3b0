"""What a script gets when nothing fails."""

import copy

import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import flodl_py
from tests.harness.cluster import each
from tests.harness.processes import wait_until
from tests.training.kit import Tallying, assert_identical, counted_once, fit, mlp, regression


def test_sync_with_unequal_batches_matches_one_process_on_the_combined_batches(world):
    world(3)
    dataset, models = regression(100), [mlp() for _ in range(3)]

    def train(index):
        model, steps = models[index], []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = DataLoader(dataset, (3, 8, 13)[index], shuffle=True)
        run = flodl_py.join(model, optimizer, loader, policy="sync", outer="average")
        start = copy.deepcopy(model)
        for epoch in run.epochs(3):
            for step, batch in enumerate(run.loader):
                fit(model, optimizer, batch)
                steps.append(((epoch, step), batch[2]))
        return start, steps

    starts, steps = zip(*each(range(3), train), strict=True)
    alone = starts[0]
    optimizer = torch.optim.SGD(alone.parameters(), lr=0.1)
    for key in sorted({key for rank in steps for key, _ in rank}):
        indices = torch.cat([indices for rank in steps for at, indices in rank if at == key])
        assert len(indices) == (24 if key[1] < 4 else 4)
        fit(alone, optimizer, dataset[indices])
    assert_identical(models)
    torch.testing.assert_close(models[0].state_dict(), alone.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "outer", [flodl_py.Nesterov(0.7, 0.9), flodl_py.SlowMo(0.8, 0.6), "nesterov"], ids=str
)
def test_the_outer_step_is_sgd_with_momentum_on_the_mean_change(world, outer):
    world(2)
    dataset, models = regression(32), [mlp(), mlp()]
    models[1].load_state_dict(models[0].state_dict())
    alone = copy.deepcopy(models[0])

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run = flodl_py.join(model, optimizer, DataLoader(dataset, 4), policy="sync", outer=outer)
        for _ in run.epochs(2):
            for batch in run.loader:
                fit(model, optimizer, batch)

    each(models, train)
    outer = flodl_py.Nesterov(0.7, 0.5) if outer == "nesterov" else outer
    nesterov = isinstance(outer, flodl_py.Nesterov)
    optimizer = torch.optim.SGD(
        alone.parameters(), 0.1 * outer.lr, outer.momentum, nesterov=nesterov
    )
    for batch in 2 * list(DataLoader(dataset, 8)):
        fit(alone, optimizer, batch)
    torch.testing.assert_close(models[1].state_dict(), alone.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("policy", ["cadence", "sync", "async"])
def test_every_sample_counts_once_at_unequal_speeds_and_batch_sizes(world, policy):
    world(3)
    ranks = [
        Tallying(1003, 2, batch=batch, pause_s=pause_s, policy=policy)
        for batch, pause_s in ((4, 0.001), (7, 0.002), (3, 0.004))
    ]
    each(ranks, Tallying.train)
    assert_identical(rank.model for rank in ranks)
    ranks[0].assert_each_counted_once()
    assert sum(len(batch) for rank in ranks for batch in rank.batches) == 2006  # none was redone


@pytest.mark.parametrize("policy", ["cadence", "async"])
def test_work_follows_speed(world, policy):
    world(2)
    fast, slow = (Tallying(600, pause_s=pause_s, policy=policy) for pause_s in (0.002, 0.04))
    each([fast, slow], Tallying.train)
    assert len(fast.batches) > 3 * len(slow.batches) > 0


def test_async_trains_while_its_round_waits_for_another_rank(world):
    world(2)
    ahead, behind = Tallying(2000, policy="async"), Tallying(2000, policy="async")
    in_flight = []

    def note(rank):
        pending = rank.run._driver.machine.sync.pending
        in_flight.append(bool(pending) and not pending.task.done())

    def wait_for_the_other(rank):
        if len(rank.batches) == 1:
            wait_until(lambda: sum(in_flight) >= 2, "the other rank has trained on")

    hooks = {ahead: note, behind: wait_for_the_other}
    each(hooks, lambda rank: rank.train(hooks[rank]))
    ahead.assert_each_counted_once()


@pytest.mark.parametrize(("gamma", "share"), [(1.0, 0.8), (0.5, 2 / 3), (0.0, 0.5)])
def test_mass_is_samples_to_the_power_gamma(world, gamma, share):
    world(2)
    small, large = (Tallying(10, batch=batch, policy="sync", gamma=gamma) for batch in (2, 8))
    each([small, large], Tallying.train)
    assert large.model.sums[large.batches[0], 0].tolist() == pytest.approx([share] * 8)


@pytest.mark.parametrize("drop_last", [False, True])
def test_only_the_last_batch_is_short_and_the_loader_may_drop_it(world, drop_last):
    world(2)
    options = {"shuffle": False, "drop_last": drop_last}
    ranks = each([Tallying(403, loader=options) for _ in range(2)], Tallying.train)
    sizes = sorted(len(batch) for rank in ranks for batch in rank.batches)
    assert sizes == [3] * (not drop_last) + [4] * 100
    assert counted_once(ranks[0].model.sums.detach())[0] == list(range(400 if drop_last else 403))


def _train_on(loaders, epochs=2, **options):
    """What each rank was yielded, by epoch."""

    def train(loader):
        model, seen = nn.Linear(1, 1), [[] for _ in range(epochs)]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run = flodl_py.join(model, optimizer, loader, **options)
        for epoch in run.epochs(epochs):
            for batch in run.loader:
                seen[epoch].append(batch)
                optimizer.zero_grad()
                model(torch.ones(1)).sum().backward()
                optimizer.step()
        return model, seen

    models, seen = zip(*each(loaders, train), strict=True)
    assert_identical(models)
    return seen


def _where_collated(samples):
    return data.get_worker_info().num_workers, samples


def test_the_loaders_workers_and_collate_function_are_kept(world):
    world(2)
    options = {"num_workers": 2, "collate_fn": _where_collated, "shuffle": True}
    seen = _train_on([DataLoader(range(501), 5, **options) for _ in range(2)])
    orders = [[i for rank in seen for _, batch in rank[epoch] for i in batch] for epoch in (0, 1)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(501))
    assert orders[0] != orders[1]
    assert {workers for rank in seen for workers, _ in rank[0]} == {2}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sampler": data.SubsetRandomSampler([9, 2, 5, 7])}, [2, 5, 7, 9]),
        ({"sampler": [4, 4, 1]}, [1, 4, 4]),
        ({"sampler": data.WeightedRandomSampler([0, 0, 1] + [0] * 7, 5)}, [2] * 5),
        ({"sampler": data.RandomSampler(range(10), num_samples=20)}, sorted([*range(10)] * 2)),
        ({"batch_sampler": data.BatchSampler(range(10), 3, True)}, list(range(9))),
        ({"batch_size": None}, list(range(10))),
        ({"sampler": []}, []),
    ],
)
def test_torchs_own_samplers_are_honoured(world, options, expected):
    world(2)
    seen = _train_on([DataLoader(range(10), **options) for _ in range(2)], epochs=1)
    flat = [torch.as_tensor(batch).flatten().tolist() for rank in seen for batch in rank[0]]
    assert sorted(index for batch in flat for index in batch) == expected


class _Stream(data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


@pytest.mark.parametrize("policy", ["cadence", "sync", "async"])
def test_iterable_datasets_of_unequal_length_all_finish(world, policy):
    world(3)
    seen = _train_on([DataLoader(_Stream(count), 2) for count in (201, 14, 0)], policy=policy)
    assert [[len(epoch) for epoch in rank] for rank in seen] == [[101, 101], [7, 7], [0, 0]]


@pytest.mark.parametrize(("policy", "every"), [("sync", 3), ("cadence", 7), ("sync", 40)])
def test_no_sync_falls_between_accumulated_batches(world, policy, every):
    world(2)
    dataset, models = regression(500), [mlp(), mlp()]

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        run, count = flodl_py.join(model, optimizer, DataLoader(dataset, 2), policy=policy), 0
        for _ in run.epochs(2):
            for step, (x, y, _) in enumerate(run.loader):
                if step % every == 0:
                    before = model[0].weight.detach().clone()
                assert torch.equal(model[0].weight, before)
                (model(x) - y).square().mean().backward()
                count += len(x)
                if (step + 1) % every == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            optimizer.step()  # on what is left, after the epoch's last window
            optimizer.zero_grad()
        return count

    assert sum(each(models, train)) == 1000
    assert_identical(models)


@pytest.mark.parametrize("skipped", [{0}, {3, 4}, range(1000)], ids=["first", "some", "all"])
def test_a_window_closes_though_gradscaler_skips_steps_on_one_rank(world, skipped):
    world(2)
    dataset, models = regression(200), [mlp(), mlp()]

    def train(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
        run = flodl_py.join(model, optimizer, DataLoader(dataset, 2), policy="sync")
        count = 0
        for _ in run.epochs(1):
            for x, y, _ in run.loader:
                overflow = torch.inf if model is models[0] and count in skipped else 1.0
                optimizer.zero_grad()
                scaler.scale((model(x) - y).square().mean() * overflow).backward()
                scaler.step(optimizer)
                scaler.update()
                count += 1
        return count

    assert sum(each(models, train)) == 100
    assert_identical(models)
    assert models[0][0].weight.isfinite().all()


def test_a_rank_that_leaves_the_loader_early_leaves_the_rest_to_the_others(world):
    world(2)
    ranks = [Tallying(400, 2), Tallying(400, 2)]

    def train(rank):
        run = flodl_py.join(rank.model, rank.optimizer, rank.loader, outer="average")
        for epoch in run.epochs(2):
            for indices in run.loader:
                rank.optimizer.zero_grad()
                rank.model(indices + 400 * epoch).backward()
                rank.optimizer.step()
                if rank is ranks[0]:
                    break

    each(ranks, train)
    ranks[0].assert_each_counted_once()


def test_a_rank_with_fewer_epochs_leaves_and_the_other_goes_on(world):
    world(2)
    short, long = Tallying(40, 3), Tallying(40, 3)
    short.epochs = 1
    each([short, long], Tallying.train)
    long.assert_each_counted_once()
    assert long.run.is_leader


def test_metrics_are_averaged_over_the_ranks_and_names_stay_text(world, monkeypatch, capsys):
    world(2)
    monkeypatch.setattr("flodl_py._training.metrics._LINE_EVERY_S", 0)
    ranks = [Tallying(8, policy="sync") for _ in range(2)]

    def log(rank):
        rank.run.log(loss=torch.tensor([1.0 + rank.run.rank]), **{"a\nb": "<b>"})

    each(ranks, lambda rank: rank.train(log))
    assert "values={'loss': 1.5, 'a\\nb': '<b>'}" in capsys.readouterr().err
