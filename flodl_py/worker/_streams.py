"""One side stream per CUDA device, shared by kernels and staging copies."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")

_streams: dict[int, torch.cuda.Stream] = {}
_streams_lock = threading.Lock()


def device_stream(device: torch.device) -> torch.cuda.Stream:
    """The side stream of a CUDA device. A bare `cuda` means the current device."""
    index = torch.cuda.current_device() if device.index is None else device.index
    with _streams_lock:
        if index not in _streams:
            _streams[index] = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]
        return _streams[index]


@contextmanager
def on_side_stream(stream: torch.cuda.Stream, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Queue the body on `stream`, behind all that the caller's current stream holds so far.

    `tensors` are the device tensors that the body uses but did not allocate. The caller may drop
    them at once: their memory is not reused until `stream` is past the body.
    """
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    for tensor in tensors:
        tensor.record_stream(stream)
    with _made_current(stream):
        yield


@contextmanager
def _made_current(stream: torch.cuda.Stream) -> Iterator[None]:
    # On its own, `torch.cuda.stream` leaves by selecting the previous device, which creates a
    # context there: every rank of a host would hold memory on GPU 0. The device guard does not.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def on_callers_streams(call: Callable[[], T], tensors: Iterable[object]) -> Callable[[], T]:
    """`call`, for another thread to run as if on this thread's current streams."""
    devices = {t.device for t in tensors if isinstance(t, torch.Tensor) and t.is_cuda}
    streams = [torch.cuda.current_stream(device) for device in devices]

    def run() -> T:
        with ExitStack() as stack:
            for stream in streams:
                stack.enter_context(_made_current(stream))
            return call()

    return run
