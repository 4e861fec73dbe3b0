"""The run's tensors, each bound to the one that the script has under its name.

A script may add, replace or remove tensors, and ranks come to that at different times. Until this
rank's has, a copy stands in for a tensor that it lacks, and gives it its values when it appears.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from flodl_py._localsgd.inventory import Amendment, Inventory
from flodl_py._localsgd.lazy_array import PIECE_BYTES, LazyArray, Values, whole
from flodl_py._localsgd.model_tensor import ModelTensor
from flodl_py._localsgd.spec import Description
from flodl_py._reduce.dtypes import BY_NAME, Array, DType
from flodl_py._training.model_survey import Place, outline, survey, warn_of_extra_states
from flodl_py._training.write_watch import WriteWatch
from flodl_py.worker._pieces import host_pieces, view_of
from flodl_py.worker._values import are_finite, overwrite, to_host


@dataclass(eq=False)
class Item(ModelTensor):
    places: list[Place] = field(default_factory=list)
    is_awaited: bool = False  # the stand-in has values that the script's tensor has yet to get

    @cached_property
    def stand_in(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.zeros(self.shape, dtype=getattr(torch, self.dtype.name), device="cpu")

    @property
    def live(self) -> torch.Tensor | None:
        """Looked up each time, because a module may assign a new tensor to a buffer."""
        tensor = self.places[0][0].get(self.places[0][1]) if self.places else None
        fits = tensor is not None and (tensor.shape, tensor.dtype) == self._kind
        return tensor if fits else None

    @property
    def tensor(self) -> torch.Tensor:
        return self.stand_in if (live := self.live) is None else live

    @property
    def is_present(self) -> bool:
        return self.live is not None

    @property
    def is_trainable(self) -> bool:
        return any(getattr(holder.get(key), "requires_grad", False) for holder, key in self.places)

    def read(self) -> Values:
        if (view := view_of(tensor := self.tensor)) is not None:
            return view
        return LazyArray(self.dtype, self.shape, lambda: host_pieces(tensor, PIECE_BYTES))

    def overwrite(self, values: Values) -> None:
        overwrite(self.tensor, whole(values))

    @cached_property
    def _kind(self) -> tuple[tuple[int, ...], torch.dtype]:
        return self.shape, getattr(torch, self.dtype.name)


class TensorIndex:
    may_be_sharded = False

    def __init__(self, model: nn.Module, trained: Iterable[torch.Tensor]) -> None:
        """What is `trained` need not be in the model."""
        warn_of_extra_states(model)
        self.model = model
        self.items: dict[str, Item] = {}
        self.writes = WriteWatch()
        self.generation = 0  # of the binding
        self.absent: list[Item] = []  # as of that, those for which a copy stands in
        self.weights: list[torch.Tensor] = []  # and the script's, under all their names
        self._outside: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}  # by the tensor's id
        self._touched: set[str] = set()  # by this script, since the run last had a say
        self._survey = survey(model, {}, may_be_sharded=self.may_be_sharded)
        self._outline = outline(model)
        self.descriptions = self._survey.descriptions  # the run's, under every name
        self.include(trained)
        self.descriptions = self._survey.descriptions
        self._touched.clear()
        self.as_joined = self.inventory = Inventory(self.descriptions, tuple(self._survey.weights))
        self.adopt(self.inventory)

    def look_again(self) -> bool:
        """Returns whether the script has made its tensors other than the run's."""
        if outline(self.model) != self._outline:
            self._take_survey()
        return self.is_amended

    @property
    def is_amended(self) -> bool:
        """As far as it has looked."""
        return bool(self._touched and self._proposed())

    def include(self, trained: Iterable[torch.Tensor]) -> None:
        """Tensors that an optimizer steps, whether the model has them or not."""
        self.look_again()
        self._name_all()
        strangers = {id(tensor): tensor for tensor in trained if not self.holds(tensor)}
        first = sum(name.startswith(".outside.") for name in self._outside)
        self.include_as({f".outside.{i}": x for i, x in enumerate(strangers.values(), first)})

    def include_as(self, named: dict[str, torch.Tensor]) -> None:
        if named:
            self._outside.update(named)
            self._take_survey()

    def knows(self, name: str) -> bool:
        return name in self.descriptions or name in self._outside

    def propose(self) -> tuple[Amendment, list[Array]]:
        ours, proposed = self._survey, self._proposed()
        tensors = self.descriptions | {n: d for n, d in ours.descriptions.items() if n in proposed}
        tensors = {n: d for n, d in tensors.items() if n not in proposed or n in ours.descriptions}
        new = {n: self._find(n) for n in tensors if n in proposed and not tensors[n].tied_to}
        weights = {n for n, item in self.items.items() if item.is_weight and n not in proposed}
        weights |= ours.weights & new.keys()
        inventory = Inventory(tensors, tuple(name for name in tensors if name in weights))
        trained = tuple(name for name, tensor in new.items() if tensor.requires_grad)
        values = [to_host(tensor, copy=True) for tensor in new.values()]
        return Amendment(inventory, tuple(new), trained), values

    def adopt(self, inventory: Inventory) -> None:
        """The values of the tensors that are new to this rank must follow."""
        before, self.descriptions, self.inventory = self.descriptions, inventory.tensors, inventory
        self._touched = {n for n in self._touched if before.get(n) == inventory.tensors.get(n)}
        self._make_items(inventory.tensors, set(inventory.weights))
        self._bind()

    def odd_names(self) -> list[str]:
        ours, theirs = self._survey.descriptions, self.descriptions
        names = (name for name in theirs | ours if name not in self._touched)
        return [name for name in names if ours.get(name) != theirs.get(name)]

    def named(self, names: Iterable[str]) -> list[torch.Tensor]:
        return [self.items[name].tensor for name in names]

    def are_finite(self, names: list[str]) -> bool:
        return are_finite(self.named(names))

    def holds(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._names

    def name_of(self, parameter: torch.Tensor) -> str | None:
        return self._names.get(id(parameter))

    def _proposed(self) -> set[str]:
        ours = self._survey.descriptions
        return {name for name in self._touched if ours.get(name) != self.descriptions.get(name)}

    def _find(self, name: str) -> torch.Tensor:
        holder, key = self._survey.places[name][0]
        tensor = holder[key]
        assert tensor is not None
        return tensor

    def _take_survey(self) -> None:
        before = self._survey.descriptions
        self._survey = survey(self.model, self._outside, may_be_sharded=self.may_be_sharded)
        self._outline = outline(self.model)
        now = self._survey.descriptions
        self._touched |= {name for name in before | now if before.get(name) != now.get(name)}
        self._bind()

    def _make_items(self, tensors: dict[str, Description], weights: set[str]) -> None:
        """In place, since the weights hold this very dict."""
        before = dict(self.items)
        self.items.clear()
        for name, tensor in tensors.items():
            if not tensor.tied_to:
                kind = BY_NAME[tensor.dtype], tensor.shape, name in weights
                item = before.get(name)
                is_same = item and (item.dtype, item.shape, item.is_weight) == kind
                self.items[name] = item if item and is_same else self._new_item(name, *kind)
                if not is_same and self._survey.descriptions.get(name) != tensor:
                    self.items[name].is_awaited = True

    def _new_item(self, name: str, dtype: DType, shape: tuple[int, ...], is_weight: bool) -> Item:
        return Item(name, dtype, shape, is_weight)

    def _bind(self) -> None:
        self.generation += 1
        for name, item in self.items.items():
            fits = self._survey.descriptions.get(name) == self.descriptions[name]
            item.places = self._survey.places[name] if fits else []
            if fits and item.is_awaited:
                item.is_awaited = False
                item.overwrite(to_host(item.stand_in))
                del item.stand_in
        self._name_all()
        self.absent = [item for item in self.items.values() if not item.places]
        self.weights = [
            x for name, x in self._held if x is not None and name in self._survey.weights
        ]
        present = (item for item in self.items.values() if item.is_weight and item.is_present)
        self.writes.watch({item.name: item.tensor for item in present})

    def _name_all(self) -> None:
        places = self._survey.places.items()
        self._held = [(name, holder.get(key)) for name, each in places for holder, key in each]
        self._names = {id(tensor): name for name, tensor in self._held}  # held, so no id is reused
