"""Ternary products beside dense f32 ones: `python -m benchmarks.ternary`.

The weights are 4096 x 4096 normal values, quantised in groups of 128. The peer is `torch.mv` or
`torch.mm` on the same weights as a dense f32 matrix, on the same device and threads.

- Results are checked first, against an f64 product of weights that numpy unpacks.
- Time: the two sides take turns, in bursts so that each runs with its own data in cache, and the
  figure is the ratio of their medians. The ternary side is the whole public call, checks included.
- Scratch is the peak of torch's allocator during one call, result included. On the CPU it is read
  from the profiler's allocation events, which unlike the resident size also count reused pages.

Exits 1 if a result is wrong or a target is missed.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from flodl_py.worker import Accelerator, quantize_ternary

SIZE = 4096
GROUP_SIZE = 128
BURST = 3
MIB = 1 << 20

# Name, shape of the operand, turns, and the targets: time over dense, scratch in MiB.
CASES = [
    ("GEMV", (SIZE,), 40, 4.0, 16.0),
    ("GEMM, N = 256", (SIZE, 256), 8, 1.5, None),
]

Product = Callable[[], torch.Tensor]


def dense_weights(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    codes = (packed.numpy()[:, :, None] >> np.arange(0, 32, 2, dtype=np.uint32)) & 3
    trits = np.array([0, 1, -1, 0], dtype=np.float32)[codes.reshape(SIZE, SIZE)]
    return torch.from_numpy(trits) * scales.repeat_interleave(GROUP_SIZE, dim=1)


def share_of_tolerance(result: torch.Tensor, exact: torch.Tensor) -> float:
    """The worst error, where 1 is 1e-4 absolute plus 1e-5 relative."""
    return float(((result - exact).abs() / (1e-4 + 1e-5 * exact.abs())).max())


def median_ms(products: list[Product], turns: int, device: torch.device) -> list[float]:
    samples: list[list[float]] = [[] for _ in products]
    for _ in range(turns):
        for product, times in zip(products, samples, strict=True):
            for _ in range(BURST):
                start = time.perf_counter()
                product()
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                times.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(times) for times in samples]


def scratch_mib(product: Product, device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        product()
        return (torch.cuda.max_memory_allocated(device) - before) / MIB
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        product()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(int(event.nbytes()) for event in events)) / MIB


def measure(acc: Accelerator) -> list[tuple[str, float, str, float | None, str]]:
    """Rows of (what, figure, unit, target, note)."""
    torch.manual_seed(0)
    packed, scales = quantize_ternary(torch.randn(SIZE, SIZE), GROUP_SIZE)
    dense = dense_weights(packed, scales).to(acc.device)
    packed, scales = packed.to(acc.device), scales.to(acc.device)
    rows = []
    for name, shape, turns, max_ratio, max_scratch in CASES:
        kernel = acc.ternary_gemv if len(shape) == 1 else acc.ternary_gemm
        peer: Callable[..., torch.Tensor] = torch.mv if len(shape) == 1 else torch.mm
        operand = torch.randn(shape).to(acc.device)
        ours = partial(kernel, packed, scales, operand, GROUP_SIZE)
        theirs = partial(peer, dense, operand)
        exact = dense.double() @ operand.double()
        error, peer_error = share_of_tolerance(ours(), exact), share_of_tolerance(theirs(), exact)
        ours_ms, theirs_ms = median_ms([ours, theirs], turns, acc.device)
        times = f"{ours_ms:.2f} ms against {theirs_ms:.2f} ms"
        rows += [
            (f"{name}: worst error", error, " of tolerance", 1.0, f"dense: {peer_error:.2f}"),
            (f"{name}: time", ours_ms / theirs_ms, "x dense", max_ratio, times),
            (f"{name}: scratch", scratch_mib(ours, acc.device), " MiB", max_scratch, ""),
        ]
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description="Time ternary products beside dense ones.")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    torch.set_num_threads(parser.parse_args().threads)
    with Accelerator() as acc:
        rows = measure(acc)
    where = acc.capabilities.device_name if acc.backend == "cuda" else "CPU"
    print(
        f"{SIZE} x {SIZE}, {where}, {torch.get_num_threads()} threads, torch {torch.__version__}\n"
    )
    print("| Measure | Figure | Target | Met | Note |\n|---|---|---|---|---|")
    for what, figure, unit, target, note in rows:
        goal = "" if target is None else f"at most {target:g}{unit}"
        met = "" if target is None else "yes" if figure <= target else "NO"
        print(f"| {what} | {figure:.2f}{unit} | {goal} | {met} | {note} |")
    return int(not all(target is None or figure <= target for _, figure, _, target, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
