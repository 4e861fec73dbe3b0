"""Ends the launcher's process groups if the launcher is killed before it can.

A script of its own, with no imports from the package. It reads `+PGID` and `-PGID` lines until
its input closes, which even SIGKILL of the launcher brings about.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path

GRACE_S = 3.0
_POLL_S = 0.01


def _signal(target: int, number: int) -> bool:
    try:
        os.kill(target, number)
    except OSError:
        return False
    return True


class _Grace:
    """Ranks that need longer append seconds to the file, and go on doing so while they save."""

    def __init__(self, seconds: float, file: str) -> None:
        self._seconds, self._file = seconds, file
        self._since, self._read = time.monotonic(), 0

    def is_over(self) -> bool:
        with contextlib.suppress(OSError, ValueError), Path(self._file).open("rb") as file:
            file.seek(self._read)
            if news := file.read():
                self._since, self._read = time.monotonic(), file.tell()
                self._seconds = max([self._seconds, *map(float, news.split())])
        return time.monotonic() >= self._since + self._seconds


def _end(targets: list[int], grace: _Grace) -> list[int]:
    """Returns those that are still there."""
    alive = [t for t in targets if _signal(t, signal.SIGTERM) and _signal(t, signal.SIGCONT)]
    while alive and not grace.is_over():
        time.sleep(_POLL_S)
        alive = [target for target in alive if _signal(target, 0)]
    return alive


def end_groups(leaders: Iterable[int], grace_s: float = GRACE_S, grace_file: str = "") -> None:
    """Each leader is asked first: a rank needs its data workers to finish its window."""
    leaders, grace = list(leaders), _Grace(grace_s, grace_file)
    for leader in leaders:
        _signal(-leader, signal.SIGCONT)
    _end(leaders, grace)
    for group in _end([-leader for leader in leaders], grace):
        _signal(group, signal.SIGKILL)


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        if line.startswith("+"):
            groups.add(int(line[1:]))
        else:
            groups.discard(int(line[1:]))
    end_groups(groups, grace_file=sys.argv[1])
    with contextlib.suppress(OSError):
        Path(sys.argv[1]).unlink()


if __name__ == "__main__":
    main()
