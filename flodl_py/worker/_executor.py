"""Run checked calls on one device: placement of arguments, stream order and errors."""

from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor

from flodl_py.worker._arguments import KernelCall
from flodl_py.worker._errors import KernelError, as_kernel_error
from flodl_py.worker._streams import on_side_stream


class Executor:
    """Runs calls on `stream`. With none they run where torch would run them anyway."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        self.device = device
        self.stream = stream

    def run(self, call: KernelCall, non_blocking: bool = False) -> tuple[Tensor, ...]:
        """Return the call's outputs, which are complete unless `non_blocking`."""
        try:
            with as_kernel_error(call.name):
                self._enqueue(call)
        except BaseException:
            # Let what was queued finish, so that the caller can reuse its buffers.
            with suppress(KernelError):
                self.synchronize()
            raise
        if not non_blocking:
            self.synchronize(call.name)
        return tuple(call.outputs.values())

    def synchronize(self, name: str = "queued work") -> None:
        if self.stream is not None:
            with as_kernel_error(name):
                self.stream.synchronize()

    def _enqueue(self, call: KernelCall) -> None:
        reads, updates = call.reads.values(), call.updates.values()
        targets = [*updates, *call.outputs.values()]
        with (
            self._ordered_after_caller([*reads, *targets]),
            torch.profiler.record_function(f"flodl.{call.name}"),
            torch.inference_mode(),
            torch.autocast(self.device.type, enabled=False),
        ):
            # Copies are made on the stream too: an earlier call may still be writing the source.
            results = [self._local(tensor, load=True) for tensor in updates]
            results += [self._local(tensor, load=False) for tensor in call.outputs.values()]
            call.kernel(*(self._local(tensor, load=True) for tensor in reads), *results)
            for target, result in zip(targets, results, strict=True):
                if result is not target:
                    target.copy_(result)

    def _ordered_after_caller(self, tensors: list[Tensor]) -> AbstractContextManager[None]:
        if self.stream is None:
            return nullcontext()
        return on_side_stream(self.stream, [t for t in tensors if t.device == self.device])

    def _local(self, tensor: Tensor, load: bool) -> Tensor:
        """`tensor` if it is contiguous and on this device, else a stand-in that is."""
        if tensor.device == self.device and tensor.is_contiguous():
            return tensor
        stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        return stand_in.copy_(tensor) if load else stand_in
