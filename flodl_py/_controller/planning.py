"""How an attempt crosses between hosts: its chunks, their owners, and the window."""

import heapq
from collections.abc import Mapping
from itertools import cycle

from msgspec.structs import replace

from flodl_py._base.limits import MIB, Sizing
from flodl_py._controller.routing import Route, Router
from flodl_py._protocol import records
from flodl_py._protocol.planning import chunk_size, spread_of
from flodl_py._reduce.error_feedback import Feedback
from flodl_py._reduce.fold import Fold
from flodl_py._reduce.layout import layout_of

_CHUNK_S = 0.004  # on the slowest link; longer chunks leave it idle as a round starts and ends
_LONGEST_CHUNK_S = 0.035  # for which the least size of a chunk gives way, down to an eighth
_QUEUE_S = 0.06  # of data in flight beyond the round trip's; much more overflows a switch's queue
_ROUND_TRIPS = 4  # of data in flight, so that a path that measured slow is still filled
_MIN_WINDOW_CHUNKS = 4
_CHUNKS_AN_OWNER = 4  # at least, in a round and in the window, so that all links stay busy
_LONGEST_PATTERN = 64  # of owners, unless there are more owners than that
_CARRIED_BYTES = 32 * MIB  # of a group's rounding errors, past which relays own a star's chunks


def routed(
    plan: records.AttemptPlan, sizing: Sizing, router: Router, feedback: Feedback
) -> records.AttemptPlan:
    """`feedback` has the rounding errors that the controller carries."""
    call, hosts = plan.call, tuple(share.host for share in plan.shares)
    nbytes = layout_of(call.schema).nbytes
    router.large_rounds += nbytes > sizing.brief_bytes
    if len(hosts) == 1:  # it owns every chunk, and no payload leaves it
        return plan
    shrink = _wire_bytes(call) / nbytes if nbytes else 1.0
    nbytes *= spread_of(call, plan.shares)
    wire_bytes = nbytes * shrink if plan.contributors else 0
    route = router.route(hosts, wire_bytes, controller_may_own=_controller_may_own(call, feedback))
    chunk_bytes, window_chunks = _cut(sizing, route, len(hosts), nbytes, shrink)
    if call.op == "all_to_all":  # nothing is owned, but the owners say which links exist
        owners = tuple(route.shares)
    elif call.slices:  # a chunk that its slice's host owns has no result to send
        others = cycle(route.shares)
        owners = tuple(h if h in route.shares else next(others) for h in plan.slice_homes())
        window_chunks = _window_of_stripes(sizing, chunk_bytes * window_chunks, call.slices)
    else:
        owners = _pattern(route.shares, max(-(-nbytes // chunk_bytes), 1))
    return replace(
        plan,
        owners=owners,
        chunk_bytes=chunk_size(call, plan.shares, chunk_bytes, sizing),
        window_chunks=window_chunks,
        detoured=route.detoured,
    )


def _window_of_stripes(sizing: Sizing, window_bytes: int, slices: int) -> int:
    """With a stripe of every slice in it, if that fits, so that no link waits for its turn."""
    wanted = max(window_bytes // sizing.stripe_bytes, slices + 1)
    return max(min(wanted, sizing.host_window_bytes // sizing.stripe_bytes), 2)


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
