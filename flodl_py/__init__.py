"""Train one model across unequal, unreliable machines.

The public names are those in `__all__` here and in `flodl_py.worker`, `flodl_py.placement`,
`flodl_py.program`, `flodl_py.distributed`, `flodl_py.testing`, `flodl_py.huggingface` and
`flodl_py.lightning`. Every other module is private.
"""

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
    "Agreement": "client.agreement",
    "AsyncGroup": "client.aio",
    "CpuReduceClient": "client.cpu_reduce",
    "Group": "client.group",
    "Nesterov": "training.outer",
    "Round": "client.group",
    "RoundFrame": "client.flodl_tensors",
    "RoundKind": "wire.flodl_frames",
    "Run": "training.run",
    "SlowMo": "training.outer",
    "connect": "client.connecting",
    "connect_async": "client.aio",
    "join": "training.run",
}

if TYPE_CHECKING:
    from flodl_py.client.agreement import Agreement
    from flodl_py.client.aio import AsyncGroup, connect_async
    from flodl_py.client.connecting import connect
    from flodl_py.client.cpu_reduce import CpuReduceClient
    from flodl_py.client.flodl_tensors import RoundFrame
    from flodl_py.client.group import Group, Round
    from flodl_py.training.outer import Nesterov, SlowMo
    from flodl_py.training.run import Run, join
    from flodl_py.wire.flodl_frames import RoundKind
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
