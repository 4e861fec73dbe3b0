"""Ends the launcher's process groups if the launcher is killed before it can.

A script of its own, with no imports from the package. It reads `+PGID` and `-PGID` lines until
its input closes, which even SIGKILL of the launcher brings about.
"""

import os
import signal
import sys
import time
from collections.abc import Iterable

GRACE_S = 3.0
_POLL_S = 0.01


def _signal(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


def end_groups(groups: Iterable[int]) -> None:
    alive = [g for g in groups if _signal(g, signal.SIGTERM) and _signal(g, signal.SIGCONT)]
    give_up = time.monotonic() + GRACE_S
    while alive and time.monotonic() < give_up:
        time.sleep(_POLL_S)
        alive = [group for group in alive if _signal(group, 0)]
    for group in alive:
        _signal(group, signal.SIGKILL)


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        if line.startswith("+"):
            groups.add(int(line[1:]))
        else:
            groups.discard(int(line[1:]))
    end_groups(groups)


if __name__ == "__main__":
    main()
