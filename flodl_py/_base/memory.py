"""How much memory this process can really have, inside a container or not."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from flodl_py._base.system import IS_LINUX

# Where each version of cgroups keeps a limit, the usage, and the part of it that can be reclaimed.
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_V2 = ("", "memory.max", "memory.current", "inactive_file")


def available_bytes(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *(free for _, free in _cgroup_limits(root))])


def total_bytes(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits(root))])


def spare_swap_bytes() -> int:
    """Other systems make swap as they need it, so nothing is known not to fit there."""
    return int(psutil.swap_memory().free if IS_LINUX else psutil.virtual_memory().total)


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each with what is left of it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, reclaimable = _V1 if controllers else _V2
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):  # a limit on any ancestor binds too
            folder = root / "sys/fs/cgroup" / mount / level
            try:
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit, max(limit - usage + int(stats.get(reclaimable, 0)), 0)
            except (OSError, ValueError):  # not mounted here, or "max"
                continue
