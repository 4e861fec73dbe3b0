"""The offers of a group's open round. Taking one in costs the same however many there are."""

import math
from collections.abc import Iterator

from flodl_py._protocol.records import Call, Contribution


class OpenOffers:
    def __init__(self) -> None:
        self.by_rank: dict[int, tuple[Call, Contribution]] = {}
        self.opened_at: float | None = None  # when the first one was timed
        self.grace_ends_at = math.inf
        self._offered_at: dict[int, float] = {}
        self._unchecked: dict[int, None] = {}  # in the order in which they came

    def add(self, rank: int, call: Call, contribution: Contribution) -> None:
        self.by_rank[rank] = call, contribution
        self._unchecked[rank] = None

    def remove(self, rank: int) -> None:
        self.by_rank.pop(rank, None)
        self._unchecked.pop(rank, None)
        if self._offered_at.pop(rank, None) is not None:
            self._find_the_end_of_grace()
        if not self.by_rank:
            self.opened_at = None

    def unchecked(self) -> Iterator[tuple[int, Contribution]]:
        """Each offer once. The caller removes it, or starts its clock."""
        ranks, self._unchecked = self._unchecked, {}
        return ((rank, self.by_rank[rank][1]) for rank in ranks)

    def start_clock(self, rank: int, now: float) -> None:
        self.opened_at = now if self.opened_at is None else self.opened_at
        self._offered_at.setdefault(rank, now)
        self.grace_ends_at = min(self.grace_ends_at, self._grace_end(rank))

    def next_round(self) -> None:
        self.opened_at, self.grace_ends_at = None, math.inf
        self._offered_at, self._unchecked = {}, dict.fromkeys(self.by_rank)

    def excuse(self, seconds: float, now: float) -> None:
        """No rank is late for time in which its offer could not have been heard."""
        if self.opened_at is not None:
            self.opened_at = min(self.opened_at + seconds, now)
        self._offered_at = {rank: min(at + seconds, now) for rank, at in self._offered_at.items()}
        self._find_the_end_of_grace()

    def _grace_end(self, rank: int) -> float:
        grace_s = self.by_rank[rank][1].grace_s
        return math.inf if grace_s is None else self._offered_at[rank] + grace_s

    def _find_the_end_of_grace(self) -> None:
        self.grace_ends_at = min(map(self._grace_end, self._offered_at), default=math.inf)
