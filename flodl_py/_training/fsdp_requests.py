"""What the first member of a sharded group asks of all members, itself among them.

Each member works on its own shards, so none needs to know which rows another holds.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from msgspec import Struct

from flodl_py._base.limits import MIB
from flodl_py._localsgd.lazy_array import LazyArray, Values, flat_pieces
from flodl_py._localsgd.spec import Description
from flodl_py._reduce.dtypes import BY_NAME, NAMES, Array, DType
from flodl_py._training.ddp_channel import DdpChannel
from flodl_py._training.ddp_model import Layout, Rows
from flodl_py.worker import _shards
from flodl_py.worker._staging import as_tensor

_BLOCK_BYTES = 8 * MIB  # of one tensor, in one request


class _Request(Struct, tag=True, array_like=True):
    pass


class Read(_Request):
    layout: Layout
    of_optimizer: bool = False


class Write(_Request):
    layout: Layout
    of_optimizer: bool = False


class Rebase(_Request):
    layout: Layout


class AreFinite(_Request):
    names: list[str]


class IndexState(_Request):
    """Name the optimizers' sharded tensors, for the reads that follow."""


class BeginLoad(_Request):
    """Make room for this state of the optimizers, whose tensors are written next."""

    tree: Any
    arrays: dict[str, Description]


class EndLoad(_Request):
    pass


class Cleanse(_Request):
    pass


class HoldsNoWork(_Request):
    pass


class FollowTheModel(_Request):
    begins: bool


Transfer: TypeAlias = Read | Write | Rebase
OptimizerRequest: TypeAlias = (
    IndexState | BeginLoad | EndLoad | Cleanse | HoldsNoWork | FollowTheModel
)
Request: TypeAlias = Transfer | AreFinite | OptimizerRequest


class Ask(Protocol):
    def __call__(self, request: Request, /, *arrays: Array) -> Any:
        """The arrays are a transfer's, each of its layout's size and dtype."""


def transfer(
    request: Transfer, tensors: Mapping[str, torch.Tensor], channel: DdpChannel, *arrays: Array
) -> None:
    """Only the first member gives the `arrays`."""
    layout = request.layout
    count = 2 if isinstance(request, Rebase) else 1
    arrays = arrays or tuple(np.empty(layout.size, BY_NAME[layout.dtype]) for _ in range(count))
    if isinstance(request, Read):
        arrays[0].fill(0)
    else:
        channel.share_arrays(arrays)
    flats = list(map(as_tensor, arrays))
    for name, span, start in layout.rows:
        tensor, first = tensors[name], span[0] if span else 0
        shape = (span[1] - first, *tensor.shape[1:]) if span else tensor.shape
        blocks = [flat[start : start + math.prod(shape)].view(shape) for flat in flats]
        if isinstance(request, Write):
            _shards.write(tensor, first, *blocks)
        elif isinstance(request, Rebase):
            _shards.rebase(tensor, first, *blocks)
        elif _shards.is_first_copy(tensor) if _shards.is_sharded(tensor) else channel.is_primary:
            _shards.read(tensor, first, *blocks)
    if isinstance(request, Read):
        channel.merge(arrays[0])


def gathered(
    ask: Ask, name: str, dtype: DType, shape: tuple[int, ...], *, of_optimizer: bool
) -> LazyArray:
    def pieces() -> Iterator[Array]:
        for layout in _blocks(name, dtype, shape):
            ask(Read(layout, of_optimizer), block := np.empty(layout.size, dtype))
            yield block

    return LazyArray(dtype, shape, pieces)


def scatter(ask: Ask, name: str, values: Values, *, of_optimizer: bool) -> None:
    pieces, rest = flat_pieces(values), np.empty(0, values.dtype)
    for layout in _blocks(name, values.dtype, values.shape):
        block, done = np.empty(layout.size, values.dtype), 0
        while done < layout.size:
            rest = rest if len(rest) else next(pieces)
            taken, rest = rest[: layout.size - done], rest[layout.size - done :]
            block[done : (done := done + len(taken))] = taken
        ask(Write(layout, of_optimizer), block)


def _blocks(name: str, dtype: DType, shape: tuple[int, ...]) -> Iterator[Layout]:
    if not shape:
        yield Layout(NAMES[dtype], 1, [Rows(name)])
    elif row := math.prod(shape[1:]):
        step = max(_BLOCK_BYTES // (row * dtype.itemsize), 1)
        for first in range(0, shape[0], step):
            stop = min(first + step, shape[0])
            yield Layout(NAMES[dtype], (stop - first) * row, [Rows(name, (first, stop))])
