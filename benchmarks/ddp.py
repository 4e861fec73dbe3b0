"""The backend and `Group.exchange`, beside gloo.

`python -m benchmarks.ddp [KIND...]` runs the cases of some kinds, or by default all.
"""

import sys

from benchmarks.report import Table, ms
from benchmarks.stage import MIB, medians, staged

PROGRAM = [sys.executable, "-m", "benchmarks.ddp_rank"]
# The name, the kind, its rounds and bytes, and the target.
CASES = [
    ("DDP step", "ddp", 21, 0, 1),
    ("all_to_all, 16 MiB a rank", "all_to_all", 45, 16 * MIB, 1),
    ("all_to_all, 4 KiB a rank", "all_to_all", 300, 4096, 1),
    ("exchange, 16 MiB a rank", "exchange", 45, 16 * MIB, 1),
    ("exchange, 4 KiB a rank", "exchange", 300, 4096, 1),
    ("send and recv in two pairs, 1 KiB", "message", 900, 1024, 0.5),
    ("the same, there and back", "reply", 900, 1024, 0.5),
]


def main(kinds: list[str]) -> bool:
    cases = [case for case in CASES if case[1] in kinds or not kinds]
    with staged([4], [case[1:4] for case in cases], program=PROGRAM) as stage:
        reports = stage.reports()
    table = Table("1 host x 4 ranks", "flodl-py", "gloo", "Ratio", "Target")
    timings = zip(cases, medians(reports, "flodl"), medians(reports, "gloo"), strict=True)
    for (name, kind, *_, target), ours, gloo in timings:
        size = f", {reports[0]['parameters'] / 1e6:.1f}M parameters" if kind == "ddp" else ""
        cells = (ms(ours), ms(gloo), f"{gloo / ours:.2f}x gloo", f"{target}x")
        table.row(name + size, *cells, met=gloo / ours >= target)
    return table.missed


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - (known := {case[1] for case in CASES}):
        sys.exit(f"The kinds are {', '.join(sorted(known))}, not {', '.join(unknown)}.")
    sys.exit(main(sys.argv[1:]))
