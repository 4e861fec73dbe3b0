"""The rank protocol of the Rust crate flodl, versions 2 and 3. docs/protocol.md has its layout."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from hmac import compare_digest
from typing import NamedTuple, TypeAlias

import numpy as np
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from flodl_py._base.limits import MAX_DIMENSIONS, MAX_RANKS, MAX_TENSORS, MIB
from flodl_py._base.salt import Salt
from flodl_py._protocol.parsing import Buffer, Parser
from flodl_py._reduce.dtypes import BF16, F32, Array, Bytes, DType
from flodl_py.errors import AuthenticationError, ConfigError, ProtocolError

HELLO_MAGIC = struct.pack("<I", 0xF10D17C0)
ACK_MAGIC = struct.pack("<I", 0xF10D17C1)
HELLO = struct.Struct("<III")  # version, rank, world size; it follows the magic
U32 = struct.Struct("<I")
VERSIONS = (2, 3)
PIECE_BYTES = MIB  # produced, signed and sent while it is in cache
TAG_BYTES = 8

_FRAME_MAGIC = 0xF10D17F1
_HEAD = struct.Struct("<IIBd")  # magic, tensor count, kind, weight
_DTYPES = (F32, BF16)  # by their number on the wire
_MAX_U32 = 0xFFFF_FFFF


class RoundKind(IntEnum):
    """What the relay does with the sum of a round's frames."""

    __module__ = "flodl_py"  # for pickles

    MODEL = 0  # divides it by the sum of their weights
    CONTROL = 1  # nothing


def check_rank(rank: int, world_size: int) -> None:
    if not 1 <= world_size <= MAX_RANKS:
        raise ConfigError(f"world_size must be from 1 to {MAX_RANKS}, but is {world_size}.")
    if not 0 <= rank < world_size:
        raise ConfigError(f"rank must be from 0 to {world_size - 1}, but is {rank}.")


class TensorHead(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    elided: bool = False  # all zeros, and sent as no bytes (version 3)

    @property
    def nbytes(self) -> int:
        return 0 if self.elided else math.prod(self.shape) * self.dtype.itemsize

    def encode(self) -> bytes:
        ndim = len(self.shape)
        code = _DTYPES.index(self.dtype)
        return struct.pack(f"<BB{ndim}IQ", code, ndim, *self.shape, self.nbytes)


@dataclass
class FrameHead:
    kind: RoundKind
    weight: float
    tensors: Sequence[TensorHead]

    def length(self) -> int:
        """Raises ConfigError if the protocol cannot express this frame."""
        if len(self.tensors) > MAX_TENSORS:
            raise ConfigError(f"A frame holds {MAX_TENSORS} tensors, not {len(self.tensors)}.")
        for index, tensor in enumerate(self.tensors):
            if max(tensor.shape, default=0) > _MAX_U32:
                raise ConfigError(f"Tensor {index} has shape {tensor.shape}: a size is past u32.")
        length = _HEAD.size + sum(len(t.encode()) + t.nbytes for t in self.tensors) + TAG_BYTES
        if length > _MAX_U32:
            raise ConfigError(
                f"A flodl frame holds under 4 GiB, but this one needs {length} bytes. "
                "Send fewer tensors a round, or use flodl_py.connect()."
            )
        return length


def encode_frame(
    head: FrameHead, pieces_of: Callable[[int], Iterable[Buffer]], salt: Salt
) -> Iterator[Buffer]:
    """Stream a frame. `pieces_of(i)` yields tensor i's bytes, so none need exist all at once."""

    def body() -> Iterator[Buffer]:
        yield _HEAD.pack(_FRAME_MAGIC, len(head.tensors), head.kind, head.weight)
        for index, tensor in enumerate(head.tensors):
            yield tensor.encode()
            if tensor.nbytes:
                yield from pieces_of(index)

    yield U32.pack(head.length())
    mac = HMAC(salt.secret, SHA256())
    for piece in body():
        mac.update(piece)
        yield piece
    yield mac.finalize()[:TAG_BYTES]


class FrameBody:
    """Reads the bytes of one frame, and never past its length."""

    def __init__(self, length: int, salt: Salt) -> None:
        self._length = self._left = length
        self._mac = HMAC(salt.secret, SHA256())

    def require(self, count: int) -> None:
        if count + TAG_BYTES > self._left:
            raise ProtocolError(f"A frame's contents run past its length of {self._length} bytes.")

    def fill(self, target: Bytes) -> Parser[None]:
        self.require(len(target))
        self._left -= len(target)
        yield target.data
        self._mac.update(target.data)

    def unpack(self, layout: str) -> Parser[tuple[int, ...]]:
        data = np.empty(struct.calcsize(layout), np.uint8)
        yield from self.fill(data)
        return struct.unpack(layout, data.data)

    def verify(self) -> Parser[None]:
        if self._left != TAG_BYTES:
            raise ProtocolError(
                f"A frame's contents end {self._left - TAG_BYTES} bytes before its length."
            )
        tag = bytearray(TAG_BYTES)
        yield memoryview(tag)
        if not compare_digest(tag, self._mac.finalize()[:TAG_BYTES]):
            raise AuthenticationError(
                "A frame failed HMAC verification: the peer holds a different salt, or the frame "
                "was altered. Give every rank the controller's salt."
            )


# Reads one tensor's bytes from the body. What it keeps must not be used until the frame verifies.
TensorReader: TypeAlias = Callable[[int, TensorHead, FrameBody], Parser[Array]]


def read_frame(
    length: int, salt: Salt, version: int, read_tensor: TensorReader
) -> Parser[tuple[FrameHead, list[Array]]]:
    """The frame that follows a length prefix."""
    body = FrameBody(length, salt)
    magic, count, kind, weight = yield from body.unpack(_HEAD.format)
    if magic != _FRAME_MAGIC:
        raise ProtocolError(f"Expected a frame's magic {_FRAME_MAGIC:#x}, but got {magic:#x}.")
    if count > MAX_TENSORS:
        raise ProtocolError(f"A frame holds at most {MAX_TENSORS} tensors, but declares {count}.")
    if kind not in tuple(RoundKind):
        raise ProtocolError(f"A frame's kind must be 0 (model) or 1 (control), but is {kind}.")
    if not (math.isfinite(weight) and weight >= 0):
        raise ProtocolError(f"A frame's weight must be finite and not negative, but is {weight}.")
    heads, arrays = [], []
    for index in range(count):
        heads.append((yield from _read_tensor_head(index, body, version)))
        arrays.append((yield from read_tensor(index, heads[-1], body)))
    yield from body.verify()
    return FrameHead(RoundKind(kind), weight, heads), arrays


def _read_tensor_head(index: int, body: FrameBody, version: int) -> Parser[TensorHead]:
    code, ndim = yield from body.unpack("<BB")
    if code >= len(_DTYPES):
        raise ProtocolError(f"Tensor {index}'s dtype must be 0 (f32) or 1 (bf16), but is {code}.")
    if ndim > MAX_DIMENSIONS:
        raise ProtocolError(
            f"Tensor {index} has {ndim} dimensions, but the limit is {MAX_DIMENSIONS}."
        )
    *shape, nbytes = yield from body.unpack(f"<{ndim}IQ")
    head = TensorHead(_DTYPES[code], tuple(shape))
    if nbytes != head.nbytes:
        if nbytes or version < 3:
            raise ProtocolError(
                f"Tensor {index} has shape {shape}, so {head.nbytes} bytes, but declares {nbytes}."
            )
        head = head._replace(elided=True)
    body.require(nbytes)
    return head
