"""Shares an evaluation among the ranks that asked for one in the same window."""

from collections.abc import Mapping
from itertools import accumulate

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.connection import run_round
from flodl_py._localsgd.evaluation_part import Part, Span
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.report import WindowReport


def spans_of(reports: Mapping[int, WindowReport]) -> dict[int, Span]:
    """By speed, among the ranks that evaluate the same thing."""
    spans: dict[int, Span] = {}
    for key in {each.evaluates for each in reports.values()} - {0}:
        paces = {rank: x.profile.pace for rank, x in reports.items() if x.evaluates == key}
        speeds = [1 / pace if all(paces.values()) else 1.0 for pace in paces.values()]
        sums = list(accumulate(speeds, initial=0.0))
        spans |= {r: (sums[i] / sums[-1], sums[i + 1] / sums[-1]) for i, r in enumerate(paces)}
    return dict(sorted(spans.items()))


async def gather(local: LocalState, spans: Mapping[int, Span], own: bytes) -> list[Part]:
    """Every rank waits, however long it takes, as one process would for its validation."""
    outcome = await run_round(local, a.RunRound("barrier", note=own))
    return [Part(span, outcome.notes.get(rank, b"")) for rank, span in spans.items()]
