"""The tensors of a model, each once, however many names it has."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from flodl_py._base.logs import get_logger
from flodl_py._localsgd.spec import Description
from flodl_py._localsgd.weights import ModelTensor
from flodl_py._reduce.dtypes import BY_NAME, Array
from flodl_py.errors import ConfigError
from flodl_py.worker._staging import Staging
from flodl_py.worker._values import overwrite, to_host


@dataclass
class Item(ModelTensor):
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def tensor(self) -> torch.Tensor:
        """Looked up each time, because a module may assign a new tensor to a buffer."""
        tensor = getattr(*self.places[0])
        if not isinstance(tensor, torch.Tensor) or _kind(tensor) != (self.dtype.name, self.shape):
            now = Description(*_kind(tensor)) if isinstance(tensor, torch.Tensor) else tensor
            raise ConfigError(
                f"The model's {self.name!r} was {Description(self.dtype.name, self.shape)} at "
                f"join(), but is now {now}. Call join() after the model has its final form."
            )
        return tensor

    @property
    def is_trainable(self) -> bool:
        return any(getattr(*place).requires_grad for place in self.places)

    def read(self) -> Array:
        return to_host(self.tensor)

    def overwrite(self, values: Array) -> None:
        overwrite(self.tensor, values)


def _kind(tensor: torch.Tensor) -> tuple[str, tuple[int, ...]]:
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)


class TensorIndex:
    def __init__(self, model: nn.Module) -> None:
        self.items: dict[str, Item] = {}
        self.descriptions: dict[str, Description] = {}  # under every name
        self._names: dict[int, str] = {}  # by the tensor's id
        self._staging = Staging()
        by_memory: dict[Hashable, Item] = {}
        for prefix, module in model.named_modules(remove_duplicate=False):
            # torch.compile's wrapper is no part of the model's own names.
            path = [part for part in prefix.split(".") if part not in ("", "_orig_mod")]
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                get_logger("training").warning(
                    "a module's get_extra_state() is not shared, stored or exported",
                    module=".".join(path),
                )
            # Non-persistent buffers are caches, and no part of a state_dict.
            skipped = module._non_persistent_buffers_set
            buffers = {key: value for key, value in module._buffers.items() if key not in skipped}
            for key, tensor in {**module._parameters, **buffers}.items():
                if tensor is not None:
                    name = ".".join([*path, key])
                    item = by_memory.setdefault(_memory(name, tensor), _item(name, tensor))
                    item.places.append((module, key))
                    self.items[item.name], self._names[id(tensor)] = item, item.name
                    tied_to = "" if item.name == name else item.name
                    self.descriptions[name] = Description(*_kind(tensor), tied_to)

    def named(self, names: Iterable[str]) -> list[torch.Tensor]:
        return [self.items[name].tensor for name in names]

    def stage(self, items: Sequence[Item], *, fetch: bool) -> list[Array]:
        return self._staging.arrays([item.tensor for item in items], fetch=fetch)

    def write_back(self, items: Sequence[Item]) -> None:
        self._staging.write_back([item.tensor for item in items])

    def holds(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._names

    def name_of(self, parameter: torch.Tensor) -> str:
        if id(parameter) not in self._names:
            raise ConfigError(
                f"The optimizer steps a {Description(*_kind(parameter))} that is not in the model, "
                "so it would differ from rank to rank. Register it with the model, or pass join() "
                "an nn.ModuleList of all that is trained."
            )
        return self._names[id(parameter)]


def _memory(name: str, tensor: torch.Tensor) -> Hashable:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ConfigError(f"The model's {name!r} has no values yet. Initialise it before join().")
    if hasattr(tensor, "device_mesh"):  # its class is slow to import
        raise ConfigError(
            f"The model's {name!r} is a DTensor, but a rank must hold the whole model. Leave out "
            "fully_shard and tensor parallelism, or use the torch.distributed backend."
        )
    if tensor.layout is not torch.strided or _kind(tensor)[0] not in BY_NAME:
        raise ConfigError(f"The model's {name!r} is {tensor.type()}, which a round cannot carry.")
    return (tensor.device, tensor.data_ptr() or id(tensor), _kind(tensor), tensor.stride())


def _item(name: str, tensor: torch.Tensor) -> Item:
    dtype, shape = _kind(tensor)
    continuous = tensor.is_floating_point() or tensor.is_complex()
    return Item(name, BY_NAME[dtype], shape, isinstance(tensor, nn.Parameter) and continuous)
