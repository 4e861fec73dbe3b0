"""What torch 2.6 leaves undone for a process group that is written in Python."""

import inspect
from functools import cache
from typing import Any, cast

import torch
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.distributed import distributed_c10d

from flodl_py.distributed._work import Work

_IS_OLD = torch.__version__ < "2.7"


@cache
def shut_down_when_destroyed(kind: type[Any]) -> None:
    """Its `destroy_process_group` shuts down NCCL alone."""
    if _IS_OLD:
        theirs = vars(distributed_c10d)["_shutdown_backend"]
        vars(distributed_c10d)["_shutdown_backend"] = lambda group: (
            group.shutdown() if isinstance(group, kind) else theirs(group)
        )


def for_the_caller(work: Work) -> Work:
    """Its C++, such as DDP's, lets the Python half of a work be freed, and then waits for ever.

    So only the functions of `torch.distributed` get ours, which has typed errors.
    """
    if not _IS_OLD:
        return work
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    is_python = frame and frame.f_globals is vars(distributed_c10d)
    return work if is_python else cast(Work, _create_work_from_future(work.get_future()))
