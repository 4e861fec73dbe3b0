"""From the offers of a round to the plan of one attempt."""

import sys
from collections import defaultdict
from collections.abc import Collection, Mapping

from flodl_py._limits import Sizing
from flodl_py.controller.roster import Member
from flodl_py.reduce.scaling import scale_weights
from flodl_py.wire.records import CONTROLLER, AttemptId, Call, HostShare, Outcome, Plan, Stake

_MIN_WINDOW_CHUNKS = 4
_WIDEST_ELEMENT_BYTES = 16


def make_plan(
    attempt: AttemptId,
    call: Call,
    stakes: Mapping[int, Stake],
    members: Mapping[int, Member],
    sizing: Sizing,
    *,
    rejected: Collection[int],
    headroom: bool,
) -> Plan:
    accepted = {rank: stakes[rank] for rank in sorted(stakes) if rank not in rejected}
    scales, divisor = _scales(call, accepted, headroom)
    ranks_on: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(stakes):
        ranks_on[members[rank].seat.host].append(rank)
    shares = tuple(
        HostShare(host, tuple(ranks), {rank: scales[rank] for rank in ranks if rank in scales})
        for host, ranks in ranks_on.items()
    )
    one_host = len(shares) == 1  # it owns every chunk, and no payload leaves it
    chunk_bytes, window_chunks = (sizing.block_bytes, 1) if one_host else _cut(sizing, len(shares))
    if call.op == "all_gather":  # a chunk's result is as large as all its contributions
        chunk_bytes = max(chunk_bytes >> (len(scales) - 1).bit_length(), _WIDEST_ELEMENT_BYTES)
    # flodl ranks get their reply as bf16 even on one host, and all ranks must get the same bits.
    narrow = not one_host or any(stake.premultiplied for stake in stakes.values())
    return Plan(
        id=attempt,
        call=call,
        shares=shares,
        owners=(shares[0].host if one_host else CONTROLLER,),
        chunk_bytes=chunk_bytes,
        window_chunks=window_chunks,
        divisor=divisor,
        narrow_result=narrow and call.wire == "bf16",
        # On one host a retry is cheap, so the culprit is looked for only once a sum has gone wrong.
        screens_ranks=call.op == "average" and (headroom or not one_host),
        outcome=Outcome(
            attempt.run,
            attempt.group,
            attempt.number,
            members=tuple(sorted(members)),
            ranks=tuple(accepted),
            mass=min(sum(stake.weight for stake in accepted.values()), sys.float_info.max),
            rejected=tuple(sorted(stakes.keys() - accepted.keys())),
            absent=tuple(sorted(members.keys() - stakes.keys())),
            notes={rank: stake.note for rank, stake in stakes.items() if stake.note},
            attempt=attempt,
        ),
    )


def _scales(
    call: Call, accepted: Mapping[int, Stake], headroom: bool
) -> tuple[dict[int, float], float]:
    weights = {rank: stake.weight for rank, stake in accepted.items() if stake.contributes}
    if call.op != "average":
        return dict.fromkeys(weights, 1.0), 1.0
    if not any(weights.values()):
        return {}, 1.0
    premultiplied = [rank for rank in weights if accepted[rank].premultiplied]
    return scale_weights(weights, premultiplied, headroom=headroom)


def _cut(sizing: Sizing, hosts: int) -> tuple[int, int]:
    """The chunk size and the window, which shrink as more hosts share the owner's memory."""
    window_bytes = min(sizing.host_window_bytes, sizing.total_window_bytes // hosts)
    chunk_bytes = sizing.chunk_bytes
    while chunk_bytes > sizing.min_chunk_bytes and chunk_bytes * _MIN_WINDOW_CHUNKS > window_bytes:
        chunk_bytes //= 2
    return chunk_bytes, max(window_bytes // chunk_bytes, 2)
