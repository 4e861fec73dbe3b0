"""Tensors to and from the bytes of flodl's frames, a piece at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from flodl_py._client.flodl_profile import ReduceProfile
from flodl_py._client.tensors import Stager, Tensor, as_list
from flodl_py._protocol.flodl_frames import PIECE_BYTES, FrameBody, RoundKind, TensorHead
from flodl_py._protocol.parsing import Buffer, Parser
from flodl_py._reduce.codecs import convert, convert_into
from flodl_py._reduce.dtypes import BF16, F32, U8, Array, DType
from flodl_py._reduce.packing import copy_flat_range
from flodl_py.errors import ConfigError

_PIECE_ELEMENTS = PIECE_BYTES // F32.itemsize
_ZEROS = memoryview(bytes(PIECE_BYTES))


def frame_arrays(stager: Stager, tensors: list[Tensor], *, fetch: bool = True) -> list[Array]:
    arrays = stager.arrays(tensors, fetch=fetch, in_place=False)
    for index, array in enumerate(arrays):
        if array.dtype not in (F32, BF16):
            raise ConfigError(
                f"Tensor {index} is {array.dtype}, but flodl's frames carry only float32 and "
                "bfloat16. Cast it, or use flodl_py.connect()."
            )
    return arrays


def scaled_pieces(array: Array, scale: float, dtype: DType) -> Iterator[Buffer]:
    """`scale` x `array` as `dtype`. The product is taken in f32, and rounded once."""
    flat = array.reshape(-1) if array.flags.c_contiguous else None
    for first in range(0, array.size, _PIECE_ELEMENTS):
        if flat is None:
            values = np.empty(min(_PIECE_ELEMENTS, array.size - first), array.dtype)
            copy_flat_range(array, first, values)
        else:
            values = flat[first : first + _PIECE_ELEMENTS]
        if scale != 1.0:
            with np.errstate(all="ignore"):
                values = convert(values, F32) * np.float32(scale)
        yield convert(values, dtype).view(U8).data


def zero_pieces(nbytes: int) -> Iterator[Buffer]:
    for start in range(0, nbytes, PIECE_BYTES):
        yield _ZEROS[: nbytes - start]


def read_as(head: TensorHead, body: FrameBody, out: Array, profile: ReduceProfile) -> Parser[Array]:
    """Receive a tensor into the flat array `out`, widening it on the way if that is f32."""
    for first in range(0, math.prod(head.shape), _PIECE_ELEMENTS):
        target = out[first : first + _PIECE_ELEMENTS]
        if head.dtype == out.dtype:
            yield from body.fill(target.view(U8))
        else:
            narrow = np.empty(len(target), head.dtype)
            yield from body.fill(narrow.view(U8))
            with profile.deserializing():
                convert_into(narrow, target)
    return out.reshape(head.shape)


@dataclass
class RoundFrame:
    """One frame of flodl's protocol. Each tensor is sent as it is: float32 or bfloat16."""

    __module__ = "flodl_py"  # for pickles

    tensors: list[Array]
    kind: RoundKind = RoundKind.MODEL
    weight: float = 0.0

    @classmethod
    def from_tensors(cls, tensors: Iterable[Tensor], bf16: bool = False) -> Self:
        """A model frame with no weight, that holds copies of `tensors` in one dtype."""
        arrays = frame_arrays(Stager(), as_list(tensors))
        return cls([array.astype(BF16 if bf16 else F32, order="C") for array in arrays])

    def to_tensors(self) -> list[Array]:
        """New float32 arrays, whatever the frame carries."""
        return [array.astype(F32) for array in self.tensors]
