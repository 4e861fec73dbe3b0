"""Bindings say where a model's parameters come from. Placing them applies a layout."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace

from flodl_py.placement._checkpoint import Checkpoint, as_checkpoint
from flodl_py.placement._errors import PlacementError, about, listing
from flodl_py.placement._files import PathLike
from flodl_py.placement._layout import TensorLayout, cuts, stored_selection
from flodl_py.placement._placements import Cut, natural, positions, resolve_cut
from flodl_py.placement._reader import Array
from flodl_py.placement._recipes import Recipe, as_recipe, lower
from flodl_py.placement._views import View, nbytes


@dataclass(frozen=True)
class Binding:
    """Parameter `name` is `selection` of `source`, which is a stored tensor's name or a recipe.

    `target` is the layout entry that places it. `expected_bytes` is checked before any read.
    `scales` and `biases` name the bindings that a quantised weight is useless without.
    """

    name: str
    source: str | Recipe
    _: KW_ONLY
    selection: Cut | None = None
    target: str | None = None
    expected_bytes: int | None = None
    scales: str | None = None
    biases: str | None = None

    def __post_init__(self) -> None:
        with about(f"binding {self.name!r}"):
            if self.expected_bytes is not None:
                natural("expected_bytes", self.expected_bytes)
            if self.biases is not None and self.scales is None:
                raise PlacementError("it names quantisation biases but no scales")


@dataclass(frozen=True)
class Alias:
    """Parameter `name` shares the array of the binding named `of`, as tied weights do."""

    name: str
    of: str


def place_bindings(
    checkpoint: PathLike | Checkpoint,
    bindings: Iterable[Binding | Alias],
    layout: Mapping[str, TensorLayout],
    *,
    bank_members: bool = False,
) -> list[Binding | Alias]:
    """Narrow each binding to the share that `layout` gives its target. No tensor is read.

    With `bank_members`, each binding is one expert that is already cut out of its bank, to length
    1 on axis 0, so placements on that axis are skipped.
    """
    checkpoint = as_checkpoint(checkpoint)
    placed: list[Binding | Alias] = []
    for binding in _by_name(bindings).values():
        if isinstance(binding, Alias):
            placed.append(binding)
            continue
        with about(_subject(checkpoint, binding)):
            share = _share(binding, layout)
            is_unstored = isinstance(binding.source, str) and binding.source not in checkpoint
            if is_unstored and not bank_members:
                placed.append(_place_unstored(binding, share))
            else:
                placed.append(_place(binding, share, checkpoint, bank_members))
    return placed


def load_bindings(
    checkpoint: PathLike | Checkpoint, bindings: Iterable[Binding | Alias]
) -> dict[str, Array]:
    """Read each binding into an array, after checking them all."""
    checkpoint = as_checkpoint(checkpoint)
    named = _by_name(bindings)
    owners = {name: _owner(name, named) for name in named}
    views = {}
    for name, binding in named.items():
        if isinstance(binding, Binding):
            with about(_subject(checkpoint, binding)):
                for companion in (binding.scales, binding.biases):
                    if companion is not None and (companion not in named or companion == name):
                        raise PlacementError(f"its companion {companion!r} is not another binding")
                views[name] = _view(binding, checkpoint)
    arrays = {name: view.read() for name, view in views.items()}
    return {name: arrays[owner] for name, owner in owners.items()}


def _place(
    binding: Binding, share: TensorLayout, checkpoint: Checkpoint, is_bank_member: bool
) -> Binding:
    recipe, view = _recipe(binding), _view(binding, checkpoint)
    remaining = cuts(share)
    if is_bank_member:
        if view.shape[:1] != (1,):
            raise PlacementError(f"a bank member has length 1 on axis 0, not shape {view.shape}")
        remaining = [cut for cut in remaining if cut.axis != 0]
    if not remaining:
        return binding
    for cut in remaining:
        selection = stored_selection(cut, share.global_shape, view.shape)
        view = view.take(cut.axis, positions(resolve_cut(selection, view.shape)))
        recipe = recipe.select(selection)
    return replace(binding, source=recipe, selection=None, expected_bytes=nbytes(view))


def _place_unstored(binding: Binding, share: TensorLayout) -> Binding:
    """Place by the layout alone a tensor that is to be loaded from another checkpoint."""
    remaining = cuts(share)
    if share.additional or (remaining and binding.selection is not None):
        raise PlacementError("a compound placement needs its tensor to be in the checkpoint")
    if not remaining:
        return binding
    selection = resolve_cut(remaining[0], share.global_shape)
    if binding.expected_bytes is None:
        return replace(binding, selection=selection)
    local, whole = math.prod(share.local_shape), math.prod(share.global_shape)
    if whole == 0 or binding.expected_bytes * local % whole:
        raise PlacementError(
            f"shape {share.local_shape} of {share.global_shape} is not a whole number "
            f"of its {binding.expected_bytes} bytes"
        )
    local_bytes = binding.expected_bytes * local // whole
    return replace(binding, selection=selection, expected_bytes=local_bytes)


def _share(binding: Binding, layout: Mapping[str, TensorLayout]) -> TensorLayout:
    if binding.target is None:
        raise PlacementError("it has no `target` to look up in the layout")
    share = layout.get(binding.target)
    if not isinstance(share, TensorLayout):
        raise PlacementError(f"the layout has no TensorLayout for its target {binding.target!r}")
    return share


def _recipe(binding: Binding) -> Recipe:
    recipe = as_recipe(binding.source)
    return recipe if binding.selection is None else recipe.select(binding.selection)


def _view(binding: Binding, checkpoint: Checkpoint) -> View:
    view = lower(_recipe(binding), checkpoint)
    if binding.expected_bytes not in (None, nbytes(view)):
        raise PlacementError(
            f"expected {binding.expected_bytes} bytes, "
            f"but {view.dtype} {view.shape} takes {nbytes(view)}"
        )
    return view


def _by_name(bindings: Iterable[Binding | Alias]) -> dict[str, Binding | Alias]:
    named: dict[str, Binding | Alias] = {}
    for binding in bindings:
        if not isinstance(binding, Binding | Alias):
            raise PlacementError(f"expected a Binding or an Alias, not {binding!r:.80}")
        if binding.name in named:
            raise PlacementError(f"{binding.name!r} is bound twice")
        named[binding.name] = binding
    return named


def _owner(name: str, named: Mapping[str, Binding | Alias]) -> str:
    """Follow aliases to the binding that has the bytes."""
    chain = [name]
    while isinstance(alias := named[chain[-1]], Alias):
        if alias.of not in named:
            raise PlacementError(f"alias {alias.name!r} refers to {alias.of!r}, which is not bound")
        if alias.of in chain:
            raise PlacementError(f"aliases {listing(chain)} go round in a circle")
        chain.append(alias.of)
    return chain[-1]


def _subject(checkpoint: Checkpoint, binding: Binding) -> str:
    tensor = f" of tensor {binding.source!r}" if isinstance(binding.source, str) else ""
    return f"{checkpoint.path}: binding {binding.name!r}{tensor}"
