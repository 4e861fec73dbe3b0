"""Tells torch the backend's name, and a rank's GPU.

torch's `torch.backends` entry point runs this in every `import torch`, so it loads nothing else
until the backend is asked for. For the same reason, torch is not imported at the top.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from flodl_py._base.own_gpu import select_when_cuda_starts

NAME = "flodl"


class _Plugins(dict[str, Any]):
    """torch's table of backends, with this one left out of `keys()`.

    torch picks no default for a backend string such as "cpu:gloo" once `keys()` holds anything. So
    merely installing this package would change scripts that never name it.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != NAME.upper()}.keys()


def register() -> None:
    import torch.distributed as dist

    select_when_cuda_starts()
    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    # These two tables are private. A torch that lacks them must still be importable.
    with contextlib.suppress(AttributeError):
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    with contextlib.suppress(ImportError, KeyError):
        from torch.distributed.rendezvous import _rendezvous_handlers

        _rendezvous_handlers["env"] = _or_through_the_relay(_rendezvous_handlers["env"])


def _create(options: Any, pg_options: object) -> object:
    from flodl_py.distributed._creation import create_process_group

    return create_process_group(NAME, options, pg_options)


def _or_through_the_relay(handler: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    """torch insists on a store before it asks the backend, but ranks with a relay need none."""

    def meet(url: str, *arguments: Any, **options: Any) -> Iterator[Any]:
        if not os.environ.get("MASTER_ADDR"):
            from flodl_py._rendezvous import detect
            from flodl_py.distributed._storeless import meet_without_a_store

            if detect().relay:
                return meet_without_a_store(url)
        return handler(url, *arguments, **options)

    return meet
