"""The packed form of ternary weights, and the quantiser that produces it.

The form is the ternary wire's, with each row padded to whole words. Kernels see a word as four
little-endian bytes, each with four trits.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from flodl_py._reduce.wires import KEEP_ABOVE_MEAN, TRITS_PER_BYTE, TRITS_PER_WORD
from flodl_py.errors import ConfigError
from flodl_py.worker._arguments import (
    F32,
    FLOATS,
    INDICES,
    Array,
    Dtypes,
    KernelCall,
    integer,
    output,
    output_buffers,
    readable,
)
from flodl_py.worker._tiles import ceil_div, row_tiles

WORDS: Dtypes = (torch.uint32, torch.int32)
TRITS: Dtypes = (torch.int8, torch.int16, *INDICES, *FLOATS)


def byte_trits(device: torch.device) -> Tensor:
    """The four trits of every byte: f32, 256 x 4."""
    codes = torch.arange(256, device=device)[:, None] >> torch.arange(0, 8, 2, device=device)
    return ((codes & 1) - ((codes >> 1) & 1)).float()


def decode(table: Tensor, codes: Tensor) -> Tensor:
    """The f32 trits of a matrix of bytes, given `byte_trits`."""
    # Seen as one 16-byte element, a byte's four floats move in one step of the gather.
    entries = table.view(torch.complex128).view(1, 256).expand(len(codes), 256)
    return entries.gather(1, codes.long()).view(torch.float32)


def as_bytes(packed: Tensor) -> Tensor:
    """Contiguous words as a matrix of bytes, a row for each row."""
    words = packed.as_strided((packed.numel(),), (1,))  # `view` lets a lone word keep any stride
    return words.view(torch.uint8).view(-1, 4 * packed.shape[-1])


def checked_words(packed: Array, columns: int, source: str) -> Tensor:
    """`packed` as int32, which torch supports in more operations than uint32."""
    packed = _rows("packed", packed, WORDS)
    words = ceil_div(columns, TRITS_PER_WORD)
    if packed.shape[-1] != words:
        raise ConfigError(
            f"packed has {packed.shape[-1]} words a row, and {source} takes {words}, "
            f"at {TRITS_PER_WORD} trits a word"
        )
    return packed.view(torch.int32)


def pack_call(trits: Array, out: Array | None, device: torch.device | None) -> KernelCall:
    trits = _rows("trits", trits, TRITS)
    packed = output("out", out, WORDS, _per_row(trits, TRITS_PER_WORD), device or trits.device)
    invalid = (trits != 0) & (trits != 1) & (trits != -1)
    if invalid.any():
        raise ConfigError(
            f"trits must be -1, 0 or 1, got {_first(trits, invalid)}. "
            "Use quantize_ternary for real weights."
        )
    return KernelCall("pack_ternary", _pack, {"trits": trits}, {"out": packed})


def _pack(trits: Tensor, packed: Tensor) -> None:
    if not trits.numel():
        return
    trits, codes = trits.view(-1, trits.shape[-1]), as_bytes(packed)
    for rows in row_tiles(len(trits), 4 * trits.shape[1], trits.device):
        _encode(trits[rows] > 0, trits[rows] < 0, codes[rows])


def _encode(positive: Tensor, negative: Tensor, codes: Tensor) -> None:
    pairs = positive.view(torch.uint8).add(negative.view(torch.uint8), alpha=2)
    pairs = pad(pairs, (0, TRITS_PER_BYTE * codes.shape[1] - pairs.shape[1]))
    codes.copy_(pairs[:, ::TRITS_PER_BYTE])
    for position in range(1, TRITS_PER_BYTE):
        codes.add_(pairs[:, position::TRITS_PER_BYTE], alpha=4**position)


def unpack_call(packed: Array, columns: int) -> KernelCall:
    columns = integer("columns", columns, minimum=0)
    packed = checked_words(packed, columns, f"columns={columns}")
    trits = output("out", None, TRITS, (*packed.shape[:-1], columns), packed.device)
    return KernelCall("unpack_ternary", _unpack, {"packed": packed}, {"out": trits})


def _unpack(packed: Tensor, trits: Tensor) -> None:
    if not trits.numel():
        return
    columns = trits.shape[-1]
    trits, codes, table = trits.view(-1, columns), as_bytes(packed), byte_trits(packed.device)
    for rows in row_tiles(len(trits), 6 * columns, trits.device):
        trits[rows] = decode(table, codes[rows])[:, :columns]


def quantize_call(
    weights: Array, group_size: int, out: object, device: torch.device | None
) -> KernelCall:
    group_size = integer("group_size", group_size, minimum=1)
    weights = _rows("weights", weights, FLOATS)
    device = device or weights.device
    packed, scales = output_buffers(out, "packed", "scales")
    outputs = {
        "packed": output("packed", packed, WORDS, _per_row(weights, TRITS_PER_WORD), device),
        "scales": output("scales", scales, F32, _per_row(weights, group_size), device),
    }
    if not all_finite(weights):
        culprit = _first(weights, ~weights.float().isfinite())
        raise ConfigError(f"weights must be finite in float32, got {culprit}")
    kernel = partial(_quantize, group_size=min(group_size, weights.shape[-1]))
    return KernelCall("quantize_ternary", kernel, {"weights": weights}, outputs)


def _quantize(weights: Tensor, packed: Tensor, scales: Tensor, group_size: int) -> None:
    if not weights.numel():
        return
    columns, groups = weights.shape[-1], scales.shape[-1]
    weights, codes, scales = weights.view(-1, columns), as_bytes(packed), scales.view(-1, groups)
    starts = torch.arange(0, columns, group_size, device=weights.device)
    sizes = (columns - starts).clamp_(max=group_size)
    for rows in row_tiles(len(weights), 32 * columns, weights.device):
        tile = weights[rows]
        # In f64 the sums cannot overflow, and their order is all but irrelevant to the trits.
        magnitudes = pad(tile.abs().double(), (0, groups * group_size - columns))
        magnitudes = magnitudes.view(-1, groups, group_size)
        kept = magnitudes > (KEEP_ABOVE_MEAN * magnitudes.sum(dim=2) / sizes)[:, :, None]
        scales[rows] = magnitudes.mul_(kept).sum(dim=2) / kept.sum(dim=2).clamp_(min=1)
        kept = kept.flatten(1)[:, :columns]
        _encode(kept & (tile > 0), kept & (tile < 0), codes[rows])


def all_finite(values: Tensor) -> bool:
    """Whether every value is finite as an f32. Needs no scratch, and waits for the device."""
    return not values.numel() or bool(torch.stack(values.aminmax()).float().isfinite().all())


def _rows(name: str, value: Array, dtypes: Dtypes) -> Tensor:
    tensor = readable(name, value, dtypes)
    if tensor.ndim == 0:
        raise ConfigError(f"{name} must have at least one axis, got a scalar")
    return tensor


def _per_row(tensor: Tensor, columns_each: int) -> tuple[int, ...]:
    return (*tensor.shape[:-1], ceil_div(tensor.shape[-1], columns_each))


def _first(values: Tensor, wrong: Tensor) -> str:
    position = torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)
    index = tuple(map(int, position))
    return f"{values[index].item()} at {list(index)}"
