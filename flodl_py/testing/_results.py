"""What a round gives each rank, worked out in one place with the relays' own arithmetic."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from flodl_py._base.limits import MIB, Sizing
from flodl_py._client.session import Reply
from flodl_py._protocol.records import Call, Contribution, Outcome
from flodl_py._reduce.dtypes import U8, Bytes
from flodl_py._reduce.fold import Fold
from flodl_py._reduce.layout import chunks_of, layout_of
from flodl_py._reduce.packing import Packed
from flodl_py._reduce.scaling import scale_weights


class LocalOffer(NamedTuple):
    call: Call
    contribution: Contribution
    source: Packed


def replies(offers: Mapping[int, LocalOffer], outcome: Outcome) -> dict[int, Reply]:
    """`offers` are sorted by rank, and nobody objects to them.

    No rows go with a vote, so an exchange passes every point at which a fault can be injected.
    """
    call = next(iter(offers.values())).call
    if call.op == "all_to_all":
        return _delivered(offers, outcome)
    nbytes = layout_of(call.schema).nbytes
    if call.op == "average":
        outcome = _screened(offers, outcome)
    givers = {rank: offers[rank] for rank in outcome.ranks if offers[rank].contribution.contributes}
    if not (nbytes and givers):
        return dict.fromkeys(offers, Reply(outcome))
    if call.slices:
        whole, chunks = (
            _reduced(call, givers),
            chunks_of(call.schema, Sizing.stripe_bytes, call.slices),
        )
        stripes = [whole[start:stop] for start, stop, _ in chunks]
        slices = (np.concatenate(stripes[at :: call.slices]) for at in range(call.slices))
        return {rank: Reply(outcome, own) for rank, own in zip(offers, slices, strict=True)}
    if call.op not in ("all_gather", "broadcast"):
        return dict.fromkeys(offers, Reply(outcome, _reduced(call, givers)))
    whole = np.concatenate([offer.source.read(0, nbytes) for offer in givers.values()])
    root = {call.root: Reply(outcome)} if call.op == "broadcast" else {}
    return dict.fromkeys(offers, Reply(outcome, whole, tuple(givers))) | root


def _screened(offers: Mapping[int, LocalOffer], outcome: Outcome) -> Outcome:
    givers = {rank: each.source for rank, each in offers.items() if each.contribution.contributes}
    rejected = tuple(rank for rank, source in givers.items() if not source.is_finite())
    ranks = tuple(rank for rank in offers if rank not in rejected)
    mass = min(sum((offers[rank].contribution.weight for rank in ranks), 0.0), sys.float_info.max)
    return replace(outcome, ranks=ranks, mass=mass, rejected=rejected)


@np.errstate(all="ignore")
def _reduced(call: Call, givers: Mapping[int, LocalOffer]) -> Bytes:
    scales, divisor = dict.fromkeys(givers, 1.0), 1.0
    if call.op == "average":
        weights = {rank: offer.contribution.weight for rank, offer in givers.items()}
        scales, divisor = scale_weights(weights, (), headroom=True)
    fold, layout = Fold(call.op, divisor=divisor), layout_of(call.schema)
    result = np.empty(layout.nbytes, U8)
    for start, stop, dtype in layout.chunks(MIB):
        out = result[start:stop].view(dtype)
        total = np.empty(len(out), fold.sum_dtype(dtype))
        for position, (rank, offer) in enumerate(givers.items()):
            values = offer.source.read(start, stop).view(dtype)
            fold.add(values, scales[rank], total, first=not position)
        fold.finish([total], dtype, out)
    return result


def _delivered(offers: Mapping[int, LocalOffer], outcome: Outcome) -> dict[int, Reply]:
    inboxes: dict[int, dict[int, Bytes]] = defaultdict(dict)
    for rank, (_, contribution, source) in offers.items():
        start = 0
        for target, nbytes in contribution.sends:
            if nbytes:
                inboxes[target][rank] = source.read(start, start + nbytes)
                start += nbytes
    delivered = dict.fromkeys(offers, Reply(outcome, spans=()))
    for target, got in inboxes.items():
        edges = pairwise(accumulate(map(len, got.values()), initial=0))
        spans = tuple((source, *span) for source, span in zip(got, edges, strict=True))
        delivered[target] = Reply(outcome, np.concatenate([*got.values()]), spans=spans)
    return delivered
