"""Nested Python values as JSON plus named arrays, since nothing here is ever pickled.

Every value but None, a bool, a string and a modest number becomes a pair: [tag, content].
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from flodl_py._reduce.dtypes import NAMES, Array
from flodl_py.errors import ConfigError
from flodl_py.worker._staging import as_tensor
from flodl_py.worker._values import to_host

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}


def flatten(value: object, name: str, arrays: dict[str, Array], lenient: bool = False) -> Any:
    """Copies of the tensors go into `arrays`, under names that begin with `name`.

    If `lenient`, a mapping's entries that cannot be carried, such as functions, are left out.
    """
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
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


def _array(value: torch.Tensor | Array | np.generic, name: str) -> tuple[str, Array]:
    if isinstance(value, torch.Tensor):
        try:
            return "tensor", to_host(value.to_dense(), copy=True)
        except (TypeError, RuntimeError):
            raise _cannot_carry(name, value.type()) from None
    if value.dtype not in NAMES:
        raise _cannot_carry(name, f"numpy {value.dtype}")
    return "array" if isinstance(value, np.ndarray) else "scalar", np.array(value, order="C")


def _cannot_carry(name: str, kind: str) -> ConfigError:
    return ConfigError(
        f"{name} is a {kind}, which cannot be sent or stored without pickle. Use tensors, arrays, "
        "numbers, strings and bytes, in dicts, lists, tuples and sets."
    )


def rebuild(tree: Any, arrays: Mapping[str, Array]) -> Any:
    if not isinstance(tree, list):
        return tree
    tag, content = tree
    match tag:
        case "tensor":
            return as_tensor(arrays[content])
        case "array":
            return arrays[content]
        case "scalar":
            return arrays[content][()]
        case "int":
            return int(content, 16)
        case "float":
            return float(content)
        case "bytes":
            return bytes.fromhex(content)
        case "dict" | "counter":
            pairs = {rebuild(key, arrays): rebuild(item, arrays) for key, item in content}
            return Counter(pairs) if tag == "counter" else pairs
    return _SEQUENCES[tag](rebuild(item, arrays) for item in content)
