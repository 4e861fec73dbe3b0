"""Words and numbers for a terminal, and for errors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

_SHOWN_SIDES = 8  # a message is one line, and a run has thousands of ranks


def printable(text: str) -> str:
    """Someone else's text can then neither forge a line nor drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def figure(value: float) -> str:
    """To three digits, with no exponent where it is large."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 1e-3:  # the event loop's clock is no finer
        return "under 1 ms"
    if seconds < 1:
        return f"{figure(seconds * 1e3)} ms"
    return f"{figure(seconds)} s" if seconds < 180 else f"{figure(seconds / 60)} min"


def name_ranks(ranks: Iterable[int], shown: int = 16) -> str:
    ordered = sorted(ranks)
    more = f" and {len(ordered) - shown} more" if len(ordered) > shown else ""
    return ", ".join(f"rank {rank}" for rank in ordered[:shown]) + more


def disagreement(opinions: Mapping[int, str], shown: int = 16) -> str:
    """Which ranks say what, or nothing if all say the same."""
    by_text = defaultdict(list)
    for rank in sorted(opinions):
        by_text[opinions[rank]].append(rank)
    sides = [f"{text} on {name_ranks(ranks, shown)}" for text, ranks in by_text.items()]
    return "; ".join(sides[:_SHOWN_SIDES]) if len(sides) > 1 else ""
