"""The script's model as the weights see it: a fragment at a time, each a flat vector."""

from collections.abc import Collection, Mapping
from operator import attrgetter, call
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from flodl_py._localsgd.model_tensor import Fragment, ModelTensor, Vector
from flodl_py._reduce.dtypes import Array, DType
from flodl_py._reduce.wires import LOSSY
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.worker import _sparse
from flodl_py.worker._segments import Segments
from flodl_py.worker._staging import Staging, as_array, as_tensor, copy_all

_requires_grad = attrgetter("requires_grad")


class _Binding:
    """A fragment's pieces in the script's tensors, for as long as those keep their memory."""

    segments: Segments

    def __init__(self, tensors: TensorIndex, fragment: Fragment) -> None:
        items = [tensors.items[piece.item.name] for piece in fragment.pieces]
        self.views = [
            item.tensor.detach() if piece.rows is None else item.tensor.detach()[piece.rows]
            for item, piece in zip(items, fragment.pieces, strict=True)
        ]
        self.is_resizable = not all(item.is_weight for item in items)
        places = [item.places[0] for item in items if item.places]
        self._lookups = [holder.get for holder, _ in places], [key for _, key in places]
        self._key = self._read_key(tensors)

    def is_current(self, tensors: TensorIndex) -> bool:
        return self._key == self._read_key(tensors)

    def _read_key(self, tensors: TensorIndex) -> object:
        found: list[Any] = list(map(call, *self._lookups))
        try:
            return tensors.generation, list(map(torch.Tensor.data_ptr, found))
        except TypeError:  # the script has removed one
            return object()


class FlatModel:
    def __init__(self, tensors: TensorIndex) -> None:
        self._tensors = tensors
        self._bindings: WeakKeyDictionary[Fragment, _Binding] = WeakKeyDictionary()
        self._scratch: dict[torch.device, torch.Tensor] = {}
        self._staging = Staging()
        self._trainable: tuple[object, frozenset[str]] = None, frozenset()

    @property
    def items(self) -> Mapping[str, ModelTensor]:
        return self._tensors.items

    @property
    def absent(self) -> Collection[ModelTensor]:
        return self._tensors.absent

    @property
    def trainable(self) -> frozenset[str]:
        tensors = self._tensors
        key = tensors.generation, list(map(_requires_grad, tensors.weights))
        if key != self._trainable[0]:
            self._trainable = key, frozenset(n for n, x in tensors.items.items() if x.is_trainable)
        return self._trainable[1]

    @property
    def written(self) -> Collection[str]:
        return self._tensors.writes.recent

    def zeros(self, size: int, dtype: DType) -> Vector:
        """Written now, or page faults would slow each fragment's first window, and so the plan."""
        return np.full(size, 0, dtype)

    def keep(self, values: Array) -> Vector:
        return values

    def read(self, fragment: Fragment, out: Array) -> None:
        out[:] = self._to_host(self._segments(fragment).gather())

    @torch.inference_mode()
    def read_sparse(self, fragment: Fragment, old: Array) -> Array:
        change = self._segments(fragment).gather()
        change -= self._to_device(old, change.device)
        return LOSSY["sparse"].decode(self._to_host(_sparse.encode(change)), fragment.size)

    @torch.inference_mode()
    def write(self, fragment: Fragment, values: Array) -> None:
        segments = self._segments(fragment)
        segments.flat.copy_(self._to_device(values, segments.flat.device))
        segments.scatter()

    @torch.inference_mode()
    def rebase(self, fragment: Fragment, old: Array, new: Array) -> None:
        segments = self._segments(fragment)
        values = segments.gather()
        values -= self._to_device(old, values.device)
        values += self._to_device(new, values.device)
        segments.scatter()

    def release(self) -> None:
        """What it holds on a device, and of tensors that the script may go on to replace."""
        self._bindings.clear()
        self._scratch.clear()

    def _segments(self, fragment: Fragment) -> Segments:
        binding = self._bindings.get(fragment)
        if not (binding and binding.is_current(self._tensors)):
            binding = _Binding(self._tensors, fragment)
            devices = (view.device for view in binding.views if not view.is_cpu)
            flat = self._flat(fragment, next(devices, torch.device("cpu")))
            starts = [piece.start for piece in fragment.pieces]
            binding.segments = Segments(flat, binding.views, starts, binding.is_resizable)
            self._bindings[fragment] = binding
        return binding.segments

    def _flat(self, fragment: Fragment, device: torch.device) -> torch.Tensor:
        """All fragments share it, so it is good until the next one's turn."""
        nbytes = fragment.size * fragment.dtype.itemsize
        if device not in self._scratch or len(self._scratch[device]) < nbytes:
            self._bindings.clear()  # or they would keep the smaller one
            with torch.inference_mode(False):
                roomy = nbytes + nbytes // 8  # since the fragments differ a little
                self._scratch[device] = torch.empty(roomy, dtype=torch.uint8, device=device)
        return self._scratch[device][:nbytes].view(as_tensor(np.empty(0, fragment.dtype)).dtype)

    def _to_host(self, tensor: torch.Tensor) -> Array:
        return self._staging.arrays([tensor], fetch=True)[0]

    def _to_device(self, values: Array, device: torch.device) -> torch.Tensor:
        source = as_tensor(values)
        if device.type == "cpu":
            return source
        staged = self._staging.slot("round", values.nbytes).view(source.dtype)
        as_array(staged)[:] = values
        for event in copy_all([(target := torch.empty_like(staged, device=device), staged)]):
            event.synchronize()  # before the staging is written again
        return target
