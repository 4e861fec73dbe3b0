"""A stream's `state_dict` as bytes for the ledger, and its samples as digests."""

import ast
import pickle
import secrets
import zlib
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash

_LONGEST_TEXT = 2**14


def is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def as_text(state: object) -> str | None:
    """A copy too, of a state that its owner goes on changing. None if it is too long to send."""
    with np.printoptions(legacy="1.25"):  # in which numpy's numbers are written as Python's
        text = repr(state)
    return text if len(text) <= _LONGEST_TEXT else None


def encode(text: str) -> bytes | None:
    """None unless the state is made of plain values."""
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
    return zlib.compress(text.encode(), wbits=-zlib.MAX_WBITS)


def decode(data: bytes) -> Any:
    text = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, 4 * _LONGEST_TEXT)
    return ast.literal_eval(text.decode())


class _Digester(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        flat = value.detach().cpu().to_dense().flatten().contiguous()
        values = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return tuple, ((tuple(value.shape), values),)


def digest_of(sample: object) -> int:
    """One that cannot be compared is taken to be like no other, which loses nothing."""
    state = xxhash.xxh3_64()
    digester = _Digester(SimpleNamespace(write=state.update), 4)
    digester.fast = True  # or equal values would differ by which of their parts are one object
    try:
        digester.dump(sample)
    except Exception:  # whatever its own `__reduce__` raises
        return secrets.randbits(64)
    return state.intdigest()
