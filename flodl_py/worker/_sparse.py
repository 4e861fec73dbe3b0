"""The sparse wire's encoder on a tensor's own device. `_reduce/sparse.py` has the format."""

import torch

from flodl_py._reduce import sparse
from flodl_py._reduce.sparse import BLOCK, LOW_BITS, LOW_MASK, MAGNITUDE_MASK, Blocks


def encode(values: torch.Tensor) -> torch.Tensor:
    """The wire's bytes for the flattened `values`, on their device, which is not waited for.

    So NaN and infinity raise nothing: what is decoded is then not finite either.
    """
    flat = values.detach().reshape(-1).float().contiguous()
    if flat.device.type == "cpu":  # numpy selects several times as fast as `topk` does there
        return torch.from_numpy(sparse.pack(flat.numpy())[0])
    return encode_with_torch(flat)


def encode_with_torch(flat: torch.Tensor) -> torch.Tensor:
    pieces = [
        _records(flat[blocks.start : blocks.stop].view(blocks.rows, -1), blocks).view(-1)
        for blocks in sparse.blocks_of(len(flat))
    ]
    return torch.cat([flat.new_empty(0, dtype=torch.uint8), *pieces])


def _records(rows: torch.Tensor, blocks: Blocks) -> torch.Tensor:
    counting = torch.arange(BLOCK, dtype=torch.int32, device=rows.device)
    keys = (rows.view(torch.int32) & MAGNITUDE_MASK).bitwise_or_(counting[: blocks.width])
    largest = keys.topk(blocks.kept, sorted=False).values
    positions = (largest & BLOCK - 1 | (largest < BLOCK) * BLOCK).sort().values
    is_kept = positions < BLOCK
    chosen = rows.gather(1, positions & BLOCK - 1)
    magnitudes = chosen.abs() * is_kept
    is_high = _are_high(magnitudes, is_kept)
    levels = torch.hstack([_mean(magnitudes, is_kept & ~is_high), _mean(magnitudes, is_high)])
    codes = (positions & LOW_MASK | is_high * 0x40 | (chosen < 0) * 0x80) * is_kept
    bits = is_kept.new_zeros(blocks.rows, blocks.kept + (2 * BLOCK >> LOW_BITS))
    bits.scatter_(1, (positions >> LOW_BITS) + counting[: blocks.kept], is_kept)
    octets = bits[:, : 8 * blocks.bitmap_bytes].reshape(blocks.rows, -1, 8)
    bitmap = (octets * (1 << counting[:8])).sum(2)
    return torch.hstack([levels.view(torch.uint8), codes.byte(), bitmap.byte()])


def _mean(magnitudes: torch.Tensor, among: torch.Tensor) -> torch.Tensor:
    """Not every device has f64. As a share of the largest, it too is exact for equal values."""
    marked = magnitudes * among
    peaks = marked.amax(1, keepdim=True)
    marked /= peaks.masked_fill(peaks == 0, 1)
    return peaks * (marked.sum(1, keepdim=True) / among.sum(1, keepdim=True).clamp(min=1))


def _are_high(magnitudes: torch.Tensor, is_kept: torch.Tensor) -> torch.Tensor:
    """Those above the mean. However that is rounded, two magnitudes are told apart."""
    least = magnitudes.masked_fill(~is_kept, torch.inf).amin(1, keepdim=True)
    peaks = magnitudes.amax(1, keepdim=True)
    is_above = (magnitudes > _mean(magnitudes, is_kept)) | (magnitudes == peaks)
    return is_above & (magnitudes > least)
