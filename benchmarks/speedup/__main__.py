"""`python -m benchmarks.speedup [PART ...] [WORKLOAD ...]`, and by default all of each."""

import sys

from benchmarks.speedup import guard_tables, tables
from benchmarks.speedup.processes import on_processes
from benchmarks.speedup.workloads import WORKLOADS

PARTS = {
    "rates": tables.rates,
    "table": tables.speedups,
    "hard": tables.hard_cases,
    "default": tables.default_policy,
    "momentum": tables.outer_momentum,
    "wrong": guard_tables.wrong_ranks,
    "healthy": guard_tables.healthy_ranks,
    "processes": on_processes,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {*PARTS, *WORKLOADS}:
        sys.exit(f"Choose from {', '.join([*PARTS, *WORKLOADS])}, not {', '.join(unknown)}.")
    parts, workloads = (
        [name for name in names if name in sys.argv[1:]] or list(names)
        for names in (PARTS, WORKLOADS)
    )
    sys.exit(max(PARTS[part](workloads) for part in parts))
