"""Time and memory to load a one-eighth shard of a 1 GiB checkpoint, on either axis.

Run `python -m benchmarks.placement` from the repository root, on Linux. It needs 1 GiB of disk.

Two f32 checkpoints are written, one of 16 matrices and one of a single matrix, and stay in the page
cache. Every element has its own bit pattern, and each loader's result is compared with it.

Time runs from the path to arrays that own their memory, so opening the file counts. The peer is
safetensors' `get_slice`, through numpy and, where it is installed, torch; torch may return a view
of the mapped file, which is cloned so that it is read at all. The loaders take turns, and the
ratio is of our median to the faster peer's.

Memory is the peak resident size (VmHWM) of a fresh process that loads the shard once. It includes
the interpreter, numpy and any mapped pages of the file.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from flodl_py.placement import PlacementPlan, Shard, load

MIB = 1 << 20
CHECKPOINTS = ((16, 4096), (1, 16384))  # matrices and their side: 1 GiB of f32 either way
RANK, WORLD_SIZE = 3, 8
SHARD_MIB = 1024 // WORLD_SIZE
MAX_PEAK_MIB = SHARD_MIB + 128
MAX_TIME_RATIO = 1.0
REPEATS = 11

Loader = Callable[[Path, int], dict[str, Any]]


def load_with_flodl(path: Path, axis: int) -> dict[str, Any]:
    return load(path, PlacementPlan(RANK, WORLD_SIZE, default=Shard(axis, RANK, WORLD_SIZE)))


def slice_with_safetensors(path: Path, axis: int, framework: str) -> dict[str, Any]:
    with safe_open(path, framework) as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        return {name: s[shard_of(s.get_shape()[axis], axis)] for name, s in slices.items()}


def load_with_numpy_peer(path: Path, axis: int) -> dict[str, Any]:
    return slice_with_safetensors(path, axis, "numpy")


def load_with_torch_peer(path: Path, axis: int) -> dict[str, Any]:
    return {name: t.clone() for name, t in slice_with_safetensors(path, axis, "pt").items()}


LOADERS: dict[str, Loader] = {"flodl": load_with_flodl, "numpy": load_with_numpy_peer}
if importlib.util.find_spec("torch"):
    LOADERS["torch"] = load_with_torch_peer


def shard_of(side: int, axis: int) -> tuple[slice, ...]:
    width = side // WORLD_SIZE
    return (slice(None),) * axis + (slice(RANK * width, (RANK + 1) * width),)


def write_checkpoint(path: Path, count: int, side: int) -> dict[str, Any]:
    words = np.arange(count * side * side, dtype=np.uint32).reshape(count, side, side)
    tensors = {f"layers.{i}.weight": matrix.view(np.float32) for i, matrix in enumerate(words)}
    save_file(tensors, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())  # or the write-back competes with the timed loads
    return tensors


def check_results(path: Path, axis: int, tensors: dict[str, Any]) -> None:
    for label, loader in LOADERS.items():
        loaded = loader(path, axis)
        for name, tensor in tensors.items():
            expected = tensor[shard_of(len(tensor), axis)].view(np.uint32)
            if not np.array_equal(np.asarray(loaded[name]).view(np.uint32), expected):
                raise SystemExit(f"{label} loaded the wrong values for {name} on axis {axis}")


def median_ms(path: Path, axis: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {label: [] for label in LOADERS}
    for _ in range(REPEATS):
        for label, loader in LOADERS.items():
            start = time.perf_counter()
            loaded = loader(path, axis)
            samples[label].append(1000 * (time.perf_counter() - start))
            del loaded
    return {label: statistics.median(times) for label, times in samples.items()}


def peak_mib(label: str, path: Path, axis: int) -> float:
    command = [sys.executable, "-m", "benchmarks.placement", label, str(path), str(axis)]
    return int(subprocess.run(command, check=True, capture_output=True).stdout) / MIB


def print_own_peak_bytes(label: str, path: str, axis: str) -> None:
    LOADERS[label](Path(path), int(axis))
    # Not getrusage: its peak starts from that of the parent process.
    status = Path("/proc/self/status").read_text()
    print(1024 * int(status.partition("VmHWM:")[2].split()[0]))


def print_row(case: str, figure: str, detail: str, target: str, met: bool) -> None:
    print(f"| {case} | {figure} | {detail} | {target} | {'yes' if met else 'NO'} |", flush=True)


def measure(path: Path, case: str, axis: int) -> None:
    times = median_ms(path, axis)
    ours = times.pop("flodl")
    ratio = ours / min(times.values())
    peers = ", ".join(f"{ms:.0f} ms by {label}" for label, ms in times.items())
    figure = f"{ratio:.2f}x ({ours:.0f} ms)"
    print_row(f"{case}: time", figure, peers, f"<= {MAX_TIME_RATIO}x", ratio <= MAX_TIME_RATIO)

    peak, peer_peak = (peak_mib(label, path, axis) for label in ("flodl", "numpy"))
    figure, peer = f"{peak:.0f} MiB", f"{peer_peak:.0f} MiB by numpy"
    print_row(f"{case}: peak memory", figure, peer, f"< {MAX_PEAK_MIB} MiB", peak < MAX_PEAK_MIB)


def main() -> None:
    print(f"| {SHARD_MIB} MiB shard of 1 GiB | flodl | safetensors | target | met |")
    print("|---|---|---|---|---|")
    for count, side in CHECKPOINTS:
        with tempfile.TemporaryDirectory(prefix="flodl-placement-") as folder:
            path = Path(folder) / "model.safetensors"
            tensors = write_checkpoint(path, count, side)
            for axis in (0, 1):
                check_results(path, axis, tensors)
                measure(path, f"{count} of {side} x {side}, axis {axis}", axis)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_own_peak_bytes(*sys.argv[1:])
    else:
        main()
