"""Sees a rank's last save through after SIGTERM: its launcher waits for it, and it waits for no
controller that has gone.
"""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flodl_py._base.variables import variable
from flodl_py._localsgd.actions import TakeBatch
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.procedure import Action, Return
from flodl_py._training.checkpoint_client import CheckpointClient
from flodl_py._training.signals import Sigterm

_TICK_S = 0.25
_TO_EXIT_S = 3.0
_GROWTH = 1.25  # of the grace, before the launcher is told again
_LONGEST_S_A_VALUE = 1e-4  # for a sync and two checkpoints under Adam, at 2 Mbit/s


class StopGrace:
    """The launcher reads seconds from a file, and counts the most of them from the last write."""

    def __init__(
        self,
        local: LocalState,
        sigterm: Sigterm,
        checkpoints: CheckpointClient,
        hang_up: Callable[[], None],
    ) -> None:
        """`hang_up` makes a round that is under way fail."""
        self._local = local
        self._sigterm = sigterm
        self._checkpoints = checkpoints
        self._hang_up = hang_up
        self._file = variable("FLODL_GRACE_FILE")
        self._script_since: float | None = None  # None while the rank syncs or saves
        self._longest_s = 0.0  # for which the script or its loader has kept control

    def note(self, action: Action[Any] | Return) -> None:
        """Of all that the machine gives on the script's thread."""
        now = time.monotonic()
        if self._script_since is not None:
            self._longest_s = max(self._longest_s, now - self._script_since)
        self._script_since = now if isinstance(action, Return | TakeBatch) else None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        over = threading.Event()
        thread = threading.Thread(target=self._watch, args=[over], name="flodl-grace", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            # The collector may close a loop on any thread, and none runs once Python is ending.
            if not (sys.is_finalizing() or thread is threading.current_thread()):
                thread.join()

    @property
    def _grace_s(self) -> float:
        return _TO_EXIT_S + min(2 * self._longest_s, self._local.deadlines.patience_s)

    def _watch(self, over: threading.Event) -> None:
        told_s = _TO_EXIT_S
        # Ahead of the signal, whose handler does not run in the midst of a long operation.
        while not self._sigterm.has_come:
            if self._grace_s > _GROWTH * told_s:
                self._tell(told_s := self._grace_s)
            if over.wait(_TICK_S):
                return
        threading.Thread(target=self._watch_the_controller, args=[over], daemon=True).start()
        values = sum(math.prod(each.shape) for each in self._local.tensors.values())
        hung_at = time.monotonic() + self._local.deadlines.patience_s + _LONGEST_S_A_VALUE * values
        seen, is_over = None, False
        while not is_over and time.monotonic() < hung_at:
            is_over = over.wait(_TICK_S)
            if (since := self._script_since) is None or since != seen:
                self._tell(self._grace_s)
            seen = since

    def _watch_the_controller(self, over: threading.Event) -> None:
        """A round would wait minutes for it, and the rank be killed with its work unsaved."""
        heard_at = time.monotonic()
        while not over.wait(4 * _TICK_S):
            if self._checkpoints.controller_answers():
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > self._local.deadlines.grace_s and not over.is_set():
                self._hang_up()
                self._checkpoints.hang_up()

    def _tell(self, seconds: float) -> None:
        if Path(self._file).is_file():  # unless there is no launcher, or it has gone
            with contextlib.suppress(OSError), Path(self._file).open("a", encoding="ascii") as file:
                file.write(f"{seconds:.1f}\n")
