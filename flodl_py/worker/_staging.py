"""Brings torch tensors into host memory for a round, and takes the result back to them."""

from collections.abc import Hashable, Mapping, Sequence
from weakref import WeakValueDictionary

import torch

from flodl_py._base.logs import get_logger
from flodl_py._base.memory import available_bytes
from flodl_py._base.variables import variable
from flodl_py._reduce.dtypes import BY_NAME, Array, DType
from flodl_py.errors import ConfigError
from flodl_py.worker._streams import device_stream, on_side_stream

_ALIGNMENT = 64
# Locked pages push others into swap. Six copies a rank leave room for the staging itself, the
# three that a training window touches every time, and two for the runtime.
_HEADROOM_FACTOR = 6

_DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): dtype for name, dtype in BY_NAME.items()}
_TORCH_DTYPES = {dtype: torch_dtype for torch_dtype, dtype in _DTYPES.items()}
# numpy lacks these, so their bits cross as integers of the same width.
_CARRIERS = {
    torch.bfloat16: torch.int16,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
}

_pinned: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()  # of every `Staging`


def pinned_bytes(nbytes: int) -> int:
    """What a pinned buffer of this size takes, since torch rounds it up to a power of two."""
    return nbytes and 1 << (nbytes - 1).bit_length()


def _pinned_so_far() -> int:
    buffers = (reference() for reference in _pinned.valuerefs())  # a copy, so safe among threads
    return sum(len(buffer) for buffer in buffers if buffer is not None)


def pinning_is_affordable(staging_bytes: int, local_ranks: int, available: int) -> bool:
    """Each rank budgets for its whole host, since all of them read `available` at once."""
    return available > staging_bytes * max(local_ranks, 1) * _HEADROOM_FACTOR


def as_array(tensor: torch.Tensor) -> Array:
    """A numpy view of a CPU tensor."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if (carrier := _CARRIERS.get(tensor.dtype)) is None:
        return tensor.numpy()
    return tensor.view(carrier).numpy().view(_DTYPES[tensor.dtype])


def as_tensor(array: Array) -> torch.Tensor:
    """A view of the array, of its dtype."""
    dtype = _TORCH_DTYPES[array.dtype]
    if (carrier := _CARRIERS.get(dtype)) is None:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_DTYPES[carrier])).view(dtype)


def check_tensor(index: int, tensor: torch.Tensor, *, in_place: bool) -> None:
    if tensor.dtype not in _DTYPES:
        raise ConfigError(f"Tensor {index} has dtype {tensor.dtype}, which a round cannot carry.")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        raise ConfigError(f"Tensor {index} must be dense and hold data. Try .to_dense().")
    if in_place and not tensor.is_contiguous():
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        if any(size > 1 and not stride for size, stride in sizes):
            raise ConfigError(f"Tensor {index} is expanded, so it cannot be written. Use .clone().")


def _needs_staging(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu or tensor.is_conj() or tensor.is_neg()


class Staging:
    """Host buffers that are reused between rounds, and pinned where the machine can afford it."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._uploads: list[torch.cuda.Event] = []
        self._available = available_bytes()  # as of now, before the run's own memory has grown
        self._noticed = False

    def checked_arrays(
        self, tensors: Mapping[int, torch.Tensor], *, fetch: bool, in_place: bool
    ) -> list[Array]:
        """`arrays`, of tensors that errors name by these keys."""
        for index, tensor in tensors.items():
            check_tensor(index, tensor, in_place=in_place)
        return self.arrays(list(tensors.values()), fetch=fetch)

    def arrays(self, tensors: Sequence[torch.Tensor], *, fetch: bool) -> list[Array]:
        """Each tensor in host memory: itself if it is there, else a place in the staging.

        The staging holds the tensors' values only if `fetch`, and is good until the next call.
        """
        if not any(map(_needs_staging, tensors)):
            return list(map(as_array, tensors))
        places = self._places(tensors)
        if fetch:
            for event in copy_all([(place, tensors[i]) for i, place in places.items()]):
                event.synchronize()
        return [as_array(places.get(index, tensor)) for index, tensor in enumerate(tensors)]

    def write_back(self, tensors: Sequence[torch.Tensor]) -> None:
        """After the arrays of `tensors` were written. Uploads go on while the caller does."""
        if "round" in self._buffers and (places := self._places(tensors)):
            self._uploads = copy_all([(tensors[i], place) for i, place in places.items()])
        torch.autograd.graph.increment_version(tensors)  # autograd cannot see numpy's writes

    def slot(self, key: Hashable, nbytes: int) -> torch.Tensor:
        """`nbytes` of host memory: the same as at the last call with this key, if that fits."""
        while self._uploads:
            self._uploads.pop().synchronize()  # they still read the staging
        if key not in self._buffers or len(self._buffers[key]) < nbytes:
            self._buffers.pop(key, None)
            with torch.inference_mode(False):  # or it could not be written outside that mode
                self._buffers[key] = self._allocate(nbytes)
        return self._buffers[key][:nbytes]

    def _places(self, tensors: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        offsets, nbytes = {}, 0
        for index, tensor in enumerate(tensors):
            if _needs_staging(tensor):
                offsets[index] = nbytes
                nbytes += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        if not offsets:
            return {}
        buffer = self.slot("round", nbytes)
        raw = {i: buffer[start : start + tensors[i].nbytes] for i, start in offsets.items()}
        return {i: raw[i].view(tensors[i].dtype).view(tensors[i].shape) for i in raw}

    def _allocate(self, nbytes: int) -> torch.Tensor:
        if torch.cuda.is_available():  # an MPS device shares the host's memory, and needs no pin
            size = pinned_bytes(nbytes)
            total = size + _pinned_so_far()
            ranks = int(text) if (text := variable("LOCAL_WORLD_SIZE")).isdecimal() else 1
            why = f"{self._available} bytes of memory are too few to lock {total} of them a rank"
            if pinning_is_affordable(total, ranks, self._available):
                try:
                    buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
                    return _pinned.setdefault(id(buffer), buffer)
                except RuntimeError as error:
                    why = str(error).partition("\n")[0]  # a C++ backtrace follows
            if not self._noticed:
                self._noticed = True
                get_logger("worker").warning("staging is pageable, so device copies block", why=why)
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.cuda.Event]:
    """Copy each (target, source). CUDA copies are only queued, and end with these events."""
    queued: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    events, uses_mps = [], False
    with torch.inference_mode():
        for target, source in pairs:
            if target.is_cuda or source.is_cuda:
                device = target.device if target.is_cuda else source.device
                queued.setdefault(device, []).append((target, source))
            elif (target.is_mps or source.is_mps) and _are_alike(target, source):
                target.copy_(source, non_blocking=True)
                uses_mps = True
            else:
                target.copy_(source)
        for device, copies in queued.items():
            stream = device_stream(device)
            with on_side_stream(stream, (t for pair in copies for t in pair if t.is_cuda)):
                for target, source in copies:
                    target.copy_(source, non_blocking=True)
            events.append(stream.record_event())
            torch.cuda.current_stream(device).wait_event(events[-1])
    if uses_mps:  # it has one stream, so there is nothing to overlap with
        torch.mps.synchronize()
    return events


def _are_alike(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Any other copy goes through a temporary, which torch may free before MPS has read it."""
    return target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous()
