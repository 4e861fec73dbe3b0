"""One process of a replica, sharded or plain, for the tests of FSDP2. Its argument is JSON."""

import itertools
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._localsgd import flat_buffer, roll_call
from flodl_py._training import fsdp_requests
from flodl_py._training.fsdp_model import ShardedModel
from tests.training.kit import Tally, counted_once, mlp, say

MOST_EPOCHS = 30


class Awkward(nn.Module):
    """No count of rows divides by two, and one tensor has a single row."""

    def __init__(self, frozen_rows):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.head.weight = self.embedding.weight
        self.base = nn.Embedding(frozen_rows, 6).requires_grad_(False)
        self.block = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 6))
        self.gate = nn.Linear(6, 1)
        self.scale = nn.Parameter(torch.tensor(1.0), requires_grad=False)
        self.register_buffer("noise", torch.rand(6), persistent=False)

    def forward(self, indices):
        x = self.embedding(indices % 11) + self.base(indices % 5)
        x = self.block(x + self.noise.to(x.dtype)) * self.gate(x).sigmoid() * self.scale
        return nn.functional.cross_entropy(self.head(x).float(), (indices + 1) % 11)


class Master(torch.optim.Optimizer):
    """Steps a wider copy of the weights, which would undo a window that it did not follow."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in (x for x in self.param_groups[0]["params"] if x.grad is not None):
            copy = self.state[weight].setdefault("copy", weight.detach().double())
            self.state[weight].setdefault("of another shape", weight.new_zeros(2, 4)).add_(1)
            assert torch.equal(
                *(x.to_local() if dist.is_initialized() else x for x in (copy.float(), weight))
            )
            weight.copy_(copy.sub_(weight.grad * self.param_groups[0]["lr"]))


class Local(torch.optim.SGD):
    """Keeps a state of its own member's shard, as quantised optimizers do."""

    def step(self):
        for weight in self.param_groups[0]["params"][1:3]:
            self.state[weight]["mean"] = torch.zeros_like(weight.to_local())


def digest(tensors):
    """Of whole tensors. Every member must call it."""
    wholes = (x.full_tensor() if isinstance(x, DTensor) else x for x in tensors)
    return [xxhash.xxh32_hexdigest(x.detach().contiguous().numpy().tobytes()) for x in wholes]


def shard(net, tally, mesh, mixed, by_columns):
    options = {"mesh": dist.init_device_mesh("cpu", mesh, mesh_dim_names=("a", "b")[: len(mesh)])}
    fully_shard(tally, **options)
    if mixed:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if by_columns:
        options["shard_placement_fn"] = lambda x: Shard(1) if x.shape[1:] == (6,) else None
    fully_shard(net.block[0], **options)
    fully_shard(net.block[1], mesh=options["mesh"], mp_policy=_in_full_precision(mixed))
    fully_shard(net.gate, **options)
    fully_shard(net, **options, ignored_params={net.scale})


def _in_full_precision(mixed):
    return MixedPrecisionPolicy(torch.float32, None, torch.bfloat16 if mixed else None)


def train(
    replica,
    mesh=None,
    gate=None,
    size=48,
    epochs=4,
    mixed=False,
    by_columns=False,
    frozen_rows=5,
    optimizer="AdamW",
    at=(),
    **options,
):
    """`at` says what the script does in its nth step.

    With a `gate`, it trains ever more slowly until that file exists, and then stops the run.
    """
    epochs = MOST_EPOCHS if gate else epochs
    torch.manual_seed(replica)
    net, tally = Awkward(frozen_rows), Tally(size * epochs)
    tally._draws = itertools.count(10_000.0 + 1000 * replica)  # the same in a group
    if mesh:
        shard(net, tally, tuple(mesh), mixed, by_columns)
        net.noise.add_(dist.get_rank())
    kind = {"Master": Master, "Local": Local}.get(optimizer) or getattr(torch.optim, optimizer)
    optimizers = [torch.optim.SGD(tally.parameters(), lr=1.0), kind(net.parameters(), lr=0.03)]

    def look():
        """Which leaves the root's weights gathered."""
        with torch.no_grad():
            loss = net.eval()(torch.arange(11)).item()
        net.train()
        return loss

    def report(event):
        weights = net.state_dict() | {"sums": tally.sums}
        states = [x for each in optimizers[1].state.values() for _, x in sorted(each.items())]
        held = dict(zip(weights, digest(weights.values()), strict=True))
        say(event, weights=held, optimizer=digest(states), noise=digest([net.noise]))

    before, loader = look(), DataLoader(range(size), 4, shuffle=True)
    group = dist.group.WORLD if mesh else None
    models = {"net": net, "tally": tally}
    run = flodl_py.join(models, optimizers, loader, inner_group=group, **options)
    report("joined")
    steps = itertools.count(1)

    def step(indices, epoch):
        deed = dict(at).get(str(number := next(steps)))
        if deed == "break":
            return True
        if deed == "thaw":
            net.scale.requires_grad_()
            net.base.requires_grad_()
        spoils = deed == "spoil" and dist.get_rank() == dist.get_world_size() - 1
        for each in optimizers:
            each.zero_grad()
        (net(indices) + tally(indices + epoch * size)).backward()
        if spoils:  # only the last member's shard
            net.head.bias.grad.to_local().fill_(torch.nan)
        if number % 5 == 1:
            look()
        for each in optimizers:
            each.step()
        if number % 3 == 0:
            look()
        if number == 4:
            say("under way")
        if deed == "stop":
            run.stop()
        if deed == "grow":
            net.gate.further = nn.Parameter(torch.zeros(3))
        if deed == "fail" and dist.get_rank():
            raise ValueError("only this member")
        if gate and not Path(gate).exists():
            time.sleep(0.003 * epoch**2)
        return deed == "stop"

    for epoch in run.epochs(epochs):
        if any(step(indices, epoch) for indices in run.loader):
            break
        look()
        if gate and Path(gate).exists():
            run.stop()
    report("left")
    once, oftener = counted_once((tally.sums.full_tensor() if mesh else tally.sums).detach())
    due = max(once) // size * size if gate else size * epochs
    lost = sorted(set(range(due)) - set(once))
    say("counted", once=len(once), lost=lost, oftener=oftener, gain=before - look())


def tell_of_calls(*methods):
    def telling(name, method):
        return lambda *arguments: say(name) or method(*arguments)

    for name in methods:
        setattr(ShardedModel, name, telling(name, getattr(ShardedModel, name)))


def refusals():
    def refuse(case, model, **options):
        optimizer, loader = torch.optim.SGD(model.parameters()), DataLoader(range(8), 2)
        try:
            flodl_py.join(model, optimizer, loader, **{"inner_group": dist.group.WORLD} | options)
        except flodl_py.ConfigError as error:
            say(case, why=str(error))

    mesh = dist.init_device_mesh("cpu", (2,))
    square = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "tensor"))
    gathered = fully_shard(mlp(), mesh=mesh)
    gathered(torch.zeros(1, 4))
    refuse("no group", gathered, inner_group=None)
    refuse("another group", gathered, inner_group=dist.new_subgroups(1)[0])
    refuse("extra", gathered, extra_state={"average": fully_shard(mlp(), mesh=mesh)})
    refuse("tensor parallel", parallelize_module(mlp(), mesh, {"0": ColwiseParallel()}))
    both = parallelize_module(mlp(), square["tensor"], {"0": ColwiseParallel()})
    refuse("both", fully_shard(both, mesh=square["data"]))
    refuse("first version", FullyShardedDataParallel(mlp(), device_id=torch.device("cpu")))


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    # So that a small model has many fragments and blocks, which cut tensors and shards in two.
    flat_buffer.FRAGMENT_VALUES = options.pop("fragment", 1000)
    fsdp_requests._BLOCK_BYTES = flat_buffer.FRAGMENT_VALUES // 5
    tell_of_calls("rebase", "read_sparse")
    roll_call.LONGEST_PAUSE_S = options.pop("longest_pause_s", roll_call.LONGEST_PAUSE_S)
    if place := options.pop("place", None):
        dist.init_process_group("gloo", **place)
    globals()[options.pop("case", "train")](**options)
    if place:
        dist.destroy_process_group()
