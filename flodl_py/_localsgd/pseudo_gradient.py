"""What a rank offers to a window: its change since the anchors, and its buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

from flodl_py._localsgd.buffers import BufferChange
from flodl_py._localsgd.flat_buffer import FlatBuffer
from flodl_py._localsgd.model_tensor import Fragment, Vector
from flodl_py._localsgd.rotation import Turn
from flodl_py._reduce.dtypes import Array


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
class FragmentChange:
    flat: FlatBuffer
    fragment: Fragment
    values: Vector  # the weights, then their change, and after the round the ranks' mean
    sent: Vector | None  # the weights that it stands for, if the model has others by then
    is_subtracted: bool = False
    advanced: tuple[Vector, Vector | None] | None = None  # the anchor and momentum to come


@dataclass
class PseudoGradient:
    turn: Turn
    changes: dict[int, list[FragmentChange]]  # a round for each, by its place in the model
    buffers: BufferChange | None  # which go in the first round of a turn
    wanted: Selection  # by this rank
    needs_f32: bool  # which is then fewer bytes than keeping the written weights whole
    layout: int  # a digest of which tensors the windows send, and in how many rounds
    spread: "Spread | None" = None  # once the outer step is worked out

    def __iter__(self) -> Iterator[FragmentChange]:
        return chain.from_iterable(self.changes.values())

    @contextmanager
    def arrays(self, index: int) -> Iterator[list[Array]]:
        """For its round. What is written to them inside is kept."""
        means = [change.values[:] for change in self.changes[index]]
        buffers = self.buffers.means.values() if self.buffers and index == min(self.changes) else ()
        yield list(map(as_real, [*means, *buffers]))
        for change, values in zip(self.changes[index], means, strict=True):
            change.values[:] = values


@dataclass
class Squares:
    """Of the lengths of what a rank sends."""

    trained: float = 0.0  # the change of those weights
    written: float = 0.0
    anchors: float = 0.0  # of both, by a sample
    along: float = 0.0  # the product of the change and the anchors, by the same
    values: int = 0


@dataclass(frozen=True)
class Spread:
    """Of the ranks' changes."""

    divergence: float  # their root-mean-square distance from the mean, over the weights' length
    gain: float  # their mean square over the square of their mean, or 0 if that says nothing
