"""What `init_process_group` and `new_group` call."""

import os
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from flodl_py.distributed._errors import for_torch, unsupported
from flodl_py.distributed._meeting import Board
from flodl_py.distributed._process_group import ProcessGroup
from flodl_py.distributed._world import World, configured_relay
from flodl_py.errors import FlodlError


def create_process_group(options: Any, pg_options: object) -> ProcessGroup:
    if pg_options is not None:
        raise unsupported("pg_options", "Leave it out.")
    store, timeout_s = options.store, options.timeout.total_seconds()
    ranks, default = options.global_ranks_in_group, dist.group.WORLD
    try:
        if ranks and isinstance(default, ProcessGroup):
            return ProcessGroup(store, default.world, default.world.branch(ranks), timeout_s)
        # A configured relay serves one run, which is the default group's.
        relay = None if ranks else configured_relay()
        board = Board(store, _host_of(store), timeout_s)
        world = World(board, options.group_rank, options.group_size, relay)
        return ProcessGroup(store, world, world.links, timeout_s)
    except FlodlError as error:
        raise for_torch(error) from None


def _host_of(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        return store.host
    return os.environ.get("MASTER_ADDR", "").strip() or None
