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


def _signal(target: int, number: int) -> bool:
    try:
        os.kill(target, number)
    except OSError:
        return False
    return True


def _end(targets: list[int], give_up: float) -> list[int]:
    """Returns those that are still there."""
    alive = [t for t in targets if _signal(t, signal.SIGTERM) and _signal(t, signal.SIGCONT)]
    while alive and time.monotonic() < give_up:
        time.sleep(_POLL_S)
        alive = [target for target in alive if _signal(target, 0)]
    return alive


def end_groups(leaders: Iterable[int], grace_s: float = GRACE_S) -> None:
    """Each leader is asked first: a rank needs its data workers to finish its window."""
    leaders, give_up = list(leaders), time.monotonic() + grace_s
    for leader in leaders:
        _signal(-leader, signal.SIGCONT)
    _end(leaders, give_up)
    for group in _end([-leader for leader in leaders], give_up):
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
