"""One message on a two-rank group: an envelope that goes straight, and a round if it is large."""

import struct
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from flodl_py._base.limits import MAX_DIRECT_BYTES, MAX_ROUND_BYTES
from flodl_py._client.group import Group
from flodl_py._client.session import RelaySession
from flodl_py.errors import ProtocolError

_HEADER = struct.Struct("<qQ")  # the tag, and the length in bytes
_ENCLOSED_BYTES = MAX_DIRECT_BYTES - _HEADER.size


class Envelope(NamedTuple):
    tag: int
    nbytes: int
    enclosed: Tensor | None


def as_bytes(tensor: Tensor) -> Tensor:
    """A view if `is_plain`, else a copy."""
    values = tensor.data
    if not is_plain(values):
        values = values.resolve_conj().resolve_neg().contiguous()
    # Contiguity says nothing about the stride of one element or none, and `view` minds it.
    return values.as_strided([values.numel()], [1]).view(torch.uint8)


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def send_message(pair: Group, tag: int, payload: Tensor) -> None:
    nbytes = payload.numel()
    is_enclosed = nbytes <= _ENCLOSED_BYTES
    envelope = np.empty(_HEADER.size + nbytes * is_enclosed, np.uint8)
    _HEADER.pack_into(envelope.data, 0, tag, nbytes)
    if is_enclosed:
        envelope[_HEADER.size :] = payload.cpu().numpy()
    with pair._lock:
        cast(RelaySession, pair._session).send_direct(envelope)
    if not is_enclosed:
        pair.broadcast([payload], pair.rank)


def receive_envelope(pair: Group) -> Envelope:
    with pair._lock:
        envelope = cast(RelaySession, pair._session).receive_direct()
    tag, nbytes = _HEADER.unpack_from(envelope.data)
    if nbytes > MAX_ROUND_BYTES:
        raise ProtocolError(f"A rank sent {nbytes} bytes; the limit is {MAX_ROUND_BYTES}.")
    if nbytes > _ENCLOSED_BYTES:
        return Envelope(tag, nbytes, None)
    return Envelope(tag, nbytes, torch.from_numpy(envelope[_HEADER.size :]))


def receive_payload(pair: Group, sender: int, envelope: Envelope, into: Tensor) -> None:
    if envelope.enclosed is None:
        pair.broadcast([into], sender)
    else:
        into.copy_(envelope.enclosed)
