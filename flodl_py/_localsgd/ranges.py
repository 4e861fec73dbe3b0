"""A sequence of positions in an epoch's order, kept as half-open ranges."""

from collections.abc import Iterable
from typing import TypeAlias

Ranges: TypeAlias = tuple[tuple[int, int], ...]


def length(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def part(ranges: Ranges, skip: int, count: int | None = None) -> Ranges:
    """Up to `count` positions, after the first `skip`."""
    found = []
    for start, stop in ranges:
        start, skip = start + skip, max(skip - (stop - start), 0)
        if count is not None:
            stop = min(stop, start + count)
        if start < stop:
            found.append((start, stop))
            count = None if count is None else count - (stop - start)
        if count == 0:
            break
    return tuple(found)


def joined(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The same positions in the same order, with neighbours merged."""
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        if merged and merged[-1][1] == start:
            merged[-1] = (merged[-1][0], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)


def positions(ranges: Ranges) -> list[int]:
    return [position for start, stop in ranges for position in range(start, stop)]


def union(*parts: Iterable[tuple[int, int]]) -> Ranges:
    """Sorted, and with none that touch, as `without` and `within` need theirs."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(span for each in parts for span in each):
        if merged and merged[-1][1] >= start:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        elif start < stop:
            merged.append((start, stop))
    return tuple(merged)


def without(ranges: Ranges, others: Ranges) -> Ranges:
    found, index = [], 0
    for start, stop in ranges:
        while index < len(others) and others[index][0] < stop:
            low, high = others[index]
            if start < low:
                found.append((start, low))
            start = max(start, high)
            if high > stop:
                break
            index += 1
        if start < stop:
            found.append((start, stop))
    return tuple(found)


def within(ranges: Ranges, others: Ranges) -> Ranges:
    return without(ranges, without(ranges, others))
