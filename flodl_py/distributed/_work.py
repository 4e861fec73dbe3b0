"""The handle that `async_op=True`, `isend` and `irecv` return."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future, collect_all

from flodl_py.distributed._errors import for_torch, mistake, timed_out


class Work(dist.Work):
    def __init__(self, name: str, outputs: list[Tensor]) -> None:
        super().__init__()
        self.name = name
        self.source: int | None = None  # of a message that has arrived
        self.before_wait: Callable[[Work], None] | None = None
        self._outputs = outputs
        self._error: Exception | None = None
        self._ended = False
        self._announced = threading.Event()  # only once the future, if there is one, is done too
        self._lock = threading.Lock()
        self._trigger: Future[None] | None = None
        self._future: Future[list[Tensor]] | None = None

    def finish(self, error: Exception | None = None) -> None:
        """The future's callbacks run in here."""
        with self._lock:
            self._error = error and for_torch(error)
            self._ended, trigger = True, self._trigger
        if trigger is None:
            self._announced.set()
        else:
            trigger.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As in torch, a timeout of zero is none. One that runs out leaves the call running."""
        seconds = timeout.total_seconds() if timeout else None
        if self.before_wait:
            self.before_wait(self)
        if not self._announced.wait(seconds):
            raise for_torch(timed_out(self.name, seconds or 0))
        self._outputs_or_raise()
        return True

    def get_future(self) -> Future[list[Tensor]]:
        with self._lock:
            if self._future is None:
                # C++ callers, such as DDP, would take `set_exception` for a result. Only a
                # callback that raises fails a future for them too.
                self._trigger = Future()
                self._future = self._trigger.then(lambda _: self._outputs_or_raise())
                self._future.add_done_callback(lambda _: self._announced.set())
                if self._ended:
                    self._trigger.set_result(None)
            return self._future

    def is_completed(self) -> bool:
        return self._announced.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Any:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        if self.source is None:
            raise mistake(f"This {self.name} has no source rank: only a finished recv has one.")
        return self.source

    _source_rank = source_rank

    def _outputs_or_raise(self) -> list[Tensor]:
        if self._error:
            raise self._error
        return self._outputs


def all_of(works: list[Work]) -> Work:
    """It ends with the last of them, or with the first error."""
    whole = Work("coalesced calls", [tensor for work in works for tensor in work._outputs])

    def finish(_: object) -> None:
        whole.finish(next(filter(None, map(Work.exception, works)), None))

    futures: list[Future[Any]] = [work.get_future() for work in works]
    collect_all(futures).add_done_callback(finish)
    return whole
