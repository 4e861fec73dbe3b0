"""Buffers, tied and frozen weights, narrow types, and ranks whose models differ."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._client.connecting import find_destination
from tests.harness.cluster import each, errors_of
from tests.training.kit import assert_identical, fit, mlp, regression


def train(model, *, epochs=2, lr=0.05, before_epoch=None, size=96, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    run = flodl_py.join(model, optimizer, DataLoader(regression(size), 8), **options)
    for epoch in run.epochs(epochs):
        if before_epoch:
            before_epoch(model, epoch)
        for batch in run.loader:
            fit(model, optimizer, batch)
    return run._driver.local


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(2**60))
        self.register_buffer("seen", torch.zeros(2, dtype=torch.bool))
        self.register_buffer("level", torch.tensor(0.0))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.which = 0

    def forward(self, x):
        self.calls = self.calls + 1  # a new tensor
        self.seen[self.which] = True
        self.level.fill_(1.001 + 2 * self.which)
        return x


@pytest.mark.parametrize("wire", ["f32", "bf16"])
def test_float_buffers_are_averaged_without_momentum_and_the_others_take_the_maximum(world, wire):
    world(2)
    models = [mlp(nn.BatchNorm1d(8), Counting()) for _ in range(2)]
    models[1][2].which = 1
    states = each(models, lambda model: train(model, policy="sync", wire=wire))
    assert_identical(models)
    norm, counting = models[0][1:3]
    assert (norm.num_batches_tracked, counting.calls) == (12, 2**60 + 12)
    assert counting.seen.all()
    assert counting.level.item() == pytest.approx(2.001, abs=1e-6)
    assert (norm.running_var > 0).all()
    assert "2.mask" not in states[0].replicated.shared


def test_async_keeps_buffers_sound(world):
    world(2)
    models = [mlp(nn.BatchNorm1d(8)) for _ in range(2)]
    each(models, lambda model: train(model, policy="async", size=1600, lr=0.01))
    assert_identical(models)
    assert (models[0][1].running_var > 0).all()
    assert models[0][1].num_batches_tracked >= 200


def tied():
    model = mlp(nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[1].weight
    return model


def test_tied_weights_stay_one_storage_and_are_sent_and_stepped_once(world):
    world(2)
    models = [tied(), tied()]
    models[1].load_state_dict(models[0].state_dict())
    alone = copy.deepcopy(models[0])
    states = each(models, lambda model: train(model, policy="sync", outer="nesterov"))
    optimizer = torch.optim.SGD(alone.parameters(), 0.05 * 0.7, momentum=0.5, nesterov=True)
    for batch in 2 * list(DataLoader(regression(), 16)):
        fit(alone, optimizer, batch)
    torch.testing.assert_close(models[1].state_dict(), alone.state_dict(), rtol=0, atol=1e-5)
    assert all(model[1].weight is model[2].weight for model in models)
    assert "2.weight" not in states[0].replicated.shared


def test_frozen_weights_are_repaired_once_and_then_neither_sent_nor_changed(world):
    world(2)
    models = [mlp(), mlp()]
    for model in models:
        model[0].requires_grad_(False)
        model.unused = nn.Parameter(torch.randn(3))
    before = [copy.deepcopy(model) for model in models]
    states = each(models, train)
    assert_identical(models)
    assert any(torch.equal(models[0][0].weight, one[0].weight) for one in before)
    assert any(torch.equal(models[0].unused, one.unused) for one in before)
    assert "0.weight" not in states[0].replicated.shared


@pytest.mark.parametrize("policy", ["cadence", "sync", "async"])
def test_a_weight_may_be_frozen_and_thawed_in_mid_run(world, policy):
    world(2)
    models, seen = [mlp(), mlp()], {}

    def switch(model, epoch):
        model[0].requires_grad_(epoch != 1)
        model[2].bias.requires_grad_(epoch >= 1)
        seen[model, epoch] = copy.deepcopy(model)

    for model in models:
        model[2].bias.requires_grad_(False)
    each(models, lambda model: train(model, epochs=3, before_epoch=switch, policy=policy, size=400))
    assert_identical(models)
    for epoch in range(3):
        assert_identical(seen[model, epoch] for model in models)
    first, second, third = (seen[models[0], epoch] for epoch in range(3))
    assert torch.equal(second[0].weight, third[0].weight)  # and no momentum carried it on
    assert not torch.equal(third[0].weight, models[0][0].weight)
    assert torch.equal(first[2].bias, second[2].bias)
    assert not torch.equal(second[2].bias, third[2].bias)


def test_weights_that_another_optimizer_steps_are_shared_too(world):
    world(2)
    models = [mlp(), mlp()]

    def two_optimizers(model):
        ours, other = (torch.optim.SGD(model[i].parameters(), lr=0.05) for i in (0, 2))
        run = flodl_py.join(model, ours, DataLoader(regression(), 8), policy="sync")
        start = model[2].weight.detach().clone()
        for _ in run.epochs(1):
            for batch in run.loader:
                other.zero_grad()
                fit(model, ours, batch)
                other.step()
            end = model[2].weight.detach().clone()  # before the last transfer could repair it
        return start, end

    (start, one), (_, other) = each(models, two_optimizers)
    assert torch.equal(one, other)
    assert not torch.equal(one, start)


def test_a_frozen_weight_that_is_written_to_ends_the_same_everywhere(world):
    world(2)
    models = [mlp(), mlp()]
    for model in models:
        model[0].requires_grad_(False)
    each(models, lambda m: train(m, before_epoch=lambda m, _: m[0].weight.data.normal_()))
    assert_identical(models)


def test_changes_too_small_for_bf16_add_up_in_the_anchor(world):
    world(2)
    models = [nn.Linear(1, 1, bias=False, dtype=torch.bfloat16) for _ in range(2)]

    def nudge(model):
        nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=2**-7)
        loader = DataLoader(range(80), 1 if model is models[0] else 7)
        run = flodl_py.join(model, optimizer, loader, policy="sync", outer="average")
        for _ in run.epochs(1):
            for _ in run.loader:  # only the rank with an eighth of the mass moves, by one step
                model.weight.grad = torch.full_like(model.weight, -(model is models[0]))
                optimizer.step()

    each(models, nudge)
    assert [model.weight.item() for model in models] == [1 + 2**-7] * 2  # 10/8 steps, rounded


def test_channels_last_complex_empty_and_scalar_weights(world):
    world(2)

    def make():
        model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        model.phase = nn.Parameter(torch.randn(2, dtype=torch.complex64))
        model.nothing = nn.Parameter(torch.empty(0, 2))
        model.scale = nn.Parameter(torch.randn((), dtype=torch.float64))
        return model

    def convolve(model):
        optimizer = torch.optim.AdamW(model.parameters())
        run = flodl_py.join(model, optimizer, DataLoader(torch.randn(16, 2, 3, 3), 2))
        start = copy.deepcopy(model)
        for _ in run.epochs(2):
            for x in run.loader:
                optimizer.zero_grad()
                (model(x).sum() * model.scale + model.phase.abs().sum()).backward()
                optimizer.step()
        return start

    models = [make(), make()]
    start = each(models, convolve)[0]
    assert_identical(models)
    assert models[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert all(
        (a != b).all() for a, b in zip(start.parameters(), models[0].parameters(), strict=True)
    )


def test_what_the_wire_rounded_away_before_a_freeze_is_never_added_after_it(cluster, monkeypatch):
    hosts, own = cluster([1, 1], flags=["--route", "star"]), threading.local()
    monkeypatch.setattr(
        "flodl_py._training.run.find_training_destination",
        lambda: find_destination(hosts.relay_of(own.rank), own.rank, hosts.salt, trains=True),
    )

    def train_in_turn(rank):
        """After the first epoch all values change alike, which the wire carries exactly."""
        own.rank = rank
        model, alike = nn.ParameterList(torch.zeros(size) for size in (200, 200, 300)), []
        optimizer, loader = torch.optim.SGD(model.parameters(), 1.0), DataLoader(range(4))
        options = {"policy": "sync", "outer": "average", "wire": "ternary"}
        run = flodl_py.join(model, optimizer, loader, **options)
        for epoch in run.epochs(4):
            weight = model.requires_grad_(False)[epoch % 3].requires_grad_()
            before = weight.clone()
            for _ in run.loader:
                optimizer.zero_grad()
                weight.grad = torch.ones_like(weight) if epoch else torch.randn_like(weight)
                optimizer.step()
            alike.append(torch.allclose(weight, before - 2, atol=1e-4))
        return alike

    assert each(range(2), train_in_turn) == [[False, True, True, True]] * 2


@pytest.mark.parametrize("odd_rank", [0, 2])
def test_only_the_odd_model_is_refused_and_the_tensor_is_named(world, monkeypatch, odd_rank):
    world(3)
    models, own = [mlp() for _ in range(3)], threading.local()
    models[odd_rank][2] = nn.Linear(8, 2)
    monkeypatch.setattr(
        "flodl_py._training.run.find_training_destination",
        lambda: find_destination(rank=own.rank, trains=True),
    )

    def train_as(rank):
        own.rank = rank
        train(models[rank])

    errors = errors_of(range(3), train_as)
    error = errors.pop(odd_rank)
    assert isinstance(error, flodl_py.SchemaMismatchError)
    assert "'2.weight' is float32[2, 8] in this rank's model, but float32[1, 8]" in str(error)
    assert errors == [None, None]


@pytest.mark.parametrize(
    ("odd", "words"),
    [({"size": 90}, "data is 90 samples"), ({"policy": "sync"}, "policy is sync, but the run has")],
)
def test_a_rank_with_other_data_or_options_is_refused(world, odd, words):
    world(3)
    errors = errors_of([odd, {}, {}], lambda options: train(mlp(), **options))
    assert isinstance(errors[0], flodl_py.ConfigError)
    assert words in str(errors[0])
    assert errors[1:] == [None, None]


def test_a_rank_whose_anchor_has_drifted_is_repaired(world):
    world(3)
    models = [mlp() for _ in range(3)]

    def drift(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        run = flodl_py.join(model, optimizer, DataLoader(regression(), 8), policy="sync")
        for epoch in run.epochs(3):
            if (epoch, run.rank) == (1, 0):
                run._driver.replica.weights.anchors.of("0.bias")[0] += 100
            for batch in run.loader:
                fit(model, optimizer, batch)
            if epoch == 1:
                after = copy.deepcopy(model)
        return after

    afters = each(models, drift)
    assert_identical(afters)
    assert afters[0][0].bias[0] < 50


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("policy", ["cadence", "async"])
def test_a_rank_on_a_gpu_and_one_on_the_cpu_end_identical(world, policy):
    world(2)

    def train(device):
        model = mlp(nn.BatchNorm1d(8)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        run = flodl_py.join(model, optimizer, DataLoader(regression(), 4), policy=policy)
        for _ in run.epochs(3):
            for batch in run.loader:
                fit(model, optimizer, [tensor.to(device) for tensor in batch])
        return model.cpu()

    assert_identical(each(["cuda", "cpu"], train))
