"""An in-place f32 mean with authentication on, beside gloo and Open MPI.

`python -m benchmarks.averaging [host] [socket] [link]` runs some parts, or by default all.
"""

import json
import os
import shutil
import sys
from importlib.util import find_spec

from benchmarks.floor import floor_seconds
from benchmarks.report import Table, ms
from benchmarks.stage import LONGEST_S, MIB, RANK, case, medians, staged
from tests.harness.namespaces import Network, namespaces_work
from tests.harness.processes import Process


def gpt2_shapes(width: int = 236, blocks: int = 25) -> list[list[int]]:
    """GPT-2's blocks, 12 tensors each, at the width that makes 300 of them 64 MiB."""
    norm = [[width], [width]]
    attention = [[width, 3 * width], [3 * width], [width, width], [width]]
    mlp = [[width, 4 * width], [4 * width], [4 * width, width], [width]]
    return (norm + attention + norm + mlp) * blocks


def open_mpi() -> list[str]:
    """Its time for 64 MiB and for 1 KiB."""
    if not (shutil.which("mpirun") and find_spec("mpi4py")):
        return ["not installed"] * 2
    flags = "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca btl self,vader -n 4"
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    cases = json.dumps([case("mpi", 15, 64 * MIB), case("mpi", 300, 1024)])
    process = Process(["mpirun", *as_root, *flags.split(), *RANK, cases], {"OMP_NUM_THREADS": "1"})
    process.wait_for("timed", count=4, seconds=LONGEST_S)
    process.wait()
    return [ms(seconds) for seconds in medians(process.events("timed"))]


def one_host(table: Table) -> None:
    cases = [
        *(case(engine, 30, 64 * MIB) for engine in ("flodl", "gloo")),
        *(case(engine, 300, 1024) for engine in ("flodl", "gloo")),
        case("flodl", 30, shapes=gpt2_shapes()),
        case("flodl", 6, 640 * MIB),
    ]
    with staged([4], cases) as stage:
        large, gloo_large, small, gloo_small, many, huge = stage.medians()
    mpi_large, mpi_small = open_mpi()
    for size, ours, gloo, mpi, target in (
        ("64 MiB", large, gloo_large, mpi_large, 3),
        ("1 KiB", small, gloo_small, mpi_small, 10),
    ):
        cells = (ms(ours), f"gloo {ms(gloo)}, Open MPI {mpi}", f"{gloo / ours:.2f}x gloo")
        table.row(f"1 host x 4 ranks, {size}", *cells, f"{target}x", met=gloo / ours >= target)
    for name, ours, limit in (("64 MiB in 300 tensors", many, 1.15), ("640 MiB", huge, 12)):
        cells = (ms(ours), f"one 64 MiB tensor {ms(large)}", f"{ours / large:.2f}x the time")
        table.row(f"the same, {name}", *cells, f"at most {limit}x", met=ours / large <= limit)


def socket_transport(table: Table) -> None:
    with staged([4], [case("flodl", 9, 64 * MIB)], transport="socket") as stage:
        (ours,) = stage.medians()
    floor = floor_seconds(4, 64 * MIB, 9)
    cells = (ms(ours), f"tags and copies alone {ms(floor)}", f"{ours / floor:.2f}x the time")
    table.row("1 host x 4 ranks, 64 MiB, socket", *cells, "at most 1.5x", met=ours / floor <= 1.5)


def gigabit_link(table: Table) -> None:
    name = "2 hosts x 2 ranks, 1 Gbit/s, 64 MiB"
    if not namespaces_work():
        table.row(name, "not run: needs root and iproute2", "", "", "")
        return
    cases = [case(engine, 9, 64 * MIB) for engine in ("flodl", "gloo", "flodl bf16", "gloo bf16")]
    with Network(2, mbit_per_s=1000) as network, staged([2, 2], cases, network=network) as stage:
        f32, gloo, bf16, gloo_bf16 = stage.medians()
    peers = f"gloo {ms(gloo)}, link limit {ms(64 * MIB * 8 / 1e9)}"
    table.row(name, ms(f32), peers, f"{gloo / f32:.2f}x gloo", "1.2x", met=gloo / f32 >= 1.2)
    cells = (ms(bf16), f"gloo on bf16 tensors {ms(gloo_bf16)}", f"{gloo / bf16:.2f}x gloo's f32")
    table.row("the same, bf16 wire", *cells, "2x", met=gloo / bf16 >= 2)


PARTS = {"host": one_host, "socket": socket_transport, "link": gigabit_link}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"The parts are {', '.join(PARTS)}, not {', '.join(unknown)}.")
    results = Table("Case", "flodl-py", "Beside it", "Ratio", "Target")
    for part in sys.argv[1:] or PARTS:
        PARTS[part](results)
    sys.exit(results.missed)
