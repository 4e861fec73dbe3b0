"""Nested Python values as JSON plus named arrays, since nothing here is ever pickled.

Every value but None, a bool, a string and a modest number becomes a pair: [tag, content].
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch

from flodl_py._localsgd.lazy_array import PIECE_BYTES, LazyArray, Values, whole
from flodl_py._reduce.dtypes import NAMES
from flodl_py.errors import ConfigError
from flodl_py.worker._pieces import dtype_of, host_pieces, view_of
from flodl_py.worker._shards import is_sharded
from flodl_py.worker._staging import as_tensor
from flodl_py.worker._values import overwrite, to_host

UNREAD = object()  # for `rebuild`

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
_COPIED_VALUES = 64  # up to here a tensor may be a setting, which is compared after it has changed


def flatten(value: object, name: str, arrays: dict[str, Values], lenient: bool = False) -> Any:
    """The tensors go into `arrays`, under names that begin with `name`.

    Only small ones are copied, so the arrays are good until the script goes on.
    If `lenient`, a mapping's entries that cannot be carried, such as functions, are left out.
    """
    if isinstance(value, torch.Tensor | LazyArray | np.ndarray | np.generic):
        key = name
        while key in arrays:
            key += "'"
        tag, arrays[key] = _array(value, name)
        return [tag, key]
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else ["int", hex(value)]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else ["float", repr(value)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, Mapping):
        pairs = []
        for key, item in value.items():
            try:
                pairs.append(
                    [flatten(key, name, arrays), flatten(item, f"{name}/{key}", arrays, lenient)]
                )
            except ConfigError:
                if not lenient:
                    raise
        return ["counter" if isinstance(value, Counter) else "dict", pairs]
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            items = enumerate(value)  # type: ignore[arg-type, var-annotated]
            return [
                tag,
                [flatten(item, f"{name}/{index}", arrays, lenient) for index, item in items],
            ]
    raise _cannot_carry(name, type(value).__name__)


def _array(value: torch.Tensor | Values | np.generic, name: str) -> tuple[str, Values]:
    if isinstance(value, LazyArray):  # a sharded tensor, which is gathered as it is read
        return "tensor", value
    if isinstance(value, torch.Tensor):
        return "tensor", _tensor_values(value, name)
    if value.dtype not in NAMES:
        raise _cannot_carry(name, f"numpy {value.dtype}")
    make = np.array if value.size <= _COPIED_VALUES else np.asarray
    return "array" if isinstance(value, np.ndarray) else "scalar", make(value, order="C")


def _tensor_values(tensor: torch.Tensor, name: str) -> Values:
    if is_sharded(tensor):  # reading it would be a collective
        raise ConfigError(
            f"{name} is a DTensor, but only the model's and its optimizers' may be sharded. Give "
            "join() a sharded module among its models, and every optimizer that steps one."
        )
    if (dtype := dtype_of(tensor)) is None:
        raise _cannot_carry(name, tensor.type())
    if tensor.numel() <= _COPIED_VALUES:
        try:
            return to_host(tensor.to_dense(), copy=True)
        except (TypeError, RuntimeError):
            raise _cannot_carry(name, tensor.type()) from None
    if (view := view_of(tensor)) is not None:
        return view
    return LazyArray(dtype, tuple(tensor.shape), lambda: host_pieces(tensor, PIECE_BYTES))


def _cannot_carry(name: str, kind: str) -> ConfigError:
    return ConfigError(
        f"{name} is a {kind}, which cannot be sent or stored without pickle. Use tensors, arrays, "
        "numbers, strings and bytes, in dicts, lists, tuples and sets."
    )


def rebuild(tree: Any, arrays: Mapping[str, Values], like: Any = None) -> Any:
    """`like` may say where large tensors go, so that they are never all in host memory twice.

    It has the value's dicts and lists. A tensor in it is overwritten and stands in the result, and
    a device takes all the tensors from there down. With `UNREAD`, they stay as the arrays are.
    """
    if not isinstance(tree, list):
        return tree
    tag, content = tree
    match tag:
        case "tensor":
            return arrays[content] if like is UNREAD else _placed(arrays[content], like)
        case "array":
            return whole(arrays[content])
        case "scalar":
            return whole(arrays[content])[()]
        case "int":
            return int(content, 16)
        case "float":
            return float(content)
        case "bytes":
            return bytes.fromhex(content)
        case "dict" | "counter":
            keys = ((rebuild(key, arrays), item) for key, item in content)
            pairs = {key: rebuild(item, arrays, _part(like, key)) for key, item in keys}
            return Counter(pairs) if tag == "counter" else pairs
    return _SEQUENCES[tag](rebuild(x, arrays, _part(like, at)) for at, x in enumerate(content))


def _part(like: Any, key: Any) -> Any:
    if isinstance(like, Mapping):
        return like.get(key)
    if isinstance(like, list):
        return like[key] if isinstance(key, int) and 0 <= key < len(like) else None
    return like if like is UNREAD or isinstance(like, torch.device) else None


def _placed(values: Values, like: Any) -> torch.Tensor:
    array = whole(values)
    if array.size > _COPIED_VALUES:
        if isinstance(like, torch.device):
            return as_tensor(array).to(like)
        is_dense = type(like) in (torch.Tensor, torch.nn.Parameter) and like.layout is torch.strided
        if is_dense and (dtype_of(like), like.shape) == (array.dtype, array.shape):
            overwrite(like, array)
            return cast(torch.Tensor, like)
    return as_tensor(array)
