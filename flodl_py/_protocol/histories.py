"""How far a training has come, and by which way. Two histories of one run are judged by this."""

from typing import TypeAlias

from msgspec import Struct

# A stretch that ranks trained without a break: its name, and the samples committed before it.
Branch: TypeAlias = tuple[str, int]

_KEPT_BRANCHES = 32


def branched(branches: tuple[Branch, ...], name: str, samples: int) -> tuple[Branch, ...]:
    """As ranks go on from a state that others may have taken further."""
    trained = [branch for branch in branches if branch[1] < samples]
    return (*trained, (name, samples))[-_KEPT_BRANCHES:]


class History(Struct, frozen=True, array_like=True):
    lineage: str
    finished: bool
    samples: int | None  # committed in all epochs; None in a checkpoint of an earlier release
    step: int
    branches: tuple[Branch, ...] = ()  # the latest, oldest first

    def outranks(self, other: "History") -> bool:
        """Whether it has more committed work. Nothing displaces one that has finished."""
        if self.finished or other.finished:
            return self.finished
        if self.samples is None or other.samples is None:
            return self.step > other.step
        return (self.samples, self.step) > (other.samples, other.step)

    def is_part_of(self, other: "History") -> bool:
        """Whether `other` holds all of its work."""
        if self.samples == 0 and not self.finished:
            return True
        if self.lineage != other.lineage:
            return False
        if self.samples is None or other.samples is None:
            return self.step <= other.step
        trained = [branch for branch in self.branches if branch[1] < self.samples]
        starts = [start for _, start in other.branches] + [other.samples]
        if trained and trained[-1] in other.branches:
            return self.samples <= starts[other.branches.index(trained[-1]) + 1]
        is_forgotten = not trained or len(other.branches) == _KEPT_BRANCHES
        return is_forgotten and self.samples <= starts[0]

    def supersedes(self, other: "History") -> bool:
        """Whether `other` need not be stored beside it."""
        return self.outranks(other) and other.is_part_of(self)
