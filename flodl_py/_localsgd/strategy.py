"""How the ranks work together for the next window."""

from typing import Literal, TypeAlias

from msgspec import Struct

from flodl_py._base.text import counted, name_ranks
from flodl_py._localsgd.shares import Shares
from flodl_py._reduce.wires import Wire

# "exact" and "divided" give each rank a slice of every batch, and "exact" averages the gradients.
Mode: TypeAlias = Literal["exact", "divided", "whole"]

_SPARSE_TURNS = 3  # for which the change that matters waits to be among the largest, by a fit


class Strategy(Struct, frozen=True):
    mode: Mode
    shares: Shares  # a rank with none rests
    steps: int  # in a window, of the fastest rank
    wire: Wire
    overlaps: bool = False  # training goes on during the window's round
    buckets: int = 1  # rounds that carry a step's gradients, all but the last during backward
    fragments: int = 1  # of the model, which the windows send in turn
    settling_wire: Wire = "int8"  # for a whole window, where the partial ones are sparse

    @property
    def is_alone(self) -> bool:
        return len(self.shares) == 1

    @property
    def is_partial(self) -> bool:
        """Its windows leave some of the change in the ranks' own weights."""
        return self.mode != "exact" and (self.fragments > 1 or self.wire == "sparse")

    @property
    def age(self) -> float:
        """The mean number of steps for which a rank has trained apart from the others."""
        turns = _SPARSE_TURNS if self.wire == "sparse" else 0.5
        return self.steps * (self.fragments * turns + self.overlaps)

    def window_wire(self, *, is_partial: bool) -> Wire:
        """Ranks that took the same steps have no noise for a coarse rounding to hide in."""
        if self.mode == "exact" and self.wire in ("ternary", "sparse"):
            return "int8"
        return self.settling_wire if self.wire == "sparse" and not is_partial else self.wire

    def is_like(self, other: "Strategy") -> bool:
        """As far as a user cares."""
        return (self.mode, self.shares.keys()) == (other.mode, other.shares.keys())

    def __str__(self) -> str:
        if self.is_alone:
            return f"{name_ranks(self.shares)} alone"
        ranks = counted(len(self.shares), "rank")
        if self.mode == "exact":
            return f"exact, on {ranks}"
        overlap = "overlapped " * self.overlaps
        windows = f"{overlap}windows of {counted(self.steps, 'step')}"
        turns = f", each with 1 of {self.fragments} fragments" * (self.fragments > 1)
        return f"{self.mode} batches on {ranks}, in {windows}{turns}"
