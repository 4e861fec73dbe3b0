"""One message on a two-rank group, as broadcasts from the sender."""

import struct
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flodl_py._base.limits import KIB, MAX_ROUND_BYTES
from flodl_py._client.group import Group
from flodl_py.errors import ProtocolError

_HEADER = struct.Struct("<qQ")  # the tag, and the length in bytes
_ENVELOPE_BYTES = 4 * KIB  # a message that fits beside its header takes one round, not two
_ENCLOSED_BYTES = _ENVELOPE_BYTES - _HEADER.size


class Envelope(NamedTuple):
    tag: int
    nbytes: int
    enclosed: Tensor | None


def as_bytes(tensor: Tensor) -> Tensor:
    """A view if `is_plain`, else a copy."""
    values = tensor.data.resolve_conj().resolve_neg().contiguous()
    # Contiguity says nothing about the stride of one element or none, and `view` minds it.
    return values.as_strided([values.numel()], [1]).view(torch.uint8)


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def send_message(pair: Group, tag: int, payload: Tensor) -> None:
    envelope = np.zeros(_ENVELOPE_BYTES, np.uint8)
    _HEADER.pack_into(envelope.data, 0, tag, len(payload))
    if len(payload) <= _ENCLOSED_BYTES:
        envelope[_HEADER.size :][: len(payload)] = payload.cpu().numpy()
    pair.broadcast([envelope], pair.rank)
    if len(payload) > _ENCLOSED_BYTES:
        pair.broadcast([payload], pair.rank)


def receive_envelope(pair: Group, sender: int) -> Envelope:
    envelope = np.empty(_ENVELOPE_BYTES, np.uint8)
    pair.broadcast([envelope], sender)
    tag, nbytes = _HEADER.unpack_from(envelope.data)
    if nbytes > MAX_ROUND_BYTES:
        raise ProtocolError(f"Rank {sender} sent {nbytes} bytes; the limit is {MAX_ROUND_BYTES}.")
    if nbytes > _ENCLOSED_BYTES:
        return Envelope(tag, nbytes, None)
    return Envelope(tag, nbytes, torch.from_numpy(envelope)[_HEADER.size :][:nbytes])


def receive_payload(pair: Group, sender: int, envelope: Envelope, into: Tensor) -> None:
    if envelope.enclosed is None:
        pair.broadcast([into], sender)
    else:
        into.copy_(envelope.enclosed)
