"""The outer steps that a donor takes after its snapshot, as bytes, for a newcomer to take again.

A record is the length of its head, the head, and the result of each of the window's rounds. A mean
that a lossy wire has rounded is kept in that wire's form, so the log is as small as the windows.
"""

import zlib
from collections.abc import Iterator

import msgspec
import numpy as np

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.flat_buffer import same_bits
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.outer_step import Nesterov, Outer, Rescaled, SlowMo
from flodl_py._localsgd.pseudo_gradient import PseudoGradient
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.rotation import Turn
from flodl_py._localsgd.spool import Spool
from flodl_py._reduce.dtypes import F32, U8, Array, Bytes
from flodl_py._reduce.wires import LOSSY, Wire

_OUTERS: dict[str, type[SlowMo | Nesterov]] = {x.__name__: x for x in (SlowMo, Nesterov, Rescaled)}
_LENGTH = np.dtype("<i8")


class _Head(msgspec.Struct, frozen=True):
    digest: int  # of the anchors before the step
    state: ReplicatedState  # after it
    turn: Turn
    wire: Wire
    mean_moved: float
    outer: tuple[str, float, float] | None
    copies: tuple[str, ...]  # buffers that a rank replaced


def record(step: a.OuterStep, wire: Wire, digest: int, state: ReplicatedState) -> Iterator[Bytes]:
    mean, outer = step.mean, step.outer
    named = (type(outer).__name__, outer.lr, outer.momentum) if outer else None
    copies = tuple(mean.buffers.copies) if mean.buffers else ()
    head = _Head(digest, state, mean.turn, wire, step.mean_moved, named, copies)
    yield from _sized(np.frombuffer(zlib.compress(msgspec.msgpack.encode(head), 1), U8))
    for arrays in _lanes(mean):
        values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        payload = values.view(U8)
        if wire in LOSSY and values.dtype == F32 and len(values):
            coded = LOSSY[wire].encode(values)
            is_smaller = len(coded) < len(payload)
            if is_smaller and same_bits(_decode(wire, coded, len(values)), values).all():
                payload = coded
        yield from _sized(payload)


async def replay(local: LocalState, spool: Spool, offset: int) -> int | None:
    """Take the step that is recorded there. Gives the next offset, or None if it does not fit."""
    text, offset = _read_sized(spool, offset)
    head, own = msgspec.msgpack.decode(zlib.decompress(text.data), type=_Head), local.replicated
    state = head.state
    if state.inventory != own.inventory:
        return None
    if (state.shared, state.written) != (own.shared, own.written):
        await a.Share(state.shared, state.written)
    if await a.ReadDigest() != head.digest:
        await a.Share(own.shared, own.written)
        return None
    mean = await a.Capture(msgspec.structs.replace(head.turn, is_sparse=False), trains_on=False)
    await a.Subtract(mean)  # only for arrays of the right kinds
    if mean.buffers:
        mean.buffers.offer_copies(dict.fromkeys(head.copies, -1), local.rank)
    for arrays in _lanes(mean):
        payload, offset = _read_sized(spool, offset)
        count, dtype = sum(map(len, arrays)), arrays[0].dtype
        is_raw = len(payload) == count * dtype.itemsize
        values, start = payload.view(dtype) if is_raw else _decode(head.wire, payload, count), 0
        for array in arrays:
            array[:] = values[start : (start := start + len(array))]
    outer: Outer = _OUTERS[head.outer[0]](*head.outer[1:]) if head.outer else None
    local.replicated = state
    await a.OuterStep(mean, head.mean_moved, outer, writes_model=True)
    return offset


def _lanes(mean: PseudoGradient) -> Iterator[list[Array]]:
    """The arrays of each round that have one dtype, which the wire rounds as one."""
    for index in mean.changes:
        with mean.arrays(index) as arrays:
            yield from _by_dtype(arrays)
    if mean.buffers:
        yield from _by_dtype([*mean.buffers.maxima.values(), *mean.buffers.copies.values()])


def _by_dtype(arrays: list[Array]) -> Iterator[list[Array]]:
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        yield [array for array in arrays if array.dtype == dtype]


def _decode(wire: Wire, payload: Bytes, count: int) -> Array:
    return LOSSY[wire].decode(payload, count).astype(F32, copy=False)


def _sized(payload: Bytes) -> tuple[Bytes, Bytes]:
    return np.array([len(payload)], _LENGTH).view(U8), payload


def _read_sized(spool: Spool, offset: int) -> tuple[Bytes, int]:
    start = offset + _LENGTH.itemsize
    nbytes = int(spool.read(offset, _LENGTH.itemsize).view(_LENGTH)[0])
    return spool.read(start, nbytes), start + nbytes
