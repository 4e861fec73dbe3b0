"""What `init_process_group` and `new_group` call."""

from typing import Any

import torch.distributed as dist

from flodl_py._rendezvous.torch_store import host_of
from flodl_py._rendezvous.typed_store import TypedStore
from flodl_py.distributed._errors import for_torch, unsupported
from flodl_py.distributed._old_torch import shut_down_when_destroyed
from flodl_py.distributed._process_group import ProcessGroup
from flodl_py.distributed._world import World
from flodl_py.errors import FlodlError


def create_process_group(name: str, options: Any, pg_options: object) -> ProcessGroup:
    if pg_options is not None:
        raise unsupported("pg_options", "Leave it out.")
    shut_down_when_destroyed(ProcessGroup)
    store, timeout_s = options.store, options.timeout.total_seconds()
    ranks, default = options.global_ranks_in_group, dist.group.WORLD
    try:
        if ranks and isinstance(default, ProcessGroup):
            links = default.world.subgroup(ranks)
            return ProcessGroup(name, store, default.world, links, timeout_s)
        typed_store = TypedStore(store, host_of(store), timeout_s)
        world = World(typed_store, options.group_rank, options.group_size, is_default=not ranks)
        return ProcessGroup(name, store, world, world.links, timeout_s)
    except FlodlError as error:
        raise for_torch(error) from None
