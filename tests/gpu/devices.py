"""The device that a rank's checks run on: a GPU, or the CPU with a stand-in for a GPU's queue."""

import contextlib
import time
import warnings
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch

from flodl_py.worker import _timing


class Gpu:
    name = "cuda"

    def occupy(self, seconds):
        """Queues work that takes so long, and returns at once."""
        torch.cuda._sleep(int(seconds * self._cycles_per_s()))

    @staticmethod
    @cache
    def _cycles_per_s(cycles=20_000_000):
        def seconds():
            torch.cuda.synchronize()
            began = time.perf_counter()
            torch.cuda._sleep(cycles)
            torch.cuda.synchronize()
            return time.perf_counter() - began

        return cycles / min(seconds() for _ in range(10))

    @contextlib.contextmanager
    def counting_waits(self):
        """Gives a function for the number so far."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield lambda: sum("synchronizing CUDA" in str(each.message) for each in caught)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    def wait(self):
        torch.cuda.synchronize()


class FakeGpu:
    """Tensors are on the CPU. Only `occupy` queues work, which CUDA's events then wait behind."""

    name = "cpu"

    def __init__(self):
        self._free_at = 0.0
        self._waits = 0

    def install(self):
        """For the rest of this process."""
        stream = SimpleNamespace(synchronize=self.wait, done_at=self._done_at)
        mock.patch.object(_timing, "devices_of", lambda _: [torch.device("cuda", 0)]).start()
        cuda = SimpleNamespace(
            Event=_FakeEvent,
            current_stream=lambda device: stream,
            get_device_properties=lambda device: SimpleNamespace(uuid="the only one"),
        )
        mock.patch.object(_timing, "torch", SimpleNamespace(cuda=cuda)).start()
        return self

    def occupy(self, seconds):
        self._free_at = self._done_at() + seconds

    def counting_waits(self):
        """Not those of `.item()` and its like, which only a GPU can show."""
        return contextlib.nullcontext(lambda: self._waits)

    def wait(self):
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("operation not permitted when stream is capturing")
        self._waits += 1
        while time.monotonic() < self._free_at:
            time.sleep(max(self._free_at - time.monotonic(), 0))

    def _done_at(self):
        return max(self._free_at, time.monotonic())


class _FakeEvent:
    def __init__(self, *, enable_timing):
        assert enable_timing

    def record(self, stream):
        self._at = stream.done_at()

    def query(self):
        return time.monotonic() >= self._at

    def elapsed_time(self, end):
        assert self.query() and end.query(), "CUDA raises for an event that is not complete"
        return (end._at - self._at) * 1e3


def open_device(name):
    return Gpu() if name == "cuda" else FakeGpu().install()
