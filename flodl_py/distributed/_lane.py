"""Runs the calls on one `Group` in the order in which they were made, each under its timeout."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from flodl_py._client.group import Group
from flodl_py.distributed._errors import timed_out
from flodl_py.distributed._watchdog import Watchdog
from flodl_py.distributed._work import Work
from flodl_py.errors import ConnectionLostError
from flodl_py.worker._streams import on_callers_streams


def for_any_thread(call: Callable[[], None], tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """`call`, free to write any tensor, and with its results on their devices when it returns."""
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}

    def run() -> None:
        with torch.inference_mode():
            call()
        for device in devices:  # whoever waits for the work may be on another stream
            torch.cuda.current_stream(device).synchronize()

    return on_callers_streams(run, tensors) if devices else run


def destroyed_error() -> ConnectionLostError:
    return ConnectionLostError("This process group has been destroyed.")


@dataclass
class Job:
    call: Callable[[], None]
    work: Work
    timeout_s: float


class Lane:
    def __init__(self, group: Group, watchdog: Watchdog) -> None:
        self.group = group
        self._watchdog = watchdog
        self._jobs: deque[Job] = deque()
        lock = threading.Lock()
        self._changed = threading.Condition(lock)  # for the lane's own thread
        self._idle = threading.Condition(lock)
        self._runner: threading.Thread | None = None  # which is in a job, or in its callbacks
        self._thread: threading.Thread | None = None
        self._closed_by: Exception | None = None

    def submit(self, job: Job, *, blocking: bool) -> None:
        """A `blocking` caller would only wait, so it runs the job itself if nothing is ahead."""
        caller = threading.current_thread()
        if self._runner is caller:
            # A future's callback, which may wait for this job, as PowerSGD's does. Going ahead of
            # the queue also gives the order of a rank whose future was done before `then`.
            self._run(job)
            return
        with self._changed:
            is_closed = self._closed_by is not None
            if not is_closed:
                if self._runner or self._jobs or not blocking:
                    self._enqueue(job)
                    return
                self._runner = caller
        if is_closed:
            job.work.finish(self._closed_by)
        else:
            self._take_turn(job)

    def drain(self, seconds: float) -> None:
        if self._runner is not threading.current_thread():
            with self._idle:
                self._idle.wait_for(lambda: not (self._runner or self._jobs), seconds)

    def close(self) -> None:
        """Whatever has not ended fails."""
        self._fail(destroyed_error())
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _enqueue(self, job: Job) -> None:
        job.work.before_wait = self._catch_up_to
        self._jobs.append(job)
        self._changed.notify_all()
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="flodl lane", daemon=True)
            self._thread.start()

    def _catch_up_to(self, work: Work) -> None:
        """A future's callback that waits for a queued job is itself what holds that job up."""
        while self._runner is threading.current_thread():
            with self._changed:
                if not any(job.work is work for job in self._jobs):
                    return
                job = self._jobs.popleft()
            self._run(job)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._runner if self._jobs else self._closed_by)
                if not self._jobs:
                    return
                self._runner, job = self._thread, self._jobs.popleft()
            self._take_turn(job)
            del job  # or its tensors would live until the next one

    def _take_turn(self, job: Job) -> None:
        try:
            self._run(job)
        finally:
            with self._changed:
                self._runner = None
                (self._changed if self._jobs else self._idle).notify_all()

    def _run(self, job: Job) -> None:
        error = self._closed_by
        if error is None:
            name, seconds = job.work.name, job.timeout_s
            alarm = self._watchdog.set(seconds, lambda: self._fail(timed_out(name, seconds)))
            try:
                job.call()
            except Exception as raised:
                error = self._closed_by or raised
            finally:
                self._watchdog.cancel(alarm)
        job.work.finish(error)

    def _fail(self, error: Exception) -> None:
        """An offer cannot be taken back, so the only way out of a round is to leave the group."""
        with self._changed:
            self._closed_by = self._closed_by or error
            self._changed.notify_all()
        self.group.close()
