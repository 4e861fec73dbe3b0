"""The device that a rank's checks run on: a GPU, or the CPU with a stand-in for a GPU's queue."""

import time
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

    def is_busy(self):
        return not torch.cuda.current_stream().query()

    def wait(self):
        torch.cuda.synchronize()


class FakeGpu:
    """Tensors are on the CPU. Only `occupy` queues work, which CUDA's events then wait behind."""

    name = "cpu"

    def __init__(self):
        self._free_at = 0.0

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

    def is_busy(self):
        return time.monotonic() < self._free_at

    def wait(self):
        while self.is_busy():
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
