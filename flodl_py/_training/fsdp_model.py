"""A sharded model as its first member sees it: whole tensors, a few rows at a time.

What the weights keep beside the model is in files, so no member's memory holds a model's worth.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import torch

from flodl_py._localsgd.inventory import Inventory
from flodl_py._localsgd.lazy_array import Values, converted
from flodl_py._localsgd.model_tensor import Fragment, ModelTensor, Vector
from flodl_py._reduce.dtypes import Array, DType
from flodl_py._reduce.wires import LOSSY
from flodl_py._training import fsdp_requests as r
from flodl_py._training.ddp_channel import DdpChannel
from flodl_py._training.ddp_model import Layout, MemberModel
from flodl_py._training.file_vector import Copies, FileVector
from flodl_py._training.spool import Spool
from flodl_py._training.tensor_index import Item, TensorIndex
from flodl_py.errors import ConfigError
from flodl_py.worker import _sparse
from flodl_py.worker._shards import is_sharded
from flodl_py.worker._staging import as_array, as_tensor


@dataclass(eq=False)
class ShardedItem(Item):
    ask: r.Ask = field(kw_only=True)

    def read(self) -> Values:
        if not is_sharded(self.tensor):
            return super().read()
        return r.gathered(self.ask, self.name, self.dtype, self.shape, of_optimizer=False)

    def overwrite(self, values: Values) -> None:
        values = converted(values, self.dtype, self.shape)
        r.scatter(self.ask, self.name, values, of_optimizer=False)


class ShardedIndex(TensorIndex):
    may_be_sharded = True

    def __init__(self, model: torch.nn.Module, trained: Iterable[torch.Tensor], ask: r.Ask) -> None:
        self._ask = ask
        super().__init__(model, trained)

    def are_finite(self, names: list[str]) -> bool:
        return bool(self._ask(r.AreFinite(names)))

    def propose(self) -> NoReturn:
        raise _cannot_change(self._proposed())

    def adopt(self, inventory: Inventory) -> None:
        ours, theirs = self._survey.descriptions, inventory.tensors
        if names := {name for name in ours | theirs if ours.get(name) != theirs.get(name)}:
            raise _cannot_change(names)
        super().adopt(inventory)

    def _new_item(self, name: str, dtype: DType, shape: tuple[int, ...], is_weight: bool) -> Item:
        return ShardedItem(name, dtype, shape, is_weight, ask=self._ask)


class ShardedModel(MemberModel):
    def __init__(self, tensors: TensorIndex, channel: DdpChannel, ask: r.Ask) -> None:
        super().__init__(tensors, channel)
        self._ask = ask
        self._copies = Copies(sum(x.size * x.wide.itemsize for x in tensors.items.values()))

    def zeros(self, size: int, dtype: DType) -> Vector:
        return FileVector(Spool(), size, dtype)

    def keep(self, values: Array) -> Vector:
        return self._copies.of(values)

    def read(self, fragment: Fragment, out: Array) -> None:
        self._ask(r.Read(Layout.of(fragment)), out)

    def read_sparse(self, fragment: Fragment, old: Array) -> Array:
        self.read(fragment, change := np.empty_like(old))
        change -= old
        return LOSSY["sparse"].decode(as_array(_sparse.encode(as_tensor(change))), fragment.size)

    def write(self, fragment: Fragment, values: Array) -> None:
        self._ask(r.Write(Layout.of(fragment)), values)

    def rebase(self, fragment: Fragment, old: Array, new: Array) -> None:
        self._ask(r.Rebase(Layout.of(fragment)), old, new)

    def _replicated(self) -> Iterable[ModelTensor]:
        return (item for item in self._tensors.items.values() if not is_sharded(item.tensor))


def _cannot_change(names: Iterable[str]) -> ConfigError:
    return ConfigError(
        f"A script has added, removed or resized {min(names)!r}, but a sharded model must keep the "
        "tensors that it joined with. Make the change before fully_shard, and freeze what is not "
        "trained yet."
    )
