"""A sharded model's optimizers as the first member sees them: with a state of whole tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from flodl_py._localsgd.lazy_array import LazyArray, Values
from flodl_py._localsgd.snapshot import OPTIMIZER
from flodl_py._localsgd.spec import Description
from flodl_py._reduce.dtypes import BY_NAME, NAMES
from flodl_py._training import fsdp_requests as r
from flodl_py._training.ddp_channel import DdpChannel
from flodl_py._training.inner_optimizer import InnerOptimizer
from flodl_py._training.master_weights import may_hold_copies
from flodl_py._training.optimizer_settings import parameters_of
from flodl_py._training.state_codec import UNREAD, rebuild
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.errors import ConfigError
from flodl_py.worker._pieces import dtype_of
from flodl_py.worker._shards import is_cut_in_blocks, is_sharded, local_part, zeros_beside
from flodl_py.worker._values import are_finite, are_zero

_Path: TypeAlias = tuple[Any, ...]


class ShardedOptimizer(InnerOptimizer):
    """The first member calls what it overrides, and then every member calls `serve`."""

    def __init__(
        self,
        given: Sequence[Optimizer],
        tensors: TensorIndex,
        extra: object,
        channel: DdpChannel,
        ask: r.Ask,
    ) -> None:
        super().__init__(given, tensors, extra)
        self.named: dict[str, torch.Tensor] = {}  # of the state that is being read or written
        self._channel = channel
        self._ask = ask
        self._incoming: Any = None
        self._following = contextlib.ExitStack()
        self._checked: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # how many states

    def after_step(self, optimizer: Optimizer) -> None:
        """On every member, so that a state is refused as it is made, and not as it is saved."""
        if self._checked.get(optimizer) != len(optimizer.state):
            self._check(optimizer)
            self._checked[optimizer] = len(optimizer.state)

    def state(self) -> dict[str, Any]:
        for optimizer in self._all():
            self._check(optimizer)
        state: dict[str, Any] = self._ask(r.IndexState())
        return state

    def load_stored(self, tree: Any, arrays: Mapping[str, Values]) -> None:
        own = ((name, x) for name, x in arrays.items() if name.startswith(OPTIMIZER))
        self._ask(r.BeginLoad(tree, {n: Description(NAMES[x.dtype], x.shape) for n, x in own}))
        for name in self.named:
            r.scatter(self._ask, name, arrays[name], of_optimizer=True)
        self._ask(r.EndLoad())

    def holds_no_work(self) -> bool:
        return bool(self._ask(r.HoldsNoWork()))

    def cleanse(self) -> bool:
        return bool(self._ask(r.Cleanse()))

    @contextlib.contextmanager
    def following_the_model(self) -> Iterator[None]:
        if has_copies := any(map(may_hold_copies, self._all())):
            self._ask(r.FollowTheModel(begins=True))
        yield
        if has_copies:
            self._ask(r.FollowTheModel(begins=False))

    def following_own_part(self) -> contextlib.AbstractContextManager[None]:
        return super().following_the_model()

    def serve(self, request: r.OptimizerRequest) -> object:
        match request:
            case r.IndexState():
                self.named = {}
                return _mapped(super().state(), self._index)
            case r.BeginLoad(tree, arrays):
                self._make_room(tree, arrays)
            case r.EndLoad():
                state, self._incoming, self.named = self._incoming, None, {}
                self.load(state)
            case r.HoldsNoWork():
                weights = parameters_of(*self._given)
                own = [local_part(each.grad) for each in weights if each.grad is not None]
                has_work, is_spoiled = self._channel.any([not are_zero(own), not are_finite(own)])
                return is_spoiled or not has_work
            case r.Cleanse():
                return self._cleanse()
            case r.FollowTheModel(begins=True):
                self._following.enter_context(self.following_own_part())
            case r.FollowTheModel():
                self._following.close()
        return None

    def _check(self, optimizer: Optimizer) -> None:
        for weight, state in optimizer.state.items():
            if is_sharded(weight) and (why := next(filter(None, map(_flaw, _tensors(state))), "")):
                raise ConfigError(
                    f"The {type(optimizer).__name__}'s state for {self._tensors.name_of(weight)!r} "
                    f"holds {why}, so it cannot be put together for a checkpoint or another rank. "
                    "Use an optimizer that makes its state with torch.zeros_like(weight)."
                )

    def _index(self, path: _Path, value: Any) -> object:
        if not is_sharded(value):
            return value
        name, dtype = "/".join(map(str, path)), dtype_of(value)
        assert dtype is not None
        self.named[name] = value
        return r.gathered(self._ask, name, dtype, tuple(value.shape), of_optimizer=True)

    def _make_room(self, tree: Any, described: Mapping[str, Description]) -> None:
        self.named, items = {}, self._tensors.items
        for optimizer in self._given:
            optimizer.state.clear()
        unread = {
            name: LazyArray(BY_NAME[each.dtype], each.shape, partial(_refuse_array, name))
            for name, each in described.items()
        }
        names = {id(each): name for name, each in unread.items()}

        def make(path: _Path, value: Any) -> object:
            if (name := names.get(id(value))) is None:
                return value
            weight = next((items[key].tensor for key in path if key in items), None)
            dtype = getattr(torch, described[name].dtype)
            self.named[name] = zeros_beside(weight, value.shape, dtype)
            return self.named[name]

        self._incoming = _mapped(rebuild(tree, unread, UNREAD), make)

    def _cleanse(self) -> bool:
        states = [list(map(local_part, _tensors(each.state))) for each in self._all()]
        spoiled = self._channel.any([not are_finite(state) for state in states])
        with self.following_own_part():
            for state, is_spoiled in zip(states, spoiled, strict=True):
                for tensor in state if is_spoiled else ():
                    tensor.zero_()
        return any(spoiled)


def _mapped(tree: Any, function: Callable[[_Path, Any], object], path: _Path = ()) -> Any:
    if isinstance(tree, dict):
        return {key: _mapped(each, function, (*path, key)) for key, each in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(each, function, (*path, at)) for at, each in enumerate(tree))
    return function(path, tree)


def _tensors(tree: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    _mapped(tree, lambda _, value: leaves.append(value))
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def _flaw(state: Any) -> str:
    """Of a tensor in the state of a sharded weight, or "" if it can be gathered."""
    if not is_sharded(state):
        return "a plain tensor, which may be of one member's shard" if state.numel() > 1 else ""
    if dtype_of(state) is None or not is_cut_in_blocks(state):
        return f"a DTensor of {state.dtype} with placements {state.placements}"
    return ""


def _refuse_array(name: str) -> NoReturn:
    raise ConfigError(f"{name} is a numpy value, which a sharded optimizer cannot be given.")
