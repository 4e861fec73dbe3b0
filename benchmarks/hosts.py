"""Many hosts, slow links and long paths, beside gloo's f32 mean.

`python -m benchmarks.hosts [PART...]` runs some parts, or by default all.
"""

import sys
from collections.abc import Mapping, Sequence
from functools import partial

from benchmarks.report import Table, ms
from benchmarks.stage import MIB, case, staged
from tests.harness.namespaces import Network, delay_works, namespaces_work

SHRINK = {"f32": 1.0, "int8": 33 / 128, "ternary": 9 / 128}


def link_limit_s(rates: Sequence[int], nbytes: float) -> float:
    """The least that any all-reduce needs, headers aside."""
    hosts = len(rates)
    return nbytes * 8e-6 * max(2 * (hosts - 1) / sum(rates), 1 / min(rates))


def compare(
    table: Table,
    name: str,
    rates: list[int],
    mib: int,
    targets: Mapping[str, float],
    *,
    ranks: int = 1,
    rounds: int = 6,
    round_trip_ms: int = 0,
    of_limit: bool = False,
) -> None:
    """`targets` are times gloo's speed for each wire, or with `of_limit` a share of the link's."""
    if not (delay_works() if round_trip_ms else namespaces_work()):
        table.row(name, "not run: needs root, iproute2 and, for delay, /dev/net/tun", *[""] * 5)
        return
    engines = ["flodl" if wire == "f32" else f"flodl {wire}" for wire in targets] + ["gloo"]
    cases = [case(engine, rounds, mib * MIB) for engine in engines]
    with (
        Network(len(rates), rates, round_trip_ms) as network,
        staged([ranks] * len(rates), cases, network=network) as stage,
    ):
        (*ours, gloo), (*sent, gloo_sent) = stage.medians(), stage.medians("sent")
    for (wire, target), seconds, nbytes in zip(targets.items(), ours, sent, strict=True):
        limit = link_limit_s(rates, mib * MIB * SHRINK[wire])
        ratio = (limit if of_limit else gloo) / seconds
        table.row(
            f"{name}, {mib} MiB, {wire}",
            f"{ms(seconds)}, {nbytes / MIB:.1f} MiB",
            f"{ms(gloo)}, {gloo_sent / MIB:.1f} MiB",
            ms(limit),
            f"{gloo / seconds:.2f}x",
            f"{limit / seconds:.0%}",
            f"{target:.0%} of the limit" if of_limit else f"{target}x gloo",
            met=ratio >= target,
        )


def loopback(table: Table) -> None:
    with staged([2, 2], [case(engine, 30, 64 * MIB) for engine in ("flodl", "gloo")]) as stage:
        ours, gloo = stage.medians()
    cells = (ms(ours), ms(gloo), "", f"{gloo / ours:.2f}x", "", "0.8x gloo")
    table.row("2 hosts x 2 ranks, loopback, 64 MiB, f32", *cells, met=gloo / ours >= 0.8)


def small_and_far(table: Table) -> None:
    name, round_trip_s = "2 hosts, 40 ms round trip, 1 KiB, f32", 0.04
    if not delay_works():
        table.row(name, "not run: needs root, iproute2 and /dev/net/tun", *[""] * 5)
        return
    cases = [case(engine, 30, 1024) for engine in ("flodl", "gloo")]
    with Network(2, [200] * 2, 40) as network, staged([1, 1], cases, network=network) as stage:
        ours, gloo = stage.medians()
    trips = f"{ours / round_trip_s:.2f} round trips"
    cells = (ms(ours), ms(gloo), ms(round_trip_s), f"{gloo / ours:.2f}x", trips, "at most 2.2")
    table.row(name, *cells, met=ours <= 2.2 * round_trip_s)


def scatter(table: Table) -> None:
    """Beside our own all_reduce. The ratio is rounded, since headers are counted too."""
    for hosts, ranks in ((2, 2), (4, 1)):
        name = f"{hosts} hosts x {ranks}, 200 Mbit/s, 16 MiB, reduce_scatter"
        if not namespaces_work():
            table.row(name, "not run: needs root and iproute2", *[""] * 5)
            continue
        cases = [case(engine, 6, 16 * MIB) for engine in ("flodl scatter", "flodl")]
        with (
            Network(hosts, [200] * hosts) as network,
            staged([ranks] * hosts, cases, network=network) as stage,
        ):
            (ours, whole), (sent, whole_sent) = stage.medians(), stage.medians("sent")
        figures = f"{ms(ours)}, {sent / MIB:.2f} MiB; whole {ms(whole)}, {whole_sent / MIB:.2f} MiB"
        share = f"{sent / whole_sent:.3f} of the bytes"
        table.row(name, figures, "", "", "", share, "half", met=round(sent / whole_sent, 2) <= 0.5)


PARTS = {
    "four": partial(
        compare,
        name="4 hosts x 1 rank, 200 Mbit/s",
        rates=[200] * 4,
        mib=16,
        targets={"f32": 0.95, "int8": 3, "ternary": 5},
    ),
    "pairs": partial(
        compare,
        name="4 hosts x 2 ranks, 200 Mbit/s",
        rates=[200] * 4,
        mib=16,
        targets={"f32": 1.1},
        ranks=2,
    ),
    "eight": partial(
        compare,
        name="8 hosts, 50 Mbit/s",
        rates=[50] * 8,
        mib=4,
        targets={"f32": 1 / 1.2},
        of_limit=True,
    ),
    "uneven": partial(
        compare,
        name="4 hosts, one at 20 Mbit/s and three at 200",
        rates=[200, 200, 200, 20],
        mib=4,
        targets={"f32": 1.3},
        rounds=3,
    ),
    "far": partial(
        compare,
        name="2 hosts, 200 Mbit/s, 100 ms round trip",
        rates=[200] * 2,
        mib=64,
        targets={"f32": 0.8},
        round_trip_ms=100,
        of_limit=True,
    ),
    "small": small_and_far,
    "scatter": scatter,
    "loopback": loopback,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"The parts are {', '.join(PARTS)}, not {', '.join(unknown)}.")
    results = Table("Case", "flodl-py", "gloo f32", "Link limit", "Of gloo", "Of limit", "Target")
    for part in sys.argv[1:] or PARTS:
        PARTS[part](results)
    sys.exit(results.missed)
