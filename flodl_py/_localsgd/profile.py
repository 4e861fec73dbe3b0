"""What a rank tells the others of how it takes its samples, and how long they take it."""

from typing import Literal, TypeAlias

from msgspec import Struct

USUAL_FIXED = 0.1  # until a rank has been timed on two sizes of batch

# What keeps a step that is too long from making the next one longer. With plain SGD nothing does,
# and a script's rate may be close to the one at which it diverges.
Stabiliser: TypeAlias = Literal["adaptive optimizer", "batch norm", None]


def relative_time(fixed: float, fraction: float) -> float:
    """Of a `fraction` of a batch, against the whole."""
    return fixed + (1 - fixed) * fraction


class RankProfile(Struct, frozen=True, array_like=True):
    batch: int
    drops_last: bool = False
    prefetch: int = 0  # batches
    accumulation: int = 1  # batches in an optimizer step
    pace: float = 0.0  # seconds a sample in a whole batch, or 0 until it is measured
    least: int = 0  # samples in its share of a divided batch, or 0 if it cannot take one
    fixed: float = USUAL_FIXED  # the part of a batch's time that dividing it does not save
    stabiliser: Stabiliser = "adaptive optimizer"
    sync_s: float = 0.0  # of its own work between two windows, a checkpoint's included

    @property
    def stride(self) -> int:
        return self.batch * self.accumulation

    def usable(self, samples: int) -> int:
        return samples - samples % self.batch if self.drops_last else samples

    def step_s(self, share: int) -> float:
        """An optimizer step, with `share` samples of each batch."""
        return self.pace * self.stride * relative_time(self.fixed, share / self.batch)
