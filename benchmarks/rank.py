"""One rank of the averaging benchmark. It times the cases that it is given, and checks each result.

Every engine averages the same tensors in place, in the same process, taking turns so that noise
falls on all alike. Filling and checking lie outside the timed call, behind barriers.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import flodl_py

PATTERN = (np.arange(251 * 1024) % 251).astype(np.float32)
TURNS = 3


class Engine(NamedTuple):
    barrier: Callable[[], object]
    average: Callable[[list[Any]], object]
    tolerance: float = 0.0  # f32 holds these sums exactly
    by_norm: bool = False  # for a wire that rounds by the group, and not each value alone
    keeps_a_slice: bool = False


def flodl_engines() -> dict[str, Engine]:
    group = flodl_py.connect()

    def scatter(tensors: list[Any]) -> None:
        (tensor,) = tensors
        tensor.reshape(len(group.members), -1)[group.rank] = group.reduce_scatter(tensor) / len(
            group.members
        )

    return {
        "flodl scatter": Engine(group.barrier, scatter, keeps_a_slice=True),
        "flodl": Engine(group.barrier, group.average),
        "flodl bf16": Engine(group.barrier, lambda ts: group.average(ts, wire="bf16"), 2**-7),
        "flodl int8": Engine(group.barrier, lambda ts: group.average(ts, wire="int8"), 0.01, True),
        "flodl ternary": Engine(
            group.barrier, lambda ts: group.average(ts, wire="ternary"), 0.4, True
        ),
    }


def gloo_engines(rank: int, size: int) -> dict[str, Engine]:
    import torch.distributed as dist

    dist.init_process_group("gloo", os.environ["GLOO_STORE"], rank=rank, world_size=size)

    def average(tensors: list[Any]) -> None:
        for tensor in tensors:
            dist.all_reduce(tensor)
            tensor.div_(size)

    return {
        "gloo": Engine(dist.barrier, average),
        "gloo bf16": Engine(dist.barrier, average, 2**-6),
    }


def mpi_engines(size: int) -> dict[str, Engine]:
    from mpi4py import MPI

    def average(arrays: list[Any]) -> None:
        for array in arrays:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)
            array /= size

    return {"mpi": Engine(MPI.COMM_WORLD.Barrier, average)}


def allocate(shapes: list[list[int]], bf16: bool, with_torch: bool) -> tuple[list[Any], list[Any]]:
    """The tensors, and flat numpy views of them."""
    if not with_torch:
        arrays = [np.empty(shape, np.float32) for shape in shapes]
        return arrays, [array.reshape(-1) for array in arrays]
    import torch

    tensors = [torch.empty(s, dtype=torch.bfloat16 if bf16 else torch.float32) for s in shapes]
    dtype = ml_dtypes.bfloat16 if bf16 else np.float32
    return tensors, [t.view(-1).view(torch.uint8).numpy().view(dtype) for t in tensors]


def pieces(flats: list[Any]) -> Iterator[Any]:
    for flat in flats:
        for start in range(0, len(flat), len(PATTERN)):
            yield flat[start : start + len(PATTERN)]


def bytes_sent() -> int:
    """By this host, headers included. 0 outside the benchmark's namespaces."""
    if os.environ.get("GLOO_SOCKET_IFNAME") != "eth0":
        return 0
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def time_rounds(
    engine: Engine, tensors: list[Any], flats: list[Any], rank: int, size: int, rounds: int
) -> list[tuple[float, int]]:
    """The seconds and the bytes sent."""
    costs = []
    used = PATTERN[: max(map(len, flats))]
    for number in range(1 + rounds):  # the first warms up
        mine, mean = used * (rank + 1) + number, used * ((size + 1) / 2) + number
        for piece in pieces(flats):
            piece[:] = mine[: len(piece)]
        before = bytes_sent()
        engine.barrier()
        started = time.perf_counter()
        engine.average(tensors)
        seconds = time.perf_counter() - started
        engine.barrier()
        costs.append((seconds, bytes_sent() - before))
        if engine.keeps_a_slice:
            own = np.split(np.resize(mean, len(flats[0])), size)[rank]
            if not np.array_equal(np.split(flats[0], size)[rank], own):
                sys.exit(f"Round {number} gave a wrong slice.")
            continue
        for piece in pieces(flats):
            expected = mean[: len(piece)]
            measure = np.linalg.norm if engine.by_norm else np.abs
            error = measure(piece.astype(np.float32) - expected)
            if not (error <= engine.tolerance * measure(expected)).all():
                sys.exit(f"Round {number} gave a wrong mean.")
    return costs[1:]


def main() -> None:
    cases = json.loads(sys.argv[1])
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
    size = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["WORLD_SIZE"])
    names = {case["engine"].split()[0] for case in cases}
    engines = (
        (gloo_engines(rank, size) if "gloo" in names else {})
        | (flodl_engines() if "flodl" in names else {})
        | (mpi_engines(size) if "mpi" in names else {})
    )
    data = [allocate(c["shapes"], c["engine"] == "gloo bf16", "gloo" in names) for c in cases]
    costs: list[list[tuple[float, int]]] = [[] for _ in cases]
    turns = min(case.get("turns", TURNS) for case in cases)
    for _ in range(turns):
        for case, (tensors, flats), timed in zip(cases, data, costs, strict=True):
            rounds = math.ceil(case["rounds"] / turns)
            timed += time_rounds(engines[case["engine"]], tensors, flats, rank, size, rounds)
    seconds, sent = ([[cost[column] for cost in timed] for timed in costs] for column in (0, 1))
    report = {"event": "timed", "seconds": seconds, "sent": sent}
    if "mpi" in names:
        from mpi4py import MPI

        for theirs in MPI.COMM_WORLD.gather(report) or ():  # mpirun would mix the ranks' lines
            print(json.dumps(theirs), flush=True)
    else:
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
