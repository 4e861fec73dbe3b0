"""Peak memory of each role beyond the user's tensors, the interpreter included.

Shared pages count once, against the relay that made them, even if only its ranks touch them. The
daemons' figure is otherwise the kernel's high-water mark. A rank's pages are sampled every 2 ms.
"""

import contextlib
import sys
import time
from pathlib import Path

from benchmarks.report import Table
from benchmarks.stage import MIB, case, staged

ALLOWANCE_MIB = 128


def status_mib(pid: int, field: str) -> float:
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith(f"{field}:"):
            return int(line.split()[1]) / 1024
    raise ProcessLookupError(pid)


def _private_mib(pid: int) -> float:
    return status_mib(pid, "RssAnon") + status_mib(pid, "RssFile")


def peaks_mib(ranks_on: list[int], payload_mib: int, transport: str) -> tuple[float, float, float]:
    with staged(ranks_on, [case("flodl", 3, payload_mib * MIB)], transport=transport) as stage:
        rank_peak = shared_peak = 0.0
        while running := [rank for rank in stage.ranks if rank.popen.poll() is None]:
            for rank in running:
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                    rank_peak = max(rank_peak, _private_mib(rank.pid) - payload_mib)
                    shared_peak = max(shared_peak, status_mib(rank.pid, "RssShmem"))
            time.sleep(0.002)
        stage.medians()  # fails unless every rank checked its results
        relay_peak = max(
            max(status_mib(relay.pid, "VmHWM"), _private_mib(relay.pid) + shared_peak)
            for relay in stage.relays
        )
        return rank_peak, relay_peak, status_mib(stage.controller.pid, "VmHWM")


if __name__ == "__main__":
    table = Table("Case", "Rank (limit)", "Relay (limit)", "Controller (limit)")
    for ranks_on, payload_mib, transport in (
        ([4], 640, "auto"),
        ([4], 640, "socket"),
        ([2, 2], 640, "auto"),
        ([1] * 16, 128, "auto"),
    ):
        peaks = peaks_mib(ranks_on, payload_mib, transport)
        limits = [copies * payload_mib + ALLOWANCE_MIB for copies in (1, 2, 2)]
        pairs = list(zip(peaks, limits, strict=True))
        name = f"{len(ranks_on)} x {ranks_on[0]} ranks, {payload_mib} MiB"
        table.row(
            name + (", socket" if transport == "socket" else ""),
            *(f"{peak:.0f} MiB ({limit})" for peak, limit in pairs),
            met=all(peak <= limit for peak, limit in pairs),
        )
    sys.exit(table.missed)
