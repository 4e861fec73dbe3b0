"""Recipes with their shapes known. Each step hands a selection on towards the stored tensors."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, Protocol

import numpy as np

from flodl_py.placement._errors import PlacementError
from flodl_py.placement._placements import Shape, axis_length, resized
from flodl_py.placement._reader import Array


class View(Protocol):
    """A tensor that has not been read yet. `TensorPart` is the leaf."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def take(self, axis: int, positions: Sequence[int]) -> View:
        """A view of only these positions, which reads no others."""

    def read(self) -> Array:
        """A new C-contiguous array."""


def nbytes(view: View) -> int:
    return math.prod(view.shape) * view.dtype.itemsize


class Concatenated:
    def __init__(self, parts: list[View], axis: int) -> None:
        first = parts[0]
        lengths = [axis_length(part.shape, axis) for part in parts]
        for part, length in zip(parts, lengths, strict=True):
            if part.dtype != first.dtype or part.shape != resized(first.shape, axis, length):
                raise PlacementError(
                    f"cannot join {first.dtype} {first.shape} and {part.dtype} {part.shape} "
                    f"on axis {axis}: the dtype and the other axes must agree"
                )
        self._parts = parts
        self._axis = axis
        self._starts = list(accumulate(lengths, initial=0))
        self.shape = resized(first.shape, axis, sum(lengths))
        self.dtype = first.dtype

    def take(self, axis: int, positions: Sequence[int]) -> View:
        if axis != self._axis:
            return Concatenated([part.take(axis, positions) for part in self._parts], self._axis)
        pieces = []
        if isinstance(positions, range):
            for part, start in zip(self._parts, self._starts, strict=False):
                length = part.shape[axis]
                overlap = range(
                    max(positions.start - start, 0), min(positions.stop - start, length)
                )
                if overlap:
                    pieces.append(part.take(axis, overlap))
        else:
            for number, run in groupby(positions, lambda p: bisect_right(self._starts, p) - 1):
                within = [position - self._starts[number] for position in run]
                pieces.append(self._parts[number].take(axis, within))
        return Concatenated(pieces, axis)

    def read(self) -> Array:
        if len(self._parts) == 1:
            return self._parts[0].read()
        # Filled part by part: np.concatenate would need all of them in memory beside the result.
        out = np.empty(self.shape, self.dtype)
        slots = np.split(out, self._starts[1:-1], self._axis)
        for slot, part in zip(slots, self._parts, strict=True):
            slot[...] = part.read()
        return out


def stacked(parts: list[View], axis: int) -> View:
    shape = parts[0].shape
    if axis > len(shape):
        raise PlacementError(f"cannot stack shape {shape} on axis {axis}")
    for part in parts:
        if part.shape != shape:
            raise PlacementError(f"cannot stack shapes {shape} and {part.shape}: they must agree")
    return Concatenated([Reshaped(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


class Transposed:
    def __init__(self, inner: View, axes: tuple[int, ...]) -> None:
        if sorted(axes) != list(range(len(inner.shape))):
            raise PlacementError(f"{axes} is not an order of the axes of shape {inner.shape}")
        self._inner = inner
        self._axes = axes
        self.shape = tuple(inner.shape[axis] for axis in axes)
        self.dtype = inner.dtype

    def take(self, axis: int, positions: Sequence[int]) -> View:
        return Transposed(self._inner.take(self._axes[axis], positions), self._axes)

    def read(self) -> Array:
        return np.asarray(self._inner.read().transpose(self._axes), order="C")


class Converted:
    def __init__(self, inner: View, dtype: np.dtype[Any]) -> None:
        if not np.can_cast(inner.dtype, dtype, "unsafe"):
            raise PlacementError(f"cannot cast {inner.dtype} to {dtype}; go through float32")
        self._inner = inner
        self.shape = inner.shape
        self.dtype = dtype

    def take(self, axis: int, positions: Sequence[int]) -> View:
        return Converted(self._inner.take(axis, positions), self.dtype)

    def read(self) -> Array:
        return self._inner.read().astype(self.dtype, copy=False)


class Reshaped:
    def __init__(self, inner: View, shape: Shape) -> None:
        if math.prod(shape) != math.prod(inner.shape):
            raise PlacementError(f"cannot reshape {inner.shape} to {shape}: the sizes differ")
        self._inner = inner
        self.shape = shape
        self.dtype = inner.dtype

    def take(self, axis: int, positions: Sequence[int]) -> View:
        shape = resized(self.shape, axis, len(positions))
        if shape == self.shape and all(slot == p for slot, p in enumerate(positions)):
            return self
        if 0 in self.shape:
            return Reshaped(self._inner, shape)
        for inner_axis in reversed(range(len(self._inner.shape))):  # later axes need fewer runs
            inner_positions = self._translate(axis, positions, inner_axis)
            if inner_positions is not None:
                return Reshaped(self._inner.take(inner_axis, inner_positions), shape)
        raise PlacementError(
            f"the selection on axis {axis} of shape {self.shape} is not one along any axis of "
            f"{self._inner.shape}, from which it was reshaped; select before reshaping"
        )

    def _translate(
        self, axis: int, positions: Sequence[int], inner_axis: int
    ) -> Sequence[int] | None:
        """The positions along `inner_axis` that hold the same elements, if there are any such.

        In flat order the selection is a set of runs that repeats for each index of the axes before
        `axis`. One index of the axes before `inner_axis` must cover whole repeats, and each run
        must start and end on a step of `inner_axis`.
        """
        repeats, misfit = divmod(
            math.prod(self.shape[:axis]), math.prod(self._inner.shape[:inner_axis])
        )
        if misfit:
            return None
        step = math.prod(self.shape[axis + 1 :])
        inner_step = math.prod(self._inner.shape[inner_axis + 1 :])
        runs = _runs(positions)
        inner_runs = []
        for repeat in range(repeats):
            for run in runs:
                start = (repeat * self.shape[axis] + run.start) * step
                stop = start + len(run) * step
                if start % inner_step or stop % inner_step:
                    return None
                inner_runs.append(range(start // inner_step, stop // inner_step))
        return inner_runs[0] if len(inner_runs) == 1 else [p for run in inner_runs for p in run]

    def read(self) -> Array:
        return self._inner.read().reshape(self.shape)


def _runs(positions: Sequence[int]) -> list[range]:
    if isinstance(positions, range):
        return [positions]
    runs: list[range] = []
    for position in positions:
        start = runs.pop().start if runs and runs[-1].stop == position else position
        runs.append(range(start, position + 1))
    return runs
