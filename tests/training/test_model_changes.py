"""Scripts that add to their model, write to it, or train what lies outside it."""

import contextlib
import copy
import time

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune
from torch.optim import SGD, swa_utils

import flodl_py
from flodl_py._training.model_survey import state_dict_keys
from flodl_py._training.tensor_index import TensorIndex
from flodl_py._training.write_watch import WriteWatch
from tests.training.kit import assert_identical, fit, mlp
from tests.training.ranks import fit_epoch, on_two, parts, warnings_in

POLICIES = pytest.mark.parametrize("policy", ["cadence", "async", "exact"])


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().float()


def append_a_layer(model, optimizer):
    model.append(nn.Linear(1, 1))
    optimizer.add_param_group({"params": model[-1].parameters()})
    return optimizer


def widen(model, _):
    model[0], model[2] = nn.Linear(4, 12), nn.Linear(12, 1)
    return SGD(model.parameters(), 0.02)


def replace_the_head(model, _):
    model[2] = nn.Linear(8, 1)
    return SGD(model.parameters(), 0.02)


def prune_half(model, optimizer):
    prune.random_unstructured(model[0], "weight", 0.5)
    return optimizer


def to_double(model, optimizer):
    model.double()
    return optimizer


@POLICIES
@pytest.mark.parametrize("change", [append_a_layer, widen, replace_the_head, prune_half, to_double])
def test_tensors_that_change_between_epochs_are_shared_from_then_on(
    two_hosts, capsys, change, policy
):
    def script(_):
        model, optimizer, loader = parts()
        run, ends = flodl_py.join(model, optimizer, loader, policy=policy), []
        for epoch in run.epochs(3):
            if epoch == 1:
                optimizer = change(model, optimizer)
            fit_epoch(run, model, optimizer)
            ends.append(copy.deepcopy(model.state_dict()))
        return ends

    ours, theirs = on_two(script)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert not any(torch.equal(ours[1][n], ours[2][n]) for n in ours[2] if "mask" not in n)
    assert not warnings_in(capsys)


def test_a_rank_that_comes_to_a_change_later_takes_the_others_values(two_hosts):
    def script(late):
        model, optimizer, loader = parts()
        run = flodl_py.join(model, optimizer, loader, policy="sync")
        for _ in run.epochs(1):
            for index, batch in enumerate(run.loader):
                if index == (4 if late else 1):
                    append_a_layer(model, optimizer)
                    nn.init.constant_(model[-1].weight, 50.0 if late else 1.0)
                    model[-1].requires_grad_(False)
                fit(model, optimizer, batch) if model[-1].weight.max() < 50 else optimizer.step()
        return model

    models = on_two(script)
    assert_identical(models)
    assert models[0][-1].weight == 1


def test_a_rank_that_never_makes_the_change_is_told(two_hosts, capsys):
    def script(changes):
        model, optimizer, loader = parts()
        run = flodl_py.join(model, optimizer, loader)
        for epoch in run.epochs(2):
            if changes and epoch == 0:
                append_a_layer(model, optimizer)
            fit_epoch(run, model, optimizer)

    on_two(script)
    [warning] = warnings_in(capsys)
    assert "3.weight" in warning


@POLICIES
@pytest.mark.parametrize("is_given", [True, False])
def test_a_loss_module_outside_the_model_is_shared(two_hosts, policy, is_given):
    def script(_):
        model, optimizer, loader = parts(lambda: nn.Linear(4, 4), size=640)
        criterion = nn.Linear(4, 1)
        second = SGD(criterion.parameters(), 0.02)
        run = flodl_py.join(model, [optimizer, second][: 1 + is_given], loader, policy=policy)
        for _ in run.epochs(3):
            for x, y, _ in run.loader:
                time.sleep(0.001)  # or one thread may take all the batches
                second.zero_grad()
                optimizer.zero_grad()
                (criterion(model(x)) - y).square().mean().backward()
                optimizer.step()
                second.step()
            end = copy.deepcopy(criterion)
        return end

    assert_identical(on_two(script))


def test_optimizers_that_last_a_batch_or_step_between_epochs_stay_private(two_hosts):
    def script(_):
        model, optimizer, loader = parts()
        probe = nn.Linear(4, 1)
        run = flodl_py.join(model, optimizer, loader)
        for _ in run.epochs(2):
            for batch in run.loader:
                attack = SGD([nn.Parameter(torch.zeros(4))], 0.1)
                attack.step()
                attack.step()
                fit(model, optimizer, batch)
            probing = SGD(probe.parameters(), 0.1)
            for batch in loader:
                fit(probe, probing, batch)
        return run._driver.local.replicated.inventory

    assert on_two(script) == [None, None]


@pytest.mark.parametrize("kind", ["heads that take turns", "a probe of the leader's"])
def test_outside_tensors_that_ranks_cannot_match_are_not_shared(two_hosts, capsys, kind):
    def script(_):
        model, optimizer, loader = parts(size=640)
        heads = [nn.Linear(4, 1) for _ in range(2)]
        optimizers = [SGD(head.parameters(), 0.01) for head in heads]
        run = flodl_py.join(model, optimizer, loader, policy="sync")
        for _ in run.epochs(1):
            for index, batch in enumerate(run.loader):
                fit(model, optimizer, batch)
                if "turns" in kind:
                    fit(heads[which := (index // 3 + run.rank) % 2], optimizers[which], batch)
                elif run.is_leader:
                    fit(heads[0], optimizers[0], batch)
        return run._driver.local.replicated.inventory

    assert on_two(script) == [None, None]
    assert ["not shared" in each for each in warnings_in(capsys)] == [True] * 2 * ("turns" in kind)


def test_what_a_script_does_after_join_does_not_undo_a_resume(host, tmp_path, capsys):
    def train(last):
        model, _, loader = parts()
        run = flodl_py.join(model, SGD(model.parameters(), 0.1), loader)
        model[2] = nn.Linear(8, 1)
        optimizer, found = SGD(model.parameters(), 0.1), []
        with contextlib.closing(run.epochs(3)) as epochs:
            for epoch in epochs:
                found.append(flat(model))
                if epoch == last:
                    break
                fit_epoch(run, model, optimizer)
        return found

    hosts = host(1, flags=["--state", tmp_path])
    stored = train(2)[-1]
    hosts.controller.wait_for("run ended")
    assert not warnings_in(capsys)
    assert torch.equal(train(None)[0], stored)
    assert ["that is undone" in each for each in warnings_in(capsys)] == [True]


class MasterSGD(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            master = self.state[weight].setdefault("f32", weight.float())
            weight.copy_(master.sub_(weight.grad.float(), alpha=self.param_groups[0]["lr"]))


def test_an_optimizers_own_copy_of_the_weights_is_kept_in_step(two_hosts):
    def script(_):
        model, _, loader = parts(lambda: mlp().bfloat16())
        optimizer = MasterSGD(model.parameters(), {"lr": 0.05})
        run = flodl_py.join(model, optimizer, loader)
        for _ in run.epochs(2):
            fit_epoch(run, model, optimizer)
        return [(optimizer.state[weight]["f32"], weight) for weight in model.parameters()]

    for master, weight in sum(on_two(script), []):  # noqa: RUF017
        assert master.dtype == torch.float32
        assert torch.equal(master.bfloat16(), weight)


def test_gradients_that_are_views_of_the_scripts_buffer_stay_so(two_hosts):
    def script(_):
        model, optimizer, loader = parts(lambda: nn.Linear(4, 1, bias=False))
        model.weight.grad = (buffer := torch.zeros(4)).view(1, 4)
        run = flodl_py.join(model, optimizer, loader)
        for _ in run.epochs(1):
            for x, _, _ in run.loader:
                buffer.zero_()
                model(x).sum().backward()
                assert torch.allclose(buffer, x.sum(0))
                optimizer.step()

    on_two(script)


@POLICIES
@pytest.mark.parametrize("written", [[0], [0, 2]], ids=["one", "most"])
def test_a_mask_and_a_clamp_after_each_step_hold_at_each_epochs_end(two_hosts, policy, written):
    def script(_):
        model, optimizer, loader = parts(lambda: mlp(nn.Tanh(), nn.Linear(8, 8)), lr=0.2)
        run = flodl_py.join(model, optimizer, loader, policy=policy)
        for _ in run.epochs(3):
            for batch in run.loader:
                fit(model, optimizer, batch)
                for index in written:
                    model[index].weight.data.clamp_(-0.1, 0.1)[::2] = 0
            for index in written:
                # The steps during a round are added to its result, and only the next one clamps.
                assert policy == "async" or model[index].weight.abs().max() < 0.1 + 1e-6
                assert model[index].weight[::2].abs().max() < 1e-6

    on_two(script)


@POLICIES
@pytest.mark.parametrize("by", ["all", "the leader"])
def test_weights_that_are_loaded_between_epochs_stay(two_hosts, policy, by):
    def script(_):
        model, optimizer, loader = parts(lr=0.1)
        run, best = flodl_py.join(model, optimizer, loader, policy=policy), copy.deepcopy(model)
        for epoch in run.epochs(4):
            if epoch == 2:
                optimizer.param_groups[0]["lr"] = 0.0
                if by == "all" or run.is_leader:
                    model.load_state_dict(best.state_dict())
            fit_epoch(run, model, optimizer)
        torch.testing.assert_close(flat(model), flat(best), rtol=0, atol=1e-6)

    on_two(script)


def test_a_write_that_is_undone_is_no_write_and_an_old_one_is_forgotten():
    watch, weights = WriteWatch(), {name: nn.Parameter(torch.ones(3)) for name in "abc"}
    watch.watch(weights)
    with torch.no_grad():
        weights["a"].mul_(2).div_(2)
        weights["b"].data[1] = 0
    watch.before_step()
    assert watch.recent == {"b"}
    for _ in range(1000):
        watch.after_step()
        watch.before_step()
    watch.after_step()
    with torch.no_grad():
        weights["a"].mul_(1)
        weights["c"].zero_()
    watch.before_step()
    assert watch.recent == {"c"}


def test_a_moving_average_in_extra_state_ends_the_same_and_plain_values_stay(two_hosts):
    def script(own):
        model, optimizer, loader = parts()
        extra = {"average": swa_utils.AveragedModel(model)}
        run = flodl_py.join(model, optimizer, loader, extra_state=extra)
        extra["own"] = own
        for _ in run.epochs(2):
            for batch in run.loader:
                fit(model, optimizer, batch)
                extra["average"].update_parameters(model)
        assert extra["own"] == own
        return extra["average"]

    assert_identical(on_two(script))


@pytest.mark.parametrize("wire", ["int8", "ternary"])
def test_a_small_tensor_is_learned_beside_a_large_one(two_hosts, wire):
    large, small = torch.linspace(50, 100, 8), torch.linspace(1e-4, 2e-4, 8)

    def script(_):
        model, optimizer, loader = parts(
            lambda: nn.ParameterList(torch.zeros(8) for _ in "ab"), lr=0.1
        )
        run = flodl_py.join(model, optimizer, loader, wire=wire, outer="average")
        for _ in run.epochs(12):
            for x, _, _ in run.loader:
                optimizer.zero_grad()
                errors = torch.cat([model[0] - large * (1 + x.mean()), model[1] - small])
                errors.square().sum().backward()
                optimizer.step()
        torch.testing.assert_close(model[1].detach(), small, rtol=0.2, atol=0)

    on_two(script)


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        for name, value in {
            "mask": torch.ones(16),
            "causal": torch.full((3,), -torch.inf),
            "threshold": torch.tensor(0.0),
            "positions": torch.arange(4).expand(3, -1),
        }.items():
            self.register_buffer(name, value)
        self.register_buffer("projection", torch.randn(4), persistent=False)
        self.bank, self.centre, self.chosen = nn.Module(), nn.Module(), nn.Module()
        self.bank.register_buffer("queue", torch.zeros(512))
        self.bank.register_buffer("pointer", torch.tensor(0))
        self.centre.register_buffer("value", torch.zeros(2))
        self.chosen.register_buffer("value", torch.zeros(2, dtype=torch.bool))
        self.bias = nn.Parameter(torch.tensor([0.0, -torch.inf]))
        self.which = 0

    def forward(self, x):
        self.mask.copy_(torch.arange(16) % 2 == self.which)
        self.causal[0] = 0
        self.bank.queue[self.bank.pointer] = self.which + 0.25
        self.bank.pointer += 1 + self.which
        self.centre.value.lerp_(torch.full((2,), 1.1 + 2 * self.which), 0.5)
        self.chosen.value.copy_(torch.arange(2) == self.which)
        return x + self.bias.exp().sum()


@pytest.mark.parametrize("policy", ["sync", "async"])
def test_only_buffers_that_are_running_means_are_blended(two_hosts, capsys, policy):
    def script(which):
        model, optimizer, loader = parts(lambda: mlp(Buffers()))
        model[1].which = which
        model[1].chosen.value.fill_(True)
        run = flodl_py.join(model, optimizer, loader, policy=policy)
        for _ in run.epochs(2):
            fit_epoch(run, model, optimizer)
            with torch.inference_mode():
                model[1].threshold = model[0].bias.sum()
        return model

    models = on_two(script)
    assert_identical(models)
    ours, theirs = models[0][1], models[1][1]
    assert (ours.mask.sum(), ours.mask.max()) == (8, 1)
    assert ours.causal.tolist() == [0, -torch.inf, -torch.inf]
    assert set(ours.bank.queue.tolist()) <= {0, 0.25, 1.25}
    assert (ours.bank.queue[ours.bank.pointer :] == 0).all()
    assert 1.1 < ours.centre.value[0] < 3.1
    assert torch.equal(ours.projection, theirs.projection)
    assert ours.bias[1] == -torch.inf
    assert not warnings_in(capsys)


@POLICIES
@pytest.mark.filterwarnings("ignore")
def test_observers_that_size_themselves_in_the_first_forward_are_shared(two_hosts, capsys, policy):
    def script(_):
        model = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        model, optimizer, loader = parts(lambda: quantization.prepare_qat(model))
        run = flodl_py.join(model, optimizer, loader, policy=policy)
        for _ in run.epochs(2):
            fit_epoch(run, model, optimizer)
        return model

    models = on_two(script)
    assert_identical(models)
    assert models[0][1].weight_fake_quant.scale.shape == (8,)
    assert not warnings_in(capsys)


def test_a_buffer_that_counts_is_named(two_hosts, capsys):
    def script(_):
        model, optimizer, loader = parts()
        model.register_buffer("tokens", torch.tensor(0))
        run = flodl_py.join(model, optimizer, loader)
        for _ in run.epochs(2):
            for batch in run.loader:
                fit(model, optimizer, batch)
                model.tokens += 8

    on_two(script)
    [warning] = warnings_in(capsys)
    assert "'tokens'" in warning


def test_a_modules_extra_state_is_named(capsys):
    class Remembering(nn.Module):
        def get_extra_state(self):
            return 1

    TensorIndex(mlp(Remembering()), [])
    assert ["module='1'" in each for each in warnings_in(capsys)] == [True]


def test_keys_that_a_wrapper_hides_are_found():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(checkpoint_wrapper(nn.Linear(1, 1, bias=False)), nn.Linear(1, 1))
    assert state_dict_keys(model) == {"0._checkpoint_wrapped_module.weight": "0.weight"}


def test_a_resume_keeps_what_earlier_epochs_thawed_added_and_resized(host, tmp_path, capsys):
    def train(last):
        model, _, loader = parts(lambda: mlp(nn.Linear(8, 8)))
        model[:2].requires_grad_(False)
        model.register_buffer("range", torch.zeros(0))
        optimizer = torch.optim.Adam([*model[0].parameters(), *model[3].parameters()])
        run = flodl_py.join(model, optimizer, loader, policy="sync")
        with contextlib.closing(run.epochs(4)) as epochs:
            for epoch in epochs:
                if epoch == 1:
                    model.requires_grad_()
                    optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.5})
                if not len(model.range):
                    model.range = torch.full((2,), float(epoch))
                fit_epoch(run, model, optimizer)
                if epoch == last:
                    break
        return model, optimizer

    hosts = host(2, flags=["--state", tmp_path])
    on_two(lambda _: train(2))
    hosts.controller.wait_for("run ended")
    for model, optimizer in on_two(lambda _: train(None)):
        steps = [optimizer.state[model[index].weight]["step"] for index in (0, 1, 3)]
        assert steps == [18, 18, 24]
        assert optimizer.param_groups[1]["lr"] == 0.5
        assert model.range.tolist() == [0, 0]
    assert not warnings_in(capsys)
