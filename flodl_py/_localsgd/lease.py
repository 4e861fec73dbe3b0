"""What a rank and the ledger tell each other of a stream.

Sample i of shard s has the position s x SPAN + i. A shard's length is not known until a rank comes
to its end, and that rank then reports the rest of its span as read. If a stream starts over, the
shards of each pass are numbered on from those of the last.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from flodl_py._localsgd.ranges import Ranges, union, within

SPAN = 2**36
EVERYTHING: Ranges = ((0, 2**63),)
MOST_RANGES = 24  # in a lease, so that a report of it fits in a note

# A rank is dry when it has read its whole lease, and seeking while it skips to a position.
Status: TypeAlias = Literal["dry", "seeking", "reading"]


class Identity(Struct, frozen=True, array_like=True):
    """Ranks whose streams have the same one read the same samples in the same order."""

    digest: int
    head: int  # a digest of its first sample alone, or 0 if it has none
    count: int  # of its shards


class SavedState(Struct, frozen=True, array_like=True):
    """A `state_dict`, from which a shard can be read on."""

    position: int
    data: bytes


class Lease(Struct, frozen=True, array_like=True):
    ranges: Ranges = ()
    is_last: bool = False  # no more is to come, so a batch may be short
    states: tuple[SavedState, ...] = ()
    length: int = 0  # of a shard, by estimate
    compares: bool = False  # the rank is to digest its samples


class StreamReport(Struct, frozen=True, array_like=True):
    """How far a rank has read the shards that it holds."""

    epoch: int
    identity: Identity
    status: Status
    lanes: int = 1  # shards that it reads at once
    batch: int = 1  # positions
    length: int = 0  # the mean of the shards whose end it has seen
    samples: int = 0  # positions in its batches
    packed: tuple[int, ...] = ()  # those, and the ones that it has found to be empty
    states: tuple[SavedState, ...] = ()
    contents: tuple[int, int] = (0, 0)  # how many samples it has digested, and their digests' sum
    has_overrun: bool = False  # its lease, as a step must that finds it used up


def pack(ranges: Ranges) -> tuple[int, ...]:
    """Into small numbers, which take few bytes."""
    numbers, last = [], 0
    for position in (bound for span in ranges for bound in span):
        numbers += [position // SPAN - last, position % SPAN]
        last = position // SPAN
    return tuple(numbers)


def unpack(numbers: tuple[int, ...]) -> Ranges:
    bounds, shard = [], 0
    for step, offset in zip(numbers[::2], numbers[1::2], strict=True):
        shard += step
        bounds.append(shard * SPAN + offset)
    return tuple(zip(bounds[::2], bounds[1::2], strict=True))


def span_of(shard: int, count: int = 1) -> Ranges:
    return ((shard * SPAN, (shard + count) * SPAN),)


def spans_of(ranges: Ranges) -> Ranges:
    """The whole of each shard that they touch."""
    return union((start - start % SPAN, stop + -stop % SPAN) for start, stop in ranges)


def begun(ranges: Ranges) -> Ranges:
    """Those in the shards whose start they lack."""
    return within(ranges, spans_of(tuple((a, a + 1) for a, _ in ranges if a % SPAN)))


def open_shards(ranges: Ranges) -> int:
    """How many they hold the end of, and so an unknown number of samples."""
    return sum(stop // SPAN - start // SPAN for start, stop in ranges)


def first_shards(ranges: Ranges, count: int) -> Ranges:
    """Up to the end of the `count`th open one."""
    found = []
    for start, stop in ranges:
        if count <= 0:
            break
        found.append((start, min(stop, (start // SPAN + count) * SPAN)))
        count -= stop // SPAN - start // SPAN
    return tuple(found)
