"""The state that each rank evolves for itself, and that a newcomer copies from one of them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from flodl_py._localsgd.lazy_array import Values
from flodl_py._training.master_weights import MasterWeights, may_hold_copies
from flodl_py._training.optimizer_settings import parameters_of, settings_of
from flodl_py._training.other_optimizers import OtherOptimizers
from flodl_py._training.outside_optimizers import OutsideOptimizers
from flodl_py._training.state_codec import rebuild
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.worker._values import are_finite, are_zero

# These are stored beside the tensors' names.
_OTHERS, _FURTHER, _GENERAL, _GROUPS = ".others", ".further", ".general", ".groups"
_COPIES = ".copies"


class InnerOptimizer:
    """The optimizers' state, by tensor name, so that groups may be added in mid-run."""

    def __init__(self, given: Sequence[Optimizer], tensors: TensorIndex, extra: object) -> None:
        self._given = given
        self._tensors = tensors
        self._others = OtherOptimizers(given, tensors, extra)
        self._groups_at_join = [len(each.param_groups) for each in given]
        self._awaited: dict[Optimizer, Mapping[str, Any]] = {}  # states with groups that it lacks
        self._masters = MasterWeights()
        self._sizes: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # when last surveyed
        self.outside = OutsideOptimizers(tensors)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Of all that `join` was given."""
        return [group for each in self._given for group in each.param_groups]

    def steps_the_model(self, optimizer: Optimizer) -> bool:
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        return optimizer in self._given or any(map(self._tensors.holds, tensors))

    def survey(self, optimizer: Optimizer, batch: int | None) -> None:
        """For tensors that are new, before any optimizer's step, in this `batch` if in any."""
        size = sum([len(group["params"]) for group in optimizer.param_groups])
        if self._sizes.get(optimizer) == size:
            return
        tensors = parameters_of(optimizer)
        if not all(map(self._tensors.holds, tensors)):
            self._tensors.look_again()
        if self.steps_the_model(optimizer):
            self._sizes[optimizer] = size
            self._tensors.include(tensors)
        elif batch is not None:  # one that steps between epochs trains nothing of the run's
            self.outside.note_step(optimizer, batch)

    def before_step(self, optimizer: Optimizer, epoch: int | None) -> None:
        """Call for any that steps the model."""
        if optimizer not in self._given:
            self._others.before_step(optimizer, epoch)

    def warn_of_unclaimed_states(self) -> None:
        self._others.warn_of_unclaimed()

    def names(self) -> set[str | None]:
        return set(map(self._tensors.name_of, parameters_of(*self._given)))

    def following_the_model(self) -> AbstractContextManager[None]:
        return self._masters.following(self._all())

    def state(self) -> dict[str, Any]:
        first, *further = map(self._state_of, self._given)
        return first | {_OTHERS: self._others.state(), _FURTHER: further}

    def load(self, state: Mapping[str, Any]) -> None:
        self._others.load(state.get(_OTHERS, {}))
        for optimizer, theirs in zip(self._given, [state, *state.get(_FURTHER, ())], strict=False):
            self._load(optimizer, theirs)
            if theirs.get(_GROUPS):
                self._awaited[optimizer] = theirs

    def clear_state(self) -> None:
        """To make room for another's."""
        for optimizer in self._given:
            optimizer.state.clear()

    def load_stored(self, tree: Any, arrays: Mapping[str, Values]) -> None:
        """From `flatten`. Its own state goes first, and each tensor straight to its device."""
        self.clear_state()
        items = self._tensors.items.items()
        devices = {name: item.tensor.device for name, item in items if item.is_present}
        self.load(rebuild(tree, arrays, devices | {_FURTHER: [devices] * len(self._given)}))

    def add_missing_groups(self) -> None:
        """That the script added in an epoch which this rank has missed. Call as a loader opens."""
        while self._awaited:
            optimizer, theirs = self._awaited.popitem()
            items, before = self._tensors.items, self._state_of(optimizer)
            for names, settings in theirs[_GROUPS]:
                held = {name for _, name in self._named(optimizer)}
                if lacking := [n for n in names if n not in held and items[n].is_present]:
                    optimizer.add_param_group({"params": self._tensors.named(lacking), **settings})
            self._load(optimizer, {**theirs, **before})

    def _load(self, optimizer: Optimizer, theirs: Mapping[str, Any]) -> None:
        ours = optimizer.state_dict()
        named = {i: theirs[name] for i, name in self._named(optimizer) if name in theirs}
        ours["state"] = named | theirs.get(_GENERAL, {})
        groups = list(optimizer.param_groups)
        optimizer.load_state_dict(ours)
        optimizer.param_groups[:] = groups  # the script may hold these very dicts
        if may_hold_copies(optimizer):
            _keep_precision(optimizer, named)
            self._masters.take_up(optimizer, theirs.get(_COPIES, ()))

    def holds_no_work(self) -> bool:
        """Whether the gradients are empty or useless, as after a step that GradScaler skipped."""
        gradients = [p.grad for p in parameters_of(*self._given) if p.grad is not None]
        return are_zero(gradients) or not are_finite(gradients)

    def gradient_versions(self) -> list[tuple[int, int]]:
        """Different after a backward."""
        gradients = (p.grad for p in parameters_of(*self._given))
        return [(id(each), each._version) for each in gradients if each is not None]

    def drop_gradients(self) -> None:
        for optimizer in self._all():
            drop_gradients(optimizer)

    def cleanse(self) -> bool:
        """Forget each state that holds NaN or infinity. Returns whether there was one."""
        states = map(_state_tensors, self._all())
        spoiled = [tensor for state in states if not are_finite(state) for tensor in state]
        # Zeroed and not removed, because some optimizers make their state only when they are built.
        with self.following_the_model():
            for tensor in spoiled:
                tensor.zero_()
        return bool(spoiled)

    def _all(self) -> list[Optimizer]:
        return [*self._given, *self._others.live.values()]

    def _named(self, optimizer: Optimizer) -> list[tuple[int, str]]:
        """Less the tensors that have another shape than the run's."""
        items, names = self._tensors.items, map(self._tensors.name_of, parameters_of(optimizer))
        return [(i, n) for i, n in enumerate(names) if n and n in items and items[n].is_present]

    def _state_of(self, optimizer: Optimizer) -> dict[str, Any]:
        state = optimizer.state_dict()["state"]
        named = {name: state[index] for index, name in self._named(optimizer) if index in state}
        general = {key: value for key, value in state.items() if isinstance(key, str)}
        since = self._groups_at_join[self._given.index(optimizer)]
        added = zip(optimizer.param_groups[since:], settings_of(optimizer)[since:], strict=True)
        groups = [(self._names_in(group), _plain(settings)) for group, settings in added]
        besides = {_GENERAL: general, _GROUPS: groups, _COPIES: self._masters.keys_in(optimizer)}
        own = named | {key: value for key, value in besides.items() if value}
        awaited = self._awaited.get(optimizer, {})
        return {k: v for k, v in awaited.items() if k not in (_OTHERS, _FURTHER)} | own

    def _names_in(self, group: Mapping[str, Any]) -> list[str]:
        return [
            n for n in map(self._tensors.name_of, group["params"]) if n and n in self._tensors.items
        ]


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        k: v for k, v in settings.items() if isinstance(v, int | float | str | tuple | torch.Tensor)
    }


def drop_gradients(optimizer: Optimizer) -> None:
    """A gradient that is a view of the script's own buffer must go on landing there."""
    for tensor in parameters_of(optimizer):
        if tensor.grad is not None and tensor.grad._is_view():
            tensor.grad.zero_()
        else:
            tensor.grad = None


def _keep_precision(optimizer: Optimizer, states: Mapping[int, Any]) -> None:
    """`load_state_dict` narrows every state to its weight's dtype, an f32 master copy too."""
    tensors = parameters_of(optimizer)
    for index, theirs in states.items():
        ours = optimizer.state.get(tensors[index])
        if not isinstance(ours, dict):
            continue
        for key, value in theirs.items():
            if isinstance(now := ours.get(key), torch.Tensor) and isinstance(value, torch.Tensor):
                ours[key] = now if now.dtype == value.dtype else value.to(now.device)


def _state_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    states = (state for state in optimizer.state.values() if isinstance(state, Mapping))
    return [value for each in states for value in each.values() if isinstance(value, torch.Tensor)]
