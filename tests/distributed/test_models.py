"""torch's parallel wrappers end with the same weights on this backend as on gloo."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import flodl_py
from tests.distributed.ranks import on_every_rank, since_torch


def model_of(seed, sparse=False):
    torch.manual_seed(seed)
    layers = [nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 3)]
    return nn.Sequential(nn.Embedding(20, 8, sparse=sparse), *layers)


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randint(20, [16])).square().mean().backward()
        optimizer.step()


def with_ddp(group, sparse=False, hook=None, uneven=False, **options):
    model = model_of(dist.get_rank(), sparse)
    wrapped = DistributedDataParallel(model, process_group=group, **options)
    if hook:
        wrapped.register_comm_hook(group, hook)
    with wrapped.join(enable=uneven):
        train(wrapped, 3 + uneven * dist.get_rank())
    return model.state_dict()


def with_powersgd(group):
    """Its hook waits for collectives inside a future's callback."""
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)
    model = DistributedDataParallel(model_of(dist.get_rank()), process_group=group)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model)
    return model.state_dict()


def with_fsdp(group):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(model_of(0), mesh=DeviceMesh.from_group(group, "cpu"))
    torch.manual_seed(dist.get_rank())
    train(model)
    return {name: shard.full_tensor() for name, shard in model.named_parameters()}


WAYS = {
    "plain": with_ddp,
    "buckets": lambda group: with_ddp(group, bucket_cap_mb=0.001, gradient_as_bucket_view=True),
    "unused": lambda group: with_ddp(group, find_unused_parameters=True),
    "static": lambda group: with_ddp(group, static_graph=True),
    "sparse": lambda group: with_ddp(group, sparse=True),
    "hook": lambda group: with_ddp(group, hook=default_hooks.allreduce_hook),
    "powersgd": with_powersgd,
    "uneven": lambda group: with_ddp(group, uneven=True, find_unused_parameters=True),
    "fsdp": with_fsdp,
}


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[since_torch("2.13")] * (way == "fsdp")) for way in WAYS]
)
@on_every_rank
def test_training_gives_gloos_weights(way):
    # Never destroyed: gloo aborts if a hook on its own thread drops the last reference to it.
    gloo = dist.new_group(backend="gloo")
    assert_close(WAYS[way](dist.group.WORLD), WAYS[way](gloo), atol=1e-5, rtol=0)


@on_every_rank
def test_backward_raises_when_a_rank_has_left():
    group = dist.new_group()
    model = DistributedDataParallel(nn.Linear(2, 2), process_group=group)
    if dist.get_rank() != 1:
        with pytest.raises(RuntimeError, match=flodl_py.PeerFailedError.__name__):
            model(torch.ones(2)).sum().backward()
    dist.destroy_process_group(group)


@on_every_rank
def test_a_distributed_checkpoint_is_saved_in_the_background_and_loaded(tmp_path):
    import torch.distributed.checkpoint as checkpoint

    saved, loaded = model_of(0).state_dict(), model_of(1).state_dict()
    checkpoint.async_save(saved, checkpoint_id=tmp_path).result()
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    assert_close(loaded, saved)
