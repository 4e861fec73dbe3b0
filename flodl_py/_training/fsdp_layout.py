"""How FSDP2 has sharded a model, and the other kinds of sharding, which are refused."""

import sys
from collections.abc import Collection
from typing import Any

from torch import nn

from flodl_py._training.model_survey import own_name
from flodl_py.errors import ConfigError
from flodl_py.worker._shards import is_cut_in_blocks, is_sharded


def fsdp_modules(model: nn.Module) -> list[Any]:
    """Those that `fully_shard` was called on."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:  # which is slow to import
        return []
    if any(isinstance(each, fsdp.FullyShardedDataParallel) for each in model.modules()):
        raise ConfigError(
            "The model is wrapped in FullyShardedDataParallel, whose flat shards are not the "
            "model's tensors. Shard it with torch.distributed.fsdp.fully_shard."
        )
    return [each for each in model.modules() if isinstance(each, fsdp.FSDPModule)]


def reshard(modules: Collection[Any]) -> None:
    """After a forward with no backward, a module may hold gathered copies in its shards' place.

    Every member must do it, or some would gather them again while the others do not.
    """
    for module in modules:
        module.reshard()


def check_layout(model: nn.Module, ranks: Collection[int]) -> None:
    """Of a model that is resharded. `ranks` are the inner group's."""
    managed = {id(weight) for module in fsdp_modules(model) for weight in module.parameters()}
    tensors: dict[str, Any] = dict(model.named_parameters()) | dict(model.named_buffers())
    for name, tensor in tensors.items():
        if not is_sharded(tensor):
            continue
        *outer, _ = tensor.placements
        is_data_parallel = is_cut_in_blocks(tensor) and all(x.is_replicate() for x in outer)
        if not (is_data_parallel and id(tensor) in managed):
            raise ConfigError(
                f"The model's {own_name(name)!r} is a DTensor with placements {tensor.placements}, "
                "as tensor parallelism makes. That needs one batch on all its ranks, but each "
                "member of an inner_group is given its own. Shard it with fully_shard alone."
            )
        if (mesh := sorted(tensor.device_mesh.mesh.flatten().tolist())) != sorted(ranks):
            raise ConfigError(
                f"The model's {own_name(name)!r} is sharded over ranks {mesh}, but the inner_group "
                f"is {sorted(ranks)}. Pass the group of all the ranks in fully_shard's mesh."
            )
