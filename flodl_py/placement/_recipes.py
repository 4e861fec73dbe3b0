"""Descriptions of how a parameter is put together from stored tensors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from flodl_py.placement import _views
from flodl_py.placement._checkpoint import Checkpoint, as_checkpoint
from flodl_py.placement._errors import PlacementError
from flodl_py.placement._files import PathLike
from flodl_py.placement._placements import Cut, Shape, as_shape, natural, positions, resolve_cut
from flodl_py.placement._reader import TensorPart


@dataclass(frozen=True)
class TensorInfo:
    shape: Shape
    dtype: np.dtype[Any]
    nbytes: int


class Recipe:
    """Start from `Recipe.source(key)` and chain steps. Recipes are immutable, comparable values."""

    @staticmethod
    def source(key: str) -> Recipe:
        """A tensor as the checkpoint stores it."""
        return _Source(key)

    @staticmethod
    def concatenate(parts: Iterable[Recipe | str], axis: int = 0) -> Recipe:
        """Join recipes, or stored tensors by name, along an axis that they have."""
        return _Concatenate(_as_recipes(parts), natural("the axis", axis))

    @staticmethod
    def stack(parts: Iterable[Recipe | str], axis: int = 0) -> Recipe:
        """Join recipes, or stored tensors by name, along a new axis."""
        return _Stack(_as_recipes(parts), natural("the axis", axis))

    def select(self, selection: Cut) -> Recipe:
        """Keep a Shard, Range or Indices. What is left out is never read."""
        if not isinstance(selection, Cut):
            raise PlacementError(f"expected a Shard, Range or Indices, not {selection!r}")
        return _Select(self, selection)

    def transpose(self, axes: Iterable[int]) -> Recipe:
        return _Transpose(self, as_shape(axes))

    def reshape(self, shape: Iterable[int]) -> Recipe:
        return _Reshape(self, as_shape(shape))

    def cast(self, dtype: DTypeLike) -> Recipe:
        try:
            target = np.dtype(dtype)
        except (TypeError, ValueError):
            target = np.dtype(object)
        if not np.can_cast(target, np.complex128, "same_kind"):
            raise PlacementError(f"cannot cast to {dtype!r}: expected a numeric or boolean dtype")
        return _Cast(self, target)

    def infer(self, checkpoint: PathLike | Checkpoint) -> TensorInfo:
        """The result's `shape`, `dtype` and `nbytes`, from headers alone."""
        view = lower(self, as_checkpoint(checkpoint))
        return TensorInfo(view.shape, view.dtype, _views.nbytes(view))


@dataclass(frozen=True)
class _Source(Recipe):
    key: str


@dataclass(frozen=True)
class _Select(Recipe):
    inner: Recipe
    selection: Cut


@dataclass(frozen=True)
class _Concatenate(Recipe):
    parts: tuple[Recipe, ...]
    axis: int


@dataclass(frozen=True)
class _Stack(Recipe):
    parts: tuple[Recipe, ...]
    axis: int


@dataclass(frozen=True)
class _Transpose(Recipe):
    inner: Recipe
    axes: tuple[int, ...]


@dataclass(frozen=True)
class _Reshape(Recipe):
    inner: Recipe
    shape: Shape


@dataclass(frozen=True)
class _Cast(Recipe):
    inner: Recipe
    dtype: np.dtype[Any]


def as_recipe(source: Recipe | str) -> Recipe:
    return source if isinstance(source, Recipe) else _Source(source)


def _as_recipes(parts: Iterable[Recipe | str]) -> tuple[Recipe, ...]:
    is_list = isinstance(parts, Iterable) and not isinstance(parts, str)
    recipes = tuple(as_recipe(part) for part in parts) if is_list else ()
    if not recipes:
        raise PlacementError(f"expected a list of one or more recipes or names, not {parts!r}")
    return recipes


def lower(recipe: Recipe, checkpoint: Checkpoint) -> _views.View:
    """Check a recipe against the checkpoint, and push its selections down to the stored tensors."""
    match recipe:
        case _Source(str(key)):
            if key not in checkpoint:
                raise PlacementError(f"tensor {key!r} is not in the checkpoint")
            return TensorPart.whole(checkpoint[key])
        case _Select(inner, cut):
            view = lower(inner, checkpoint)
            return view.take(cut.axis, positions(resolve_cut(cut, view.shape)))
        case _Concatenate(parts, axis):
            return _views.Concatenated([lower(part, checkpoint) for part in parts], axis)
        case _Stack(parts, axis):
            return _views.stacked([lower(part, checkpoint) for part in parts], axis)
        case _Transpose(inner, axes):
            return _views.Transposed(lower(inner, checkpoint), axes)
        case _Reshape(inner, shape):
            return _views.Reshaped(lower(inner, checkpoint), shape)
        case _Cast(inner, dtype):
            return _views.Converted(lower(inner, checkpoint), dtype)
    raise PlacementError(f"expected a recipe or a tensor's name, not {recipe!r}")
