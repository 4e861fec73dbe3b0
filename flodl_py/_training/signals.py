"""SIGTERM asks a training rank to finish its window and leave. A second one ends it at once."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

SIGNALLED = "SIGTERM"


class Drain:
    def __init__(self) -> None:
        self.cause = ""
        self._at_once = False

    @property
    def asked(self) -> bool:
        return bool(self.cause)

    def ask(self, cause: str = "flodl drain or stop") -> None:
        self.cause = self.cause or cause

    def withdraw(self) -> None:
        """Forget a command, though not a signal, after which the process may soon be killed."""
        if self.cause != SIGNALLED:
            self.cause = ""

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        pid, before = os.getpid(), signal.getsignal(signal.SIGTERM)

        def handle(number: int, frame: FrameType | None) -> None:
            if callable(before):
                before(number, frame)
            elif (
                self.cause == SIGNALLED or os.getpid() != pid
            ):  # a forked child has no window to finish
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            self.cause = SIGNALLED
            if self._at_once:
                raise SystemExit(0)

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
    def at_once(self) -> Iterator[None]:
        """Inside, there is no window to finish."""
        self._at_once = True
        try:
            if self.asked:
                raise SystemExit(0)
            yield
        finally:
            self._at_once = False


def start_data_worker(theirs: Callable[[int], object] | None, number: int) -> None:
    """systemd and Slurm signal every process, but a rank needs its workers to finish its window."""
    parent = getattr(multiprocessing.parent_process(), "pid", None)

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=obey_only_the_parent, daemon=True).start()
    if theirs:
        theirs(number)
