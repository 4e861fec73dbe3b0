"""A device runs behind the script, so only it can tell how long its work takes."""

from collections.abc import Iterable

import torch
import xxhash


def devices_of(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """Those that work is queued on, in the order of their first tensors."""
    return list(dict.fromkeys(x.device for x in tensors if x.is_cuda or x.is_mps))


def mark(device: torch.device) -> torch.cuda.Event:
    """The CUDA device notes the time when it has done all that is queued so far."""
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(device))
    return event


def seconds_between(start: torch.cuda.Event, end: torch.cuda.Event) -> float | None:
    """None while the device has yet to come to the end. It never waits."""
    return start.elapsed_time(end) / 1e3 if end.query() else None  # type: ignore[no-untyped-call]


def wait_for(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    else:
        torch.cuda.current_stream(device).synchronize()


def identity(device: torch.device) -> int:
    """Of a CUDA device: the same in all processes that use it, whatever their index for it."""
    return xxhash.xxh32_intdigest(str(torch.cuda.get_device_properties(device).uuid).encode())
