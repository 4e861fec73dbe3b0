"""From the offers of a round to the plan of one attempt, as it would run on one host.

The controller and a relay with a lease both plan so. For several hosts, the controller then routes.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from flodl_py._base.limits import Sizing
from flodl_py._protocol.records import (
    AttemptId,
    AttemptPlan,
    Call,
    Contribution,
    Failure,
    HostShare,
    Outcome,
)
from flodl_py._reduce.layout import check_round_size, layout_of, schema_of_bytes
from flodl_py._reduce.ops import check_domain, check_slices
from flodl_py._reduce.scaling import scale_weights
from flodl_py.errors import ConfigError

_WIDEST_ELEMENT_BYTES = 16


def make_plan(
    attempt: AttemptId,
    call: Call,
    contributions: Mapping[int, Contribution],
    homes: Mapping[int, str],
    sizing: Sizing,
    *,
    rejected: Collection[int] = (),
    headroom: bool = False,
) -> AttemptPlan:
    """`homes` has the host of every member."""
    sends = {}
    if call.op == "all_to_all" or (call.op == "vote" and _all_have_room(contributions)):
        sends = {rank: each.sends for rank, each in contributions.items() if each.sends}
        longest = max(each.payload_bytes(call) for each in contributions.values())
        call = replace(call, op="all_to_all", schema=schema_of_bytes(longest))
    accepted = {rank: contributions[rank] for rank in sorted(contributions) if rank not in rejected}
    scales, divisor = _scales(call, accepted, headroom)
    ranks_on: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(contributions):
        ranks_on[homes[rank]].append(rank)
    shares = tuple(
        HostShare(host, tuple(ranks), {r: scales[r] for r in ranks if r in scales})
        for host, ranks in ranks_on.items()
    )
    one_host = len(shares) == 1
    # flodl ranks get their reply as bf16 even on one host, and all ranks must get the same bits.
    has_flodl_ranks = any(each.premultiplied for each in contributions.values())
    narrow = not one_host or has_flodl_ranks or call.always_rounds
    return AttemptPlan(
        id=attempt,
        call=call,
        shares=shares,
        owners=(shares[0].host,),
        chunk_bytes=chunk_size(call, shares, sizing.block_bytes, sizing),
        window_chunks=1,
        divisor=divisor,
        narrow_result=narrow and call.wire != "f32",
        # On one host a retry is cheap, so the culprit is looked for only once a sum has gone wrong.
        screens_ranks=call.op == "average" and (headroom or not one_host),
        outcome=outcome_of(attempt, contributions, tuple(sorted(homes)), rejected),
        sends=sends,
    )


def outcome_of(
    attempt: AttemptId,
    contributions: Mapping[int, Contribution],
    members: tuple[int, ...],
    rejected: Collection[int] = (),
) -> Outcome:
    ranks = tuple([rank for rank in sorted(contributions) if rank not in rejected])
    return Outcome(
        attempt.run,
        attempt.group,
        attempt.number,
        members,
        ranks,
        mass=min(sum([contributions[rank].weight for rank in ranks]), sys.float_info.max),
        rejected=tuple(sorted(contributions.keys() & rejected)) if rejected else (),
        absent=tuple([rank for rank in members if rank not in contributions]),
        notes={rank: each.note for rank, each in contributions.items() if each.note},
        attempt=attempt,
    )


def spread_of(call: Call, shares: Sequence[HostShare]) -> int:
    """A gathered chunk is as large as all its contributions, and a host's as all of that host's."""
    counts = [len(share.scales) for share in shares]
    return max({"all_gather": sum(counts), "all_to_all": max(counts)}.get(call.op, 1), 1)


def chunk_size(call: Call, shares: Sequence[HostShare], wanted_bytes: int, sizing: Sizing) -> int:
    if call.slices:  # the ranks have laid their payloads out by it
        return sizing.stripe_bytes
    return max(wanted_bytes >> (spread_of(call, shares) - 1).bit_length(), _WIDEST_ELEMENT_BYTES)


def find_bad_payloads(call: Call, contributions: Mapping[int, Contribution]) -> Failure | None:
    """Here and not on each rank: one that failed alone would pair its next call with this round."""
    if call.op not in ("vote", "all_to_all") and any(c.sends for c in contributions.values()):
        return Failure("protocol", f"A round of {call.op!r} has no addressed bytes.")
    if call.slices not in (0, len(contributions)):
        return Failure("protocol", f"{len(contributions)} ranks cannot keep {call.slices} slices.")
    incoming = _incoming(contributions)
    if call.op == "all_to_all" and (strangers := incoming.keys() - contributions.keys()):
        return Failure("config", f"An exchange cannot send to rank {min(strangers)}: not a member.")
    try:
        layout = layout_of(call.schema)
        check_domain(call.op, layout)
        check_round_size(max(each.payload_bytes(call) for each in contributions.values()))
        if call.op == "all_to_all":
            check_round_size(max(incoming.values(), default=0))
        if call.op == "all_gather":
            check_round_size(layout.nbytes * len(contributions))
        if call.slices:
            check_slices(layout.specs[0].shape, len(contributions))
    except ConfigError as error:
        return Failure.of(error)
    return None


def branches(hosts: Sequence[str], fan_out: int) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The hosts to which a plan is sent, each with those to which it passes the plan on."""
    size = max(-(-len(hosts) // fan_out), 1)
    for start in range(0, len(hosts), size):
        yield hosts[start], tuple(hosts[start + 1 : start + size])


def _incoming(contributions: Mapping[int, Contribution]) -> Counter[int]:
    incoming = Counter[int]()
    for each in contributions.values():
        for target, nbytes in each.sends:
            incoming[target] += nbytes
    return incoming


def _all_have_room(contributions: Mapping[int, Contribution]) -> bool:
    rooms = {rank: each.room for rank, each in contributions.items() if each.room is not None}
    return len(rooms) == len(contributions) and all(
        nbytes <= rooms.get(target, -1) for target, nbytes in _incoming(contributions).items()
    )


def _scales(
    call: Call, accepted: Mapping[int, Contribution], headroom: bool
) -> tuple[dict[int, float], float]:
    if call.op == "all_to_all":
        return {rank: 1.0 for rank, each in accepted.items() if each.sends}, 1.0
    weights = {rank: each.weight for rank, each in accepted.items() if each.contributes}
    if call.op != "average":
        return dict.fromkeys(weights, 1.0), 1.0
    if not any(weights.values()):
        return {}, 1.0
    premultiplied = [rank for rank in weights if accepted[rank].premultiplied]
    return scale_weights(weights, premultiplied, headroom=headroom)
