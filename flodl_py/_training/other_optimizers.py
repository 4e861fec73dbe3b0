"""The state of optimizers that `join` was not given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
import xxhash
from torch.optim import Optimizer

from flodl_py._base.logs import get_logger
from flodl_py._training import state_codec
from flodl_py._training.extra_state import parts_of
from flodl_py._training.instances import instances_of
from flodl_py._training.optimizer_settings import settings_of
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.errors import ConfigError

_GIVE_IT = "pass join() a list of the optimizers, and one of their schedulers"


class OtherOptimizers:
    """Those that step the model beside the one given to `join`, around it, or in its place.

    One may be built as late as its first step, so a state that arrives sooner is held until then.
    Across ranks it is known by a key made of its class and the tensors of its first group.
    """

    def __init__(self, joined: Sequence[Optimizer], tensors: TensorIndex, extra: object) -> None:
        self.live: WeakValueDictionary[str, Optimizer] = WeakValueDictionary()  # a key's latest
        self._joined = joined
        self._tensors = tensors
        self._extra = extra
        self._keys: WeakKeyDictionary[Optimizer, str] = WeakKeyDictionary()
        self._stepped_in: dict[str, int | None] = {}  # which epoch, last
        self._held: dict[str, Any] = {}
        self._older: WeakSet[Optimizer] = WeakSet()  # than the states that are held
        self._left_out: set[str] = set()
        self._warned: set[str] = set()

    def before_step(self, optimizer: Optimizer, epoch: int | None) -> None:
        if optimizer not in self._keys:
            self._discover(optimizer, epoch)
        elif key := self._keys[optimizer]:
            if self.live.get(key) is not optimizer:
                self._leave_out(key, "two of one class step the same tensors", _GIVE_IT)
            self._stepped_in[key] = epoch

    def state(self) -> dict[str, Any]:
        records = dict(self._held)
        for key, optimizer in self.live.items():
            state = optimizer.state
            named = {name: state[p] for name, p, _ in self._parameters(optimizer) if p in state}
            try:
                for name, value in named.items():
                    state_codec.flatten(value, name, {})
            except ConfigError as error:
                self._leave_out(key, str(error), "keep only such values in its state")
            records[key] = {
                "state": named,
                "settings": self._settings(optimizer),
                "epoch": self._stepped_in[key],
            }
        return {key: record for key, record in records.items() if key not in self._left_out}

    def load(self, records: Mapping[str, Any]) -> None:
        self._held = {key: each for key, each in records.items() if key not in self._stepped_in}
        if self._held:
            self._older = WeakSet(instances_of(Optimizer))
            for optimizer in self._older:
                if optimizer not in self._keys and (key := self._key_of(optimizer)) in self._held:
                    self._load_state(optimizer, self._held[key])
        for key, optimizer in self.live.items():
            if key in records and key not in self._left_out:
                self._restore(key, optimizer, records[key])

    def warn_of_unclaimed(self) -> None:
        """After an epoch of this rank's, in which any that the run still uses has stepped."""
        latest = max(self._held, key=lambda key: self._held[key]["epoch"] or 0, default=None)
        if latest and not self._stepped_in:
            event = "the run had another optimizer, which this rank's script has not made"
            self._warn(event, latest, fix="Make it whenever it is missing, not in one epoch only.")

    def _discover(self, optimizer: Optimizer, epoch: int | None) -> None:
        key = self._keys[optimizer] = self._key_of(optimizer)
        if not key:
            return
        self.live[key], self._stepped_in[key] = optimizer, epoch
        held = self._held.pop(key, None)
        # One that the script built for a later epoch starts empty, as it would in one process.
        if held and (optimizer in self._older or held["epoch"] == epoch):
            self._restore(key, optimizer, held)

    def _key_of(self, optimizer: Optimizer) -> str:
        """Empty if its state travels already, or is of no tensor of the run's."""
        found = self._parameters(optimizer)
        if not found or any(part is optimizer for part in parts_of(self._extra)):
            return ""
        if any(optimizer.state is each.state for each in self._joined):
            return ""
        names = sorted(name for name, _, group in found if group is found[0][2])
        digest = xxhash.xxh32_hexdigest(" ".join(names).encode())
        return f"{type(optimizer).__name__} of {names[0]} ({digest})"

    def _load_state(self, optimizer: Optimizer, record: Mapping[str, Any]) -> None:
        """In place, since a wrapper may share the containers that `load_state_dict` replaces."""
        for name, parameter, group in self._parameters(optimizer):
            if name in record["state"]:
                on_host = () if group.get("fused") or group.get("capturable") else ("step",)
                optimizer.state[parameter] = _moved(record["state"][name], parameter, on_host)

    def _restore(self, key: str, optimizer: Optimizer, record: Mapping[str, Any]) -> None:
        self._load_state(optimizer, record)
        # They are not loaded, because the script may have set them for this very step.
        if record["settings"] != self._settings(optimizer):
            event = "an optimizer was given the run's state, but its rate or other settings differ"
            self._warn(event, key, fix=_GIVE_IT)

    def _parameters(self, optimizer: Optimizer) -> list[tuple[str, torch.Tensor, dict[str, Any]]]:
        groups = getattr(optimizer, "param_groups", ())  # one may be under construction
        pairs = ((p, group) for group in groups for p in group["params"])
        return [(name, p, group) for p, group in pairs if (name := self._tensors.name_of(p))]

    def _settings(self, optimizer: Optimizer) -> list[dict[str, float]]:
        """The numbers in the groups that it does not share with the joined optimizer."""
        shared = {id(group) for each in self._joined for group in each.param_groups}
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


def _moved(value: Any, beside: torch.Tensor, on_host: Iterable[str]) -> Any:
    if isinstance(value, dict):
        return {k: v if k in on_host else _moved(v, beside, ()) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_moved(each, beside, ()) for each in value)
    return value.to(beside.device) if isinstance(value, torch.Tensor) else value
