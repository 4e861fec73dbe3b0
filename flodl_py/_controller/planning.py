"""From the offers of a round to the plan of one attempt."""

import heapq
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping

from flodl_py._base.limits import MIB, Sizing
from flodl_py._controller.roster import Member
from flodl_py._controller.routing import Route, Router
from flodl_py._protocol import records
from flodl_py._reduce.error_feedback import Feedback
from flodl_py._reduce.fold import Fold
from flodl_py._reduce.layout import layout_of
from flodl_py._reduce.scaling import scale_weights

_CHUNK_S = 0.004  # on the slowest link; longer chunks leave it idle as a round starts and ends
_LONGEST_CHUNK_S = 0.035  # for which the least size of a chunk gives way, down to an eighth
_QUEUE_S = 0.06  # of data in flight beyond the round trip's; much more overflows a switch's queue
_ROUND_TRIPS = 4  # of data in flight, so that a path that measured slow is still filled
_MIN_WINDOW_CHUNKS = 4
_CHUNKS_AN_OWNER = 4  # at least, in a round and in the window, so that all links stay busy
_LONGEST_PATTERN = 64  # of owners, unless there are more owners than that
_WIDEST_ELEMENT_BYTES = 16
_CARRIED_BYTES = 32 * MIB  # of a group's rounding errors, past which relays own a star's chunks


def make_plan(
    attempt: records.AttemptId,
    call: records.Call,
    contributions: Mapping[int, records.Contribution],
    members: Mapping[int, Member],
    sizing: Sizing,
    router: Router,
    *,
    rejected: Collection[int],
    headroom: bool,
    feedback: Feedback,
) -> records.AttemptPlan:
    """`feedback` has the rounding errors that the controller carries."""
    accepted = {rank: contributions[rank] for rank in sorted(contributions) if rank not in rejected}
    scales, divisor = _scales(call, accepted, headroom)
    ranks_on: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(contributions):
        ranks_on[members[rank].session.host].append(rank)
    shares = tuple(
        records.HostShare(host, tuple(ranks), {r: scales[r] for r in ranks if r in scales})
        for host, ranks in ranks_on.items()
    )
    one_host = len(shares) == 1  # it owns every chunk, and no payload leaves it
    owners: tuple[str, ...] = (shares[0].host,)
    detoured: tuple[str, ...] = ()
    chunk_bytes, window_chunks = sizing.block_bytes, 1
    # A gathered chunk is as large as all its contributions, and a host's as all of that host's.
    on_a_host = max(len(share.scales) for share in shares)
    spread = max({"all_gather": len(scales), "all_to_all": on_a_host}.get(call.op, 1), 1)
    nbytes = layout_of(call.schema).nbytes
    router.large_rounds += nbytes > sizing.brief_bytes
    if not one_host:
        shrink = _wire_bytes(call) / nbytes if nbytes else 1.0
        wire_bytes = nbytes * shrink * spread if scales else 0
        may_own = _controller_may_own(call, feedback)
        route = router.route(tuple(ranks_on), wire_bytes, controller_may_own=may_own)
        chunk_bytes, window_chunks = _cut(sizing, route, len(shares), nbytes * spread, shrink)
        owners = _pattern(route.shares, max(-(-nbytes * spread // chunk_bytes), 1))
        if call.op == "all_to_all":  # nothing is owned, but the owners say which links exist
            owners = tuple(route.shares)
        detoured = route.detoured
    chunk_bytes = max(chunk_bytes >> (spread - 1).bit_length(), _WIDEST_ELEMENT_BYTES)
    # flodl ranks get their reply as bf16 even on one host, and all ranks must get the same bits.
    has_flodl_ranks = any(each.premultiplied for each in contributions.values())
    narrow = not one_host or has_flodl_ranks or call.always_rounds
    return records.AttemptPlan(
        id=attempt,
        call=call,
        shares=shares,
        owners=owners,
        chunk_bytes=chunk_bytes,
        window_chunks=window_chunks,
        divisor=divisor,
        narrow_result=narrow and call.wire != "f32",
        # On one host a retry is cheap, so the culprit is looked for only once a sum has gone wrong.
        screens_ranks=call.op == "average" and (headroom or not one_host),
        outcome=records.Outcome(
            attempt.run,
            attempt.group,
            attempt.number,
            members=tuple(sorted(members)),
            ranks=tuple(accepted),
            mass=min(sum(each.weight for each in accepted.values()), sys.float_info.max),
            rejected=tuple(sorted(contributions.keys() - accepted.keys())),
            absent=tuple(sorted(members.keys() - contributions.keys())),
            notes={rank: each.note for rank, each in contributions.items() if each.note},
            attempt=attempt,
        ),
        detoured=detoured,
        sends={rank: each.sends for rank, each in contributions.items() if each.sends},
    )


def _scales(
    call: records.Call, accepted: Mapping[int, records.Contribution], headroom: bool
) -> tuple[dict[int, float], float]:
    weights = {rank: each.weight for rank, each in accepted.items() if each.contributes}
    if call.op != "average":
        return dict.fromkeys(weights, 1.0), 1.0
    if not any(weights.values()):
        return {}, 1.0
    premultiplied = [rank for rank in weights if accepted[rank].premultiplied]
    return scale_weights(weights, premultiplied, headroom=headroom)


def _controller_may_own(call: records.Call, feedback: Feedback) -> bool:
    if call.feedback is None or call.wire == "f32":
        return True
    if call.contents:
        feedback.drop(call.supersedes)
    lanes = layout_of(call.schema).lanes.items()
    count = sum((stop - start) // dtype.itemsize for dtype, (start, stop) in lanes)
    return feedback.has_room(call.errors_key, count, _CARRIED_BYTES)


def _wire_bytes(call: records.Call) -> int:
    fold, total = Fold(call.op, call.wire), 0
    for dtype, (start, stop) in layout_of(call.schema).lanes.items():
        codec = fold.part_codec(dtype)
        total += codec.nbytes((stop - start) // dtype.itemsize) if codec else stop - start
    return total


def _cut(sizing: Sizing, route: Route, hosts: int, nbytes: int, shrink: float) -> tuple[int, int]:
    """The chunk size and the window. `shrink` is the wire's bytes for each of the tensors'."""
    least = max(_CHUNKS_AN_OWNER * len(route.shares), _MIN_WINDOW_CHUNKS)
    room = sizing.total_window_bytes / (hosts * max(route.shares.values()))  # of an owner's memory
    room = min(sizing.host_window_bytes, room) / shrink
    largest = min(min(sizing.chunk_bytes, route.slowest * _CHUNK_S) / shrink, room / least)
    if len(route.shares) > 1:
        largest = min(largest, nbytes / least)
    smallest = max(route.slowest * _LONGEST_CHUNK_S, sizing.min_chunk_bytes / 8)
    smallest, chunk_bytes = min(smallest, sizing.min_chunk_bytes), sizing.block_bytes
    while chunk_bytes > largest and chunk_bytes * min(shrink, 1) > smallest:
        chunk_bytes //= 2
    in_flight = (_ROUND_TRIPS * route.round_trip_s + _QUEUE_S) / route.cost / shrink
    return chunk_bytes, max(int(min(max(in_flight, least * chunk_bytes), room)) // chunk_bytes, 2)


def _pattern(shares: Mapping[str, float], chunks: int) -> tuple[str, ...]:
    """The owners of successive chunks, each as often as its share and evenly spread."""
    if max(shares.values()) == min(shares.values()):
        return tuple(shares)[:chunks]
    turns = [(0.5 / share, owner) for owner, share in shares.items()]
    heapq.heapify(turns)
    pattern = []
    for _ in range(min(chunks, max(_LONGEST_PATTERN, _CHUNKS_AN_OWNER * len(shares)))):
        due, owner = turns[0]
        heapq.heapreplace(turns, (due + 1 / shares[owner], owner))
        pattern.append(owner)
    return tuple(pattern)
