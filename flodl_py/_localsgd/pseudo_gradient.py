"""What a rank offers to a window: its change since the anchors, and its buffers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from flodl_py._reduce.dtypes import U8, Array


def as_real(flat: Array) -> Array:
    return flat.view(flat.real.dtype)


@dataclass(frozen=True)
class Selection:
    """Of the tensors, for the windows to send."""

    shared: frozenset[str]
    written: frozenset[str] = frozenset()  # by the script, so sent whole and given no momentum

    def __le__(self, other: "Selection") -> bool:
        return self.shared <= other.shared and self.written <= other.written


@dataclass
class PseudoGradient:
    """The rounds' results replace the values of `means`, `maxima` and `copies`."""

    floats: list[Array]  # for the round: the memory of `means`, with padding
    means: dict[str, Array]  # the change of a weight or a float buffer
    maxima: dict[str, Array]  # an integer or boolean buffer's value
    buffers: dict[str, Array]  # the anchors of both kinds
    replaced: dict[str, Array]  # the values of those that cannot be blended
    wanted: Selection  # by this rank
    moved: float  # the square of the length of the weights' change
    sent: dict[str, Array] | None  # the model's values, if it trains on meanwhile
    needs_f32: bool = False  # which is then fewer bytes than keeping the written weights whole
    copies: dict[str, Array] = field(default_factory=dict)  # of buffers that a rank has replaced

    def withdraw_maxima(self) -> None:
        """This rank's window does not count, so neither does what its buffers counted."""
        for name, values in self.maxima.items():
            values[:] = self.buffers[name]

    def offer_copies(self, sources: Mapping[str, int], rank: int) -> list[Array]:
        """As bytes, so that a maximum with the other ranks' zeros carries them."""
        for name, source in sources.items():
            own = self.replaced[name] if source == rank else np.zeros_like(self.buffers[name])
            self.copies[name] = own
        return [values.view(U8) for values in self.copies.values()]


@dataclass(frozen=True)
class Spread:
    """Of the ranks' changes."""

    divergence: float  # their root-mean-square distance from the mean, over the weights' length
    gain: float  # their mean square over the square of their mean, or 0 if that says nothing
