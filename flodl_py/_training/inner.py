"""The state that each rank evolves for itself, and that a newcomer copies from one of them."""

from collections import Counter
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import xxhash
from torch.optim import Optimizer

from flodl_py._base.logs import get_logger
from flodl_py._training import tree
from flodl_py._training.inventory import Inventory
from flodl_py.errors import ConfigError
from flodl_py.worker._values import are_finite, are_zero, overwrite, to_host

# These say how this rank's device steps, and not what the step is.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable")
_OTHERS = ".others"  # stored beside the tensors' names, none of which begins with a dot
_IN_EXTRA_STATE = "pass it to join() in extra_state, with any scheduler of its own"


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {
            key: value.clone() if isinstance(value, torch.Tensor) else value
            for key, value in group.items()
            if key not in _LOCAL_SETTINGS
        }
        for group in optimizer.param_groups
    ]


def load_settings(optimizer: torch.optim.Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, theirs in zip(optimizer.param_groups, settings, strict=False):
        for key, value in theirs.items():
            if isinstance(group.get(key), torch.Tensor):
                group[key].fill_(float(value))  # a compiled step reads this very tensor
            else:
                group[key] = value


class Inner:
    """The optimizers' state, by tensor name, so that groups may be added in mid-run."""

    def __init__(self, optimizer: Optimizer, inventory: Inventory, extra: object) -> None:
        self._optimizer = optimizer
        self._inventory = inventory
        self._others = _OtherOptimizers(optimizer, inventory, extra)

    def _parameters(self) -> list[torch.Tensor]:
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    def steps_the_model(self, optimizer: torch.optim.Optimizer) -> bool:
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        return optimizer is self._optimizer or any(map(self._inventory.holds, tensors))

    def before_step(self, optimizer: Optimizer, epoch: int | None) -> None:
        """Call for any optimizer of the process."""
        if optimizer is not self._optimizer and self.steps_the_model(optimizer):
            self._others.before_step(optimizer, epoch)

    def names(self) -> list[str]:
        return list(map(self._inventory.name_of, self._parameters()))

    def state(self) -> dict[str, Any]:
        state = self._optimizer.state_dict()["state"]
        named = {name: state[index] for index, name in enumerate(self.names()) if index in state}
        return named | {_OTHERS: self._others.state()}

    def load(self, state: Mapping[str, Any]) -> None:
        self._others.load(state.get(_OTHERS, {}))
        ours = self._optimizer.state_dict()
        ours["state"] = {i: state[name] for i, name in enumerate(self.names()) if name in state}
        groups = list(self._optimizer.param_groups)
        self._optimizer.load_state_dict(ours)
        self._optimizer.param_groups[:] = groups  # the script may hold these very dicts

    def holds_no_work(self) -> bool:
        """Whether the gradients are empty or useless, as after a step that GradScaler skipped."""
        gradients = [p.grad for p in self._parameters() if p.grad is not None]
        return are_zero(gradients) or not are_finite(gradients)

    def drop_gradients(self) -> None:
        for optimizer in (self._optimizer, *self._others.live.values()):
            optimizer.zero_grad()

    def cleanse(self) -> bool:
        """Forget each state that holds NaN or infinity. Returns whether there was one."""
        states = (_tensors(each) for each in (self._optimizer, *self._others.live.values()))
        spoiled = [tensor for state in states if not are_finite(state) for tensor in state]
        # Zeroed and not removed, because some optimizers make their state only when they are built.
        for tensor in spoiled:
            tensor.zero_()
        return bool(spoiled)


class _OtherOptimizers:
    """Those that step the model beside the one given to `join`, around it, or in its place.

    Each shows itself only at its first step, so a state that arrives sooner is held until then.
    Across ranks it is known by a key made of its class and the tensors of its first group.
    """

    def __init__(self, joined: Optimizer, inventory: Inventory, extra: object) -> None:
        self.live: WeakValueDictionary[str, Optimizer] = WeakValueDictionary()  # a key's latest
        self._joined = joined
        self._inventory = inventory
        self._extra = extra
        self._keys: WeakKeyDictionary[Optimizer, str | None] = WeakKeyDictionary()
        # One that replaced another may be replaced each epoch, until it is seen to outlast one.
        self._only_in_epoch: dict[str, int | None] = {}
        self._held: dict[str, Any] = {}
        self._left_out: set[str] = set()
        self._warned: set[str] = set()

    def before_step(self, optimizer: Optimizer, epoch: int | None) -> None:
        if optimizer not in self._keys:
            self._discover(optimizer, epoch)
        elif key := self._keys[optimizer]:
            if self.live.get(key) is not optimizer:
                self._leave_out(key, "two of one class step the same tensors", _IN_EXTRA_STATE)
            elif self._only_in_epoch[key] != epoch:
                self._only_in_epoch[key] = None

    def state(self) -> dict[str, Any]:
        records = dict(self._held)
        for key, optimizer in self.live.items():
            state = optimizer.state
            named = {name: state[p] for name, p, _ in self._parameters(optimizer) if p in state}
            try:
                for name, value in named.items():
                    tree.flatten(value, name, {})
            except ConfigError as error:
                self._leave_out(key, str(error), "keep only such values in its state")
            records[key] = {
                "state": named,
                "settings": self._settings(optimizer),
                "only_in_epoch": self._only_in_epoch[key],
            }
        return {key: record for key, record in records.items() if key not in self._left_out}

    def load(self, records: Mapping[str, Any]) -> None:
        self._held = {key: each for key, each in records.items() if key not in self._only_in_epoch}
        for key, optimizer in self.live.items():
            if key in records and key not in self._left_out:
                self._restore(key, optimizer, records[key])

    def _discover(self, optimizer: Optimizer, epoch: int | None) -> None:
        if optimizer.state is self._joined.state or _contains(self._extra, optimizer):
            self._keys[optimizer] = None  # its state travels already
            return
        found = self._parameters(optimizer)
        names = sorted(name for name, _, group in found if group is found[0][2])
        digest = xxhash.xxh32_hexdigest(" ".join(names).encode())
        key = self._keys[optimizer] = f"{type(optimizer).__name__} of {names[0]} ({digest})"
        self.live[key] = optimizer
        held = self._held.pop(key, None)
        if held and held["only_in_epoch"] in (None, epoch):
            self._only_in_epoch[key] = held["only_in_epoch"]
            self._restore(key, optimizer, held)
        else:
            self._only_in_epoch[key] = epoch if held or key in self._only_in_epoch else None

    def _restore(self, key: str, optimizer: Optimizer, record: Mapping[str, Any]) -> None:
        """In place, since a wrapper may share the containers that `load_state_dict` replaces."""
        for name, parameter, group in self._parameters(optimizer):
            if name in record["state"]:
                on_host = () if group.get("fused") or group.get("capturable") else ("step",)
                optimizer.state[parameter] = _moved(record["state"][name], parameter, on_host)
        # They are not loaded, because the script may have set them for this very step.
        if record["settings"] != self._settings(optimizer):
            event = "an optimizer was given the run's state, but its rate or other settings differ"
            self._warn(event, key, fix=_IN_EXTRA_STATE)

    def _parameters(self, optimizer: Optimizer) -> list[tuple[str, torch.Tensor, dict[str, Any]]]:
        inventory = self._inventory
        pairs = ((p, group) for group in optimizer.param_groups for p in group["params"])
        return [(inventory.name_of(p), p, group) for p, group in pairs if inventory.holds(p)]

    def _settings(self, optimizer: Optimizer) -> list[dict[str, float]]:
        """The numbers in the groups that it does not share with the joined optimizer."""
        shared = set(map(id, self._joined.param_groups))
        return [
            {name: float(value) for name, value in settings.items() if type(value) in (int, float)}
            for settings, group in zip(settings_of(optimizer), optimizer.param_groups, strict=True)
            if id(group) not in shared
        ]

    def _leave_out(self, key: str, why: str, fix: str) -> None:
        self._left_out.add(key)
        self._warn("an optimizer's state is not copied or stored", key, why=why, fix=fix)

    def _warn(self, event: str, key: str, **fields: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            get_logger("training").warning(event, optimizer=key, **fields)


def _tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    states = (state for state in optimizer.state.values() if isinstance(state, Mapping))
    return [value for each in states for value in each.values() if isinstance(value, torch.Tensor)]


def _moved(value: Any, beside: torch.Tensor, on_host: Iterable[str]) -> Any:
    if isinstance(value, dict):
        return {k: v if k in on_host else _moved(v, beside, ()) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_moved(each, beside, ()) for each in value)
    return value.to(beside.device) if isinstance(value, torch.Tensor) else value


def _contains(extra: object, optimizer: Optimizer) -> bool:
    parts = extra.values() if isinstance(extra, Mapping) else extra if type(extra) is list else ()
    return extra is optimizer or any(_contains(part, optimizer) for part in parts)


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def check_extra(extra: object) -> None:
    if not (extra is None or _is_stateful(extra) or isinstance(extra, MutableMapping | list)):
        raise ConfigError(
            "extra_state must be a dict, a list, or an object with state_dict() and "
            f"load_state_dict(), to be updated in place, but is a {type(extra).__name__}."
        )


def extra_state(extra: Any) -> Any:
    if _is_stateful(extra):
        return extra.state_dict()
    if isinstance(extra, Mapping) and not isinstance(extra, Counter):
        return {key: extra_state(value) for key, value in extra.items()}
    return [extra_state(value) for value in extra] if isinstance(extra, list) else extra


def load_extra(extra: Any, state: Any) -> Any:
    """In place wherever it can be. Returns what takes the place of `extra`."""
    if _is_stateful(extra):
        if state is not None:
            extra.load_state_dict(state)
    elif isinstance(extra, MutableMapping) and isinstance(state, Mapping):
        for key, value in state.items():
            extra[key] = load_extra(extra.get(key), value)
    elif isinstance(extra, list) and isinstance(state, list):
        extra[:] = [
            load_extra(*pair) for pair in zip(extra + [None] * len(state), state, strict=False)
        ]
    elif isinstance(extra, torch.Tensor) and getattr(state, "shape", None) == extra.shape:
        overwrite(extra, to_host(state) if isinstance(state, torch.Tensor) else state)
    else:
        return state
    return extra
