"""Where each tensor's bytes lie in a round's payload, and how that is cut into chunks.

Tensors of one dtype lie together in a lane, so arithmetic runs over whole chunks however small
the tensors are. Lanes go from the widest dtype to the narrowest, which aligns all without padding.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

import msgspec

from flodl_py._base import limits
from flodl_py._reduce.dtypes import BY_NAME, DType
from flodl_py.errors import ConfigError

_Shape = Annotated[
    tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(max_length=limits.MAX_DIMENSIONS)
]
_decode = msgspec.msgpack.Decoder(list[tuple[str, _Shape]]).decode


class Spec(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


class Span(NamedTuple):
    start: int
    stop: int


class Chunk(NamedTuple):
    start: int
    stop: int
    dtype: DType

    @property
    def elements(self) -> int:
        return (self.stop - self.start) // self.dtype.itemsize


class Layout:
    def __init__(self, specs: list[Spec]) -> None:
        self.specs = specs
        self.spans = [Span(0, 0)] * len(specs)
        self.lanes: dict[DType, Span] = {}
        self.order = sorted(
            range(len(specs)), key=lambda i: (-specs[i].dtype.itemsize, specs[i].dtype.name)
        )
        self.nbytes = 0
        for index in self.order:
            dtype, shape = specs[index]
            start = self.nbytes
            self.nbytes += math.prod(shape) * dtype.itemsize
            self.spans[index] = Span(start, self.nbytes)
            self.lanes[dtype] = Span(self.lanes.get(dtype, self.spans[index]).start, self.nbytes)
        self.stops = [self.spans[index].stop for index in self.order]

    def chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        """Cut from each lane's start, so that a wire's groups do not depend on the size."""
        for dtype, (first, end) in self.lanes.items():
            for start in range(first, end, chunk_bytes):
                yield Chunk(start, min(start + chunk_bytes, end), dtype)


def encode_schema(tensors: Iterable[tuple[str, tuple[int, ...]]]) -> bytes:
    """From each tensor's dtype name and shape. Equal schemas have equal bytes."""
    return msgspec.msgpack.encode(list(tensors))


@lru_cache(maxsize=16)
def layout_of(schema: bytes) -> Layout:
    """Raises ConfigError for a schema that is malformed or past the limits."""
    if len(schema) > limits.MAX_SCHEMA_BYTES:
        raise ConfigError(
            f"The tensors' shapes take over {limits.MAX_SCHEMA_BYTES} bytes to describe."
        )
    try:
        specs = [Spec(BY_NAME[name], shape) for name, shape in _decode(schema)]
    except (msgspec.DecodeError, UnicodeDecodeError, KeyError) as error:
        raise ConfigError(f"The tensors' schema is not valid: {error}.") from None
    if len(specs) > limits.MAX_TENSORS:
        raise ConfigError(
            f"A round holds at most {limits.MAX_TENSORS} tensors, but got {len(specs)}. "
            "Split them over several calls."
        )
    layout = Layout(specs)
    check_round_size(layout.nbytes)
    return layout


def schema_of_bytes(nbytes: int) -> bytes:
    return encode_schema([("uint8", (nbytes,))])


@lru_cache(maxsize=16)
def chunks_of(schema: bytes, chunk_bytes: int, slices: int = 0) -> tuple[Chunk, ...]:
    """With `slices`, the payload is their `stripes`, and each of those is a chunk."""
    layout = layout_of(schema)
    if not slices:
        return tuple(layout.chunks(chunk_bytes))
    sizes = (stop - start for start, stop in stripes(layout.nbytes, slices, chunk_bytes))
    edges = pairwise(accumulate(sizes, initial=0))
    return tuple(Chunk(start, stop, layout.specs[0].dtype) for start, stop in edges)


def stripes(nbytes: int, slices: int, stripe_bytes: int) -> Iterator[Span]:
    """A tensor's equal slices, a little of each in turn, so that all their links are busy."""
    size = nbytes // slices
    for offset in range(0, size, stripe_bytes):
        for base in range(0, nbytes, size):
            yield Span(base + offset, base + min(offset + stripe_bytes, size))


def check_round_size(nbytes: int) -> None:
    if nbytes > limits.MAX_ROUND_BYTES:
        raise ConfigError(
            f"A round holds at most {limits.MAX_ROUND_BYTES // limits.GIB} GiB, but this one needs "
            f"{nbytes} bytes. Split the tensors over several calls."
        )
