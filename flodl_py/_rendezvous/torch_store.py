"""A rendezvous on torch's store. This is the one module of the package that imports torch."""

from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from flodl_py._base.salt import Salt
from flodl_py._base.variables import integer, variable
from flodl_py._rendezvous.daemon_spec import Extras
from flodl_py._rendezvous.daemons import start_daemons
from flodl_py._rendezvous.detection import Launcher, default_group
from flodl_py._rendezvous.relays import ManagedRelay
from flodl_py._rendezvous.typed_store import TypedStore
from flodl_py.errors import ConfigError, ConnectionLostError

_TIMEOUT = timedelta(minutes=30)  # as torch's own ranks wait for each other
_MAX_PORT = 65_535


def host_of(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        return store.host
    return variable("MASTER_ADDR") or None


def rendezvous_on_store(
    launcher: Launcher, salt: Salt | None, extras: Extras, *, connects: bool = True
) -> ManagedRelay:
    rank, size = launcher.rank, launcher.size
    if rank is None or not 0 <= rank < size:
        raise ConfigError(f"RANK must be from 0 to {size - 1}, as WORLD_SIZE is, but is {rank}.")
    try:
        # The prefix keeps it apart from a rendezvous of the backend.
        store = PrefixStore("flodl connect", _store(launcher))
        typed_store = TypedStore(store, host_of(store), _TIMEOUT.total_seconds())
        return start_daemons(typed_store, rank, size, salt, extras, connects=connects)
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise ConnectionLostError(
            f"The ranks could not meet on torch's store: {cause}. Check MASTER_ADDR and "
            "MASTER_PORT, and that rank 0 is running."
        ) from None


def _store(launcher: Launcher) -> Store:
    if launcher == default_group():
        store: Store = dist.distributed_c10d._get_default_store()
        return store
    if not 0 < (port := integer("MASTER_PORT") or 0) <= _MAX_PORT:
        raise ConfigError(f"MASTER_PORT must be from 1 to {_MAX_PORT}, but is {port}.")
    # With no world size, it leaves alone the count that `init_process_group` waits on.
    return TCPStore(
        variable("MASTER_ADDR"),
        port,
        is_master=launcher.rank == 0 and variable("TORCHELASTIC_USE_AGENT_STORE") != "True",
        timeout=_TIMEOUT,
        wait_for_workers=False,
        multi_tenant=True,
    )
