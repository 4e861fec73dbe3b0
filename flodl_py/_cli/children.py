"""Child processes that never outlive the launcher, and neither do their own children."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from flodl_py._cli import reaper
from flodl_py._cli.output import forward

_DRAIN_S = 1.0  # when asked to stop, for whoever reads our output
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _in_thread(call: Callable[[], object]) -> asyncio.Event:
    """A thread each, because a shared pool would be used up by children that run for days."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def run() -> None:
        try:
            call()
        finally:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set)

    threading.Thread(target=run, daemon=True).start()
    return done


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A child inherits the mask, so it is covered from its first instruction."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Children:
    """Slurm and systemd signal every process at once, but ranks need their relay to save.

    So a child that `outlasts` the others hears no signal. Its input is a pipe that the launcher
    and the others hold open, and it should end when that closes.
    """

    def __init__(self) -> None:
        descriptor, self.grace_file = tempfile.mkstemp(prefix="flodl-")  # the reaper removes it
        os.close(descriptor)
        self._lifeline, held = os.pipe()
        self._held = os.fdopen(held, "wb")
        with _stop_signals_blocked():
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", reaper.__file__, self.grace_file],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )

    async def run(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        stop: asyncio.Event,
        *,
        prefix: str | None = None,
        on_error_line: Callable[[bytes], None] | None = None,
        descriptors: Sequence[int] = (),
        grace_s: float | None = None,
        outlasts: bool = False,
    ) -> int:
        """Run Python until it exits or `stop` is set, then end its whole process group."""
        pipe = None if prefix is None else subprocess.PIPE
        with _stop_signals_blocked() if outlasts else contextlib.nullcontext():
            process = subprocess.Popen(  # noqa: ASYNC220 (it returns once the child has started)
                [sys.executable, *arguments],
                env=environment,
                stdin=self._lifeline if outlasts else subprocess.DEVNULL,
                stdout=pipe,
                stderr=pipe,
                pass_fds=descriptors if outlasts else [*descriptors, self._held.fileno()],
                start_new_session=True,
            )
        self._tell_reaper(f"+{process.pid}")
        forwarded, ended = [], threading.Event()
        if prefix is not None:
            out, err, label = process.stdout, process.stderr, prefix.encode()
            assert out and err
            forwarded = [
                _in_thread(lambda: forward(out, sys.stdout.fileno(), label, ended)),
                _in_thread(lambda: forward(err, sys.stderr.fileno(), label, ended, on_error_line)),
            ]
        exited = _in_thread(process.wait)
        waits = [asyncio.create_task(event.wait()) for event in (exited, stop)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        grace_file = "" if grace_s or exited.is_set() else self.grace_file
        grace_s = grace_s if grace_s and not exited.is_set() else reaper.GRACE_S
        await _in_thread(partial(reaper.end_groups, [process.pid], grace_s, grace_file)).wait()
        await exited.wait()
        self._tell_reaper(f"-{process.pid}")
        ended.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_S if stop.is_set() else None):
                for done in forwarded:
                    await done.wait()
        return process.returncode

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())

    def release(self) -> None:
        """Once the others have ended, lets the child that outlasts them end."""
        self._held.close()

    @property
    def is_released(self) -> bool:
        return self._held.closed

    def close(self) -> None:
        self.release()
        os.close(self._lifeline)
        self._reaper.communicate()
