"""Products of packed, group-scaled ternary weights with f32 vectors and matrices.

The weights are never unpacked whole. The general product decodes a tile and hands it to BLAS.
For a vector on the CPU, decoding would cost more than the arithmetic, so each byte of weights
instead picks its partial sum from a table.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from flodl_py._reduce.wires import TRITS_PER_BYTE
from flodl_py.errors import ConfigError
from flodl_py.worker._arguments import F32, Array, KernelCall, integer, output, readable
from flodl_py.worker._packing import all_finite, as_bytes, byte_trits, checked_words, decode
from flodl_py.worker._tiles import ceil_div, row_tiles, rows_per_tile, spans

BLOCK_COLUMNS = 4096  # makes the table of partial sums 1 MiB
RUN_COLUMNS = 128  # the longest run that the table path adds up in f32
TABLE_MIN_ROWS = 256  # with fewer rows than entries a byte, a table does not pay for itself


def product_call(
    name: str,
    packed: Array,
    scales: Array,
    operand: Array,
    group_size: int,
    skip_zeros: bool,
    out: Array | None,
    device: torch.device,
) -> KernelCall:
    label, axes = ("x", ("K",)) if name == "ternary_gemv" else ("b", ("K", "N"))
    group_size = integer("group_size", group_size, minimum=1)
    operand = readable(label, operand, F32, axes)
    columns = len(operand)
    packed = checked_words(packed, columns, f"K={columns} (the length of {label})")
    if packed.ndim != 2:
        raise ConfigError(f"packed must be a matrix, got shape {list(packed.shape)}")
    scales = readable("scales", scales, F32)
    expected = [len(packed), ceil_div(columns, group_size)]
    if list(scales.shape) != expected:
        raise ConfigError(
            f"scales must have shape {expected} for K={columns} and group_size={group_size}, "
            f"got {list(scales.shape)}. Pass the group_size that the weights were quantised with."
        )
    result = output("out", out, F32, (len(packed), *operand.shape[1:]), device)
    kernel = partial(_product, group_size=group_size, skip_zeros=skip_zeros)
    reads = {"packed": packed, "scales": scales, label: operand}
    return KernelCall(name, kernel, reads, {"out": result})


def _product(
    packed: Tensor, scales: Tensor, operand: Tensor, out: Tensor, group_size: int, skip_zeros: bool
) -> None:
    out.zero_()
    if not out.numel() or not operand.numel():
        return
    codes, b, out = as_bytes(packed), operand.view(len(operand), -1), out.view(len(out), -1)
    # One group for the whole row may be any size that holds it, so take a whole number of bytes.
    group_size = min(group_size, TRITS_PER_BYTE * codes.shape[1])
    if skip_zeros and not (all_finite(b) and all_finite(scales)):
        _add_by_decoding(codes, scales, b, out, group_size, skip_zeros=True)
    elif _suits_table(codes, scales, b, group_size):
        _add_by_table(codes, scales, b[:, 0], out[:, 0], group_size)
    else:
        _add_by_decoding(codes, scales, b, out, group_size, skip_zeros=False)


def _suits_table(codes: Tensor, scales: Tensor, b: Tensor, group_size: int) -> bool:
    return (
        b.is_cpu
        and b.shape[1] == 1
        and len(codes) >= TABLE_MIN_ROWS
        and group_size % TRITS_PER_BYTE == 0
        and all_finite(scales)  # an infinite scale cannot be factored out of its group's sum
    )


def _add_by_table(codes: Tensor, scales: Tensor, x: Tensor, y: Tensor, group_size: int) -> None:
    arange = partial(torch.arange, dtype=torch.int32, device=x.device)
    trits = byte_trits(x.device).double()
    for block in spans(len(x), BLOCK_COLUMNS):
        block_codes = _block_codes(codes, block)
        width = block_codes.shape[1]
        quads = pad(x[block], (0, -len(x[block]) % TRITS_PER_BYTE)).view(width, TRITS_PER_BYTE)
        table = (quads.double() @ trits.T).float().view(-1, 1)
        table_starts = 256 * arange(width)
        # A run is a stretch of bytes that share a scale. `embedding_bag` looks up and sums a run
        # in one pass, with no buffer of looked-up values.
        column = arange(block.start, block.stop, TRITS_PER_BYTE)
        run_starts = arange(width)[(column % group_size == 0) | (column % RUN_COLUMNS == 0)]
        run_groups = column[run_starts] // group_size
        height = min(len(y), rows_per_tile(8 * width + 24 * len(run_starts), x.device))
        offsets = width * arange(height)[:, None] + run_starts
        entries = table_starts.new_empty(height, width)
        for rows in spans(len(y), height):
            count = rows.stop - rows.start
            tile = entries[:count].copy_(block_codes[rows]).add_(table_starts)
            sums = embedding_bag(tile.view(-1), table, offsets[:count].view(-1), mode="sum")
            sums = sums.view(count, -1).mul_(scales[rows].index_select(1, run_groups))
            y[rows].add_(sums.sum(dim=1, dtype=torch.float64))


def _add_by_decoding(
    codes: Tensor, scales: Tensor, b: Tensor, out: Tensor, group_size: int, skip_zeros: bool
) -> None:
    table = byte_trits(b.device)
    # torch's switch for TF32 is global, and not ours to flip under other threads. f64 ignores it.
    dtype = torch.float64 if _f32_products_are_rounded(b.device) else torch.float32
    for block in spans(len(b), BLOCK_COLUMNS):
        block_codes, factor = _block_codes(codes, block), b[block].to(dtype)
        for rows in row_tiles(len(out), 4 * len(factor), b.device):
            weights = decode(table, block_codes[rows])[:, : len(factor)]
            nonzero = weights != 0 if skip_zeros else None
            _scale(weights, scales[rows], block.start, group_size)
            if nonzero is not None:
                out[rows].add_(_masked_product(weights.to(dtype), nonzero, factor))
            elif dtype == out.dtype:
                out[rows].addmm_(weights, factor)
            else:
                out[rows].add_(weights.to(dtype) @ factor)
            del weights, nonzero  # or two tiles would be alive during the next decode


def _block_codes(codes: Tensor, block: slice) -> Tensor:
    return codes[:, block.start // TRITS_PER_BYTE : ceil_div(block.stop, TRITS_PER_BYTE)]


def _scale(trits: Tensor, scales: Tensor, first_column: int, group_size: int) -> None:
    """Multiply a tile by its scales: the end of one group, whole groups, the start of another."""
    head = min(-first_column % group_size, trits.shape[1])
    whole, tail = divmod(trits.shape[1] - head, group_size)
    group = ceil_div(first_column, group_size)
    if head:
        trits[:, :head].mul_(scales[:, group - 1, None])
    if whole:
        body = trits[:, head : head + whole * group_size].view(-1, whole, group_size)
        body.mul_(scales[:, group : group + whole, None])
    if tail:
        trits[:, -tail:].mul_(scales[:, group + whole, None])


def _masked_product(weights: Tensor, mask: Tensor, b: Tensor) -> Tensor:
    """`weights @ b` over the terms in `mask` alone, where either side may hold NaN or infinity.

    Finite terms are summed, and the others counted. Every non-finite factor adds one to `wild`,
    and the sign of its term to `signed`, which for a NaN term is 0. So the two counts agree in
    size exactly when all such terms are the same infinity.
    """
    weights = weights.masked_fill(~mask, 0.0)
    weight_signs, b_signs = weights.nan_to_num().sign(), b.nan_to_num().sign()
    wild = mask.to(b.dtype) @ (~b.isfinite()).to(b.dtype) + (~weights.isfinite()).sum(1)[:, None]
    signed = weight_signs @ (b_signs * b.isinf()) + (weight_signs * weights.isinf()) @ b_signs
    finite = weights.nan_to_num(0.0, 0.0, 0.0) @ b.nan_to_num(0.0, 0.0, 0.0)
    non_finite = torch.where(signed.abs() == wild, signed * math.inf, math.nan)
    return torch.where(wild == 0, finite, non_finite)


def _f32_products_are_rounded(device: torch.device) -> bool:
    """Whether the program lets torch multiply f32 matrices in TF32 or bf16 on this device."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    try:
        return backend.matmul.fp32_precision not in ("none", "ieee")
    except (AttributeError, AssertionError):  # before torch 2.9 there is only the global setting
        return torch.get_float32_matmul_precision() != "highest"
