"""Train one model across unequal, unreliable machines.

The public names are those in `__all__` here and in `flodl_py.worker`, `flodl_py.placement`,
`flodl_py.program`, `flodl_py.distributed`, `flodl_py.testing`, `flodl_py.huggingface` and
`flodl_py.lightning`. Every other module is private.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from flodl_py.errors import (
    AuthenticationError,
    ConfigError,
    ConnectionLostError,
    DeadlineError,
    EvictedError,
    FlodlError,
    PeerFailedError,
    ProtocolError,
    SchemaMismatchError,
)

# Loaded on first use, so that the daemons can set numpy's threads before it is imported.
_HOMES = {
    "Agreement": "_client.agreement",
    "AsyncGroup": "_client.aio",
    "CpuReduceClient": "_client.cpu_reduce",
    "Group": "_client.group",
    "Nesterov": "_localsgd.outer_step",
    "Round": "_client.group",
    "RoundFrame": "_client.flodl_tensors",
    "RoundKind": "_protocol.flodl_frames",
    "Run": "_training.run",
    "SlowMo": "_localsgd.outer_step",
    "connect": "_client.connecting",
    "connect_async": "_client.aio",
    "join": "_training.run",
}

# Older pickles look for public classes in these modules.
for _former in ("client.group", "client.flodl_tensors", "training.outer", "wire.flodl_frames"):
    for _name in (_former.partition(".")[0], _former):
        sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]

if os.environ.get("FLODL_RELAY") or os.environ.get("FLODL_CONTROLLER"):  # before any Accelerator()
    import_module(f"{__name__}._training.accelerate_state").keep_ranks_apart()

if TYPE_CHECKING:
    from flodl_py._client.agreement import Agreement
    from flodl_py._client.aio import AsyncGroup, connect_async
    from flodl_py._client.connecting import connect
    from flodl_py._client.cpu_reduce import CpuReduceClient
    from flodl_py._client.flodl_tensors import RoundFrame
    from flodl_py._client.group import Group, Round
    from flodl_py._localsgd.outer_step import Nesterov, SlowMo
    from flodl_py._protocol.flodl_frames import RoundKind
    from flodl_py._training.run import Run, join
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Agreement",
    "AsyncGroup",
    "AuthenticationError",
    "ConfigError",
    "ConnectionLostError",
    "CpuReduceClient",
    "DeadlineError",
    "EvictedError",
    "FlodlError",
    "Group",
    "Nesterov",
    "PeerFailedError",
    "ProtocolError",
    "Round",
    "RoundFrame",
    "RoundKind",
    "Run",
    "SchemaMismatchError",
    "SlowMo",
    "connect",
    "connect_async",
    "join",
]
