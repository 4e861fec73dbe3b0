"""SIGTERM asks a training rank to finish its window and leave. A later one ends it at once."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from flodl_py._base.deadlines import SAME_SIGNAL_S
from flodl_py._base.system import IS_LINUX
from flodl_py._base.variables import integer
from flodl_py._localsgd.actions import Interrupted
from flodl_py.errors import ConfigError

_MAX_STATUS = 255


def sigterm_status() -> int:
    """Of a rank that SIGTERM has ended in good order. To a Kubernetes Job, 0 would mean done."""
    status = integer("FLODL_SIGTERM_STATUS") or 0
    if not 0 <= status <= _MAX_STATUS:
        raise ConfigError(f"FLODL_SIGTERM_STATUS must be from 0 to {_MAX_STATUS}, but is {status}.")
    return status


class Sigterm:
    def __init__(self) -> None:
        self._status = sigterm_status()
        self.has_come = False
        self._came_at = 0.0
        self._interrupts = False

    def exit(self, status: int) -> SystemExit:
        """For a rank that leaves a run which has not finished."""
        return SystemExit(status or (self._status if self.has_come else 0))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        pid, before = os.getpid(), signal.getsignal(signal.SIGTERM)

        def handle(number: int, frame: FrameType | None) -> None:
            if not self.has_come:  # first, since the script's own handler may raise
                self.has_come, self._came_at = True, time.monotonic()
            is_repeated = time.monotonic() - self._came_at > SAME_SIGNAL_S
            if callable(before):
                before(number, frame)
            elif is_repeated or os.getpid() != pid:  # a forked child has no window to finish
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            if self._interrupts:
                raise Interrupted

        def may_install() -> bool:
            return before is not None and threading.current_thread() is threading.main_thread()

        if may_install():
            signal.signal(signal.SIGTERM, handle)
        try:
            yield
        finally:
            if may_install() and signal.getsignal(signal.SIGTERM) is handle:
                signal.signal(signal.SIGTERM, before)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """Inside, there is no window to finish."""
        self._interrupts = True
        try:
            if self.has_come:
                raise Interrupted
            yield
        finally:
            self._interrupts = False


def start_data_worker(theirs: Callable[[int], object] | None, number: int) -> None:
    """systemd and Slurm signal every process, but a rank needs its workers to finish its window."""
    parent = getattr(multiprocessing.parent_process(), "pid", None)

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    if IS_LINUX:  # macOS cannot name a signal's sender, and has neither of those supervisors
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=obey_only_the_parent, daemon=True).start()
    if theirs:
        theirs(number)
