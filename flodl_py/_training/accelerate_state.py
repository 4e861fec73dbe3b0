"""Makes accelerate see a rank as one process with one device, and not as a member of DDP.

Importing flodl_py in a rank loads this, which may be before torch has finished loading.
"""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_STATE = "accelerate.state"
# What accelerate reads to decide that it is distributed.
_DDP_VARIABLES = (
    "LOCAL_RANK",
    "WORLD_SIZE",
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
)


def keep_ranks_apart() -> None:
    """It waits for the script to import accelerate, which takes seconds and may never happen."""
    if hasattr(state := sys.modules.get(_STATE), "PartialState"):
        _patch(state)
    else:
        sys.meta_path.insert(0, _ImportWatcher())


@contextlib.contextmanager
def launcher_hidden() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _DDP_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _take_own_device(state: Any) -> None:
    """One process would take the first GPU."""
    import torch

    from flodl_py.worker._capabilities import default_index

    if state.device.type == "cuda" and state.device.index is None:  # else the script has named it
        state.device = torch.device("cuda", default_index())
        torch.cuda.set_device(state.device)


class _ImportWatcher:
    def __init__(self) -> None:
        self._is_looking = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _STATE or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


def _patch(module: Any) -> None:
    set_up = module.PartialState.__init__

    @functools.wraps(set_up)
    def set_up_one_process(state: Any, *arguments: Any, **options: Any) -> None:
        if state._shared_state or not _is_apart(options.get("backend")):
            set_up(state, *arguments, **options)
            return
        options.pop("backend", None)  # which one process would be refused
        with launcher_hidden():
            set_up(state, *arguments, **options)
        _take_own_device(state)

    module.PartialState.__init__ = set_up_one_process


def _is_apart(backend: str | None) -> bool:
    """Only where DDP could not start, so that a script which runs it keeps doing so."""
    from flodl_py._rendezvous.detection import default_group, detect

    can_meet = os.environ.get("MASTER_ADDR") or backend == "flodl" or default_group()
    return not can_meet and detect().is_rank
