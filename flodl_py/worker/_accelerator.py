"""The accelerator: one device, chosen by a policy, and the kernels that run on it."""

from typing import Literal, Self

import torch
from torch import Tensor

from flodl_py._base.logs import get_logger
from flodl_py.errors import ConfigError
from flodl_py.worker._arguments import Array, integer
from flodl_py.worker._capabilities import Capabilities, Fallback
from flodl_py.worker._errors import GpuUnavailableError, KernelError
from flodl_py.worker._executor import Executor
from flodl_py.worker._packing import pack_call, quantize_call
from flodl_py.worker._sat import best_call, extract_call
from flodl_py.worker._spiking import poisson_call, stdp_call
from flodl_py.worker._startup import start
from flodl_py.worker._ternary import product_call


class Accelerator:
    """Runs kernels on a CUDA device or, under `prefer_gpu`, on the CPU if none can be used.

    `device` is a CUDA index, by default LOCAL_RANK's, else the current one. Arguments are tensors
    on any device or numpy arrays, and new results are tensors on `self.device`. Every kernel takes:

    - `out`: a buffer for the result. If it is larger, its start is used and the rest untouched.
    - `non_blocking`: only queue the work. Leave its arguments and results to this accelerator's
      kernels until `synchronize()`.
    """

    def __init__(
        self,
        policy: Literal["prefer_gpu", "require_gpu"] = "prefer_gpu",
        *,
        device: int | None = None,
    ) -> None:
        if policy not in ("prefer_gpu", "require_gpu"):
            raise ConfigError(f'policy must be "prefer_gpu" or "require_gpu", got {policy!r}')
        index = None if device is None else integer("device", device, minimum=0)
        self._capabilities, self._executor = start(index)
        self._closed = False
        if fallback := self.fallback:
            if policy == "require_gpu":
                raise GpuUnavailableError(fallback.reason, fallback.detail)
            get_logger("worker").warning(
                "no usable GPU, so using the CPU",
                reason=fallback.reason.value,
                detail=fallback.detail,
            )

    @property
    def capabilities(self) -> Capabilities:
        return self._capabilities

    @property
    def backend(self) -> Literal["cuda", "cpu"]:
        return self._capabilities.backend

    @property
    def fallback(self) -> Fallback | None:
        """Why the backend is the CPU, or `None` on CUDA."""
        return self._capabilities.fallback

    @property
    def device(self) -> torch.device:
        return self._executor.device

    def stdp_update(
        self,
        weights: Array,
        pre_spikes: Array,
        post_spikes: Array,
        pre_traces: Array,
        post_traces: Array,
        dt_ms: float,
        *,
        non_blocking: bool = False,
    ) -> None:
        """Advance both traces by `dt_ms`, then `weights` [n_post, n_pre] by them, all in place."""
        call = stdp_call(weights, pre_spikes, post_spikes, pre_traces, post_traces, dt_ms)
        self._open().run(call, non_blocking)

    def poisson_encode(
        self, stimuli: Array, seed: int, *, out: Array | None = None, non_blocking: bool = False
    ) -> Tensor:
        """Spikes (uint8) that fire with probability `stimuli`, clamped to [0, 1]. NaN fires.

        Draws of neighbouring elements and seeds are correlated: do not use them for rounding.
        """
        return self._open().run(poisson_call(stimuli, seed, out, self.device), non_blocking)[0]

    def sat_best(
        self,
        assignment: Array,
        scores: Array,
        clauses: Array,
        *,
        out: tuple[Array | None, Array | None, Array | None] | None = None,
        non_blocking: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Which clauses each walker satisfies, the lowest score, and the first walker with it.

        A literal is `2 * variable + negated`. One that is out of range, such as -1, is ignored.
        """
        call = best_call(assignment, scores, clauses, out, self.device)
        flags, best_score, best_walker = self._open().run(call, non_blocking)
        return flags, best_score, best_walker

    def sat_extract(
        self,
        assignment: Array,
        best_walker: int | Array,
        *,
        out: Array | None = None,
        non_blocking: bool = False,
    ) -> Tensor:
        """A copy of one walker's assignment. A walker out of range means walker 0."""
        call = extract_call(assignment, best_walker, out, self.device)
        return self._open().run(call, non_blocking)[0]

    def pack_ternary(
        self, trits: Array, *, out: Array | None = None, non_blocking: bool = False
    ) -> Tensor:
        """`flodl_py.worker.pack_ternary` on this device. It waits for `trits`, to check them."""
        self.synchronize()
        return self._open().run(pack_call(trits, out, self.device), non_blocking)[0]

    def quantize_ternary(
        self,
        weights: Array,
        group_size: int = 128,
        *,
        out: tuple[Array | None, Array | None] | None = None,
        non_blocking: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """`flodl_py.worker.quantize_ternary` on this device. It waits for `weights`, too."""
        self.synchronize()
        call = quantize_call(weights, group_size, out, self.device)
        packed, scales = self._open().run(call, non_blocking)
        return packed, scales

    def ternary_gemv(
        self,
        packed: Array,
        scales: Array,
        x: Array,
        group_size: int = 128,
        *,
        skip_zeros: bool = False,
        out: Array | None = None,
        non_blocking: bool = False,
    ) -> Tensor:
        """Scaled ternary weights [M, K] times `x` [K].

        With `skip_zeros`, a zero trit adds nothing even where it meets NaN or infinity.
        """
        call = product_call(
            "ternary_gemv", packed, scales, x, group_size, skip_zeros, out, self.device
        )
        return self._open().run(call, non_blocking)[0]

    def ternary_gemm(
        self,
        packed: Array,
        scales: Array,
        b: Array,
        group_size: int = 128,
        *,
        skip_zeros: bool = False,
        out: Array | None = None,
        non_blocking: bool = False,
    ) -> Tensor:
        """Scaled ternary weights [M, K] times `b` [K, N]: `ternary_gemv` of every column."""
        call = product_call(
            "ternary_gemm", packed, scales, b, group_size, skip_zeros, out, self.device
        )
        return self._open().run(call, non_blocking)[0]

    def synchronize(self) -> None:
        """Wait for all queued work. Raises `KernelError` if any of it failed."""
        self._open().synchronize()

    def close(self) -> None:
        """Wait for queued work and refuse any more. A failure is logged, never raised."""
        if self._closed:
            return
        self._closed = True
        try:
            self._executor.synchronize()
        except KernelError as error:
            get_logger("worker").warning("failure while closing the accelerator", error=str(error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            # A block that ends well must not leave failed results behind in silence.
            if error_type is None and not self._closed:
                self.synchronize()
        finally:
            self.close()

    def __repr__(self) -> str:
        reason = f", fallback={self.fallback.reason}" if self.fallback else ""
        return f"<Accelerator on {self.device}{reason}{', closed' if self._closed else ''}>"

    def _open(self) -> Executor:
        if self._closed:
            raise ConfigError("this Accelerator is closed. Make a new one.")
        return self._executor
