"""What torch 2.6 leaves undone for a process group that is written in Python."""

from functools import cache

from torch.distributed import distributed_c10d

from flodl_py.distributed._process_group import ProcessGroup


@cache
def shut_down_when_destroyed() -> None:
    """Its `destroy_process_group` shuts down NCCL alone. Later ones call `shutdown` themselves."""
    if (theirs := getattr(distributed_c10d, "_shutdown_backend", None)) is None:
        return

    def shut_down(group: object) -> None:
        if isinstance(group, ProcessGroup):
            group.shutdown()
        else:
            theirs(group)

    distributed_c10d._shutdown_backend = shut_down  # type: ignore[attr-defined]
