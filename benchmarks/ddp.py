"""A DDP step beside gloo, and `Group.exchange` beside gloo's all_to_all."""

import sys

from benchmarks.report import Table, ms
from benchmarks.stage import MIB, medians, staged

PROGRAM = [sys.executable, "-m", "benchmarks.ddp_rank"]
CASES = [
    ("DDP step", {"kind": "ddp", "rounds": 21}),
    ("exchange, 16 MiB a rank", {"kind": "exchange", "rounds": 21, "nbytes": 16 * MIB}),
    ("exchange, 4 KiB a rank", {"kind": "exchange", "rounds": 300, "nbytes": 4096}),
]


def main() -> bool:
    with staged([4], [case for _, case in CASES], program=PROGRAM) as stage:
        reports = stage.reports()
    table = Table("1 host x 4 ranks", "flodl-py", "gloo", "Ratio", "Target")
    timings = zip(CASES, medians(reports, "flodl"), medians(reports, "gloo"), strict=True)
    for (name, case), ours, gloo in timings:
        cells = (ms(ours), ms(gloo), f"{gloo / ours:.2f}x gloo")
        if case["kind"] == "ddp":
            size = f"{reports[0]['parameters'] / 1e6:.1f}M parameters"
            table.row(f"{name}, {size}", *cells, "1x", met=ours <= gloo)
        else:
            table.row(name, *cells, "")
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
