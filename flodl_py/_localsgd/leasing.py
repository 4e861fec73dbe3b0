"""Leases one stream to the ranks that read it: whole shards while there are enough, or parts."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from flodl_py._localsgd.lease import (
    EVERYTHING,
    MOST_RANGES,
    SPAN,
    Identity,
    SavedState,
    begun,
    first_shards,
    open_shards,
    span_of,
    spans_of,
)
from flodl_py._localsgd.ranges import Ranges, part, union, within, without


class Source(Struct):
    """A stream that one or more ranks have."""

    identity: Identity
    pool: Ranges = EVERYTHING  # with the passes after the first, which only an endless run reads
    states: tuple[SavedState, ...] = ()
    length: int = 0  # of a shard, by estimate, or 0 until one has ended
    spares: int = 0  # further shards for each rank, since some have proved far shorter
    reached: Ranges = ()  # the last that has been read of each shard, if they are few
    contents: tuple[int, int] = (0, 0)  # as in a report

    def free(self, *, is_endless: bool) -> Ranges:
        """Until a shard has ended, the first pass may be all that there is."""
        if is_endless and self.length:
            return self.pool
        return within(self.pool, span_of(0, self.identity.count))


class Holder(Struct):
    """A rank, as the reader of a source."""

    source: int
    lanes: int = 1
    batch: int = 1
    is_dry: bool = False
    ranges: Ranges = ()
    read: Ranges = ()  # of those, and not committed
    recalled: Ranges = ()  # it may have begun these, which only its next report can tell
    shard: int = -1  # that it was last given a part of

    @property
    def unread(self) -> Ranges:
        """What a dry rank still holds is too little for a batch."""
        return () if self.is_dry else without(self.ranges, self.read)


class Demand(NamedTuple):
    """In positions."""

    quota: int  # for a window
    want: int  # to have in hand
    speed: float
    is_pinned: bool  # it has trained on since its last report


def recall(source: Source, holder: Holder, ranges: Ranges, *, is_pinned: bool) -> None:
    holder.ranges = without(holder.ranges, ranges)
    if is_pinned:
        holder.recalled = union(holder.recalled, ranges)
    else:
        source.pool = union(source.pool, ranges)


class Leasing:
    """One deal of a source, among the ranks in `demands`."""

    def __init__(
        self,
        source: Source,
        holders: Mapping[int, Holder],
        demands: Mapping[int, Demand],
        *,
        is_endless: bool,
    ) -> None:
        self._source = source
        self._holders = {rank: holders[rank] for rank in demands}
        self._demands = demands
        self._is_endless = is_endless
        self._repeats = is_endless and source.length > 0

    def deal(self) -> None:
        held = (open_shards(h.unread) + open_shards(h.recalled) for h in self._holders.values())
        shards = open_shards(self._free) + sum(held)
        if min(shards, self._source.identity.count) >= len(self._holders):
            self._deal_whole(shards)
        else:
            self._deal_parts()

    @property
    def _free(self) -> Ranges:
        return self._source.free(is_endless=self._is_endless)

    def _give(self, holder: Holder, ranges: Ranges) -> None:
        ranges = ranges[: max(MOST_RANGES - len(holder.ranges), 0)]
        holder.ranges = union(holder.ranges, ranges)
        self._source.pool = without(self._source.pool, ranges)

    def _recall(self, rank: int, ranges: Ranges) -> None:
        recall(self._source, self._holders[rank], ranges, is_pinned=self._demands[rank].is_pinned)

    def _deal_whole(self, shards: int) -> None:
        targets = {rank: self._shards_for(rank) for rank in self._holders}
        if is_scarce := sum(targets.values()) > shards:
            targets = self._by_speed(dict.fromkeys(targets, 1), shards - len(targets), targets)
        for rank in self._holders:
            unread = self._holders[rank].unread
            if open_shards(unread) > targets[rank] * (1 if is_scarce else 2):
                # Those that it has begun come first, since another would have to seek in them.
                kept = first_shards(begun(unread) + without(unread, begun(unread)), targets[rank])
                self._recall(rank, without(unread, union(kept)))
        # And they are dealt first, one to a rank, or faults would leave ever more of them.
        for _ in range(open_shards(begun(self._free))):
            able = [h for r, h in self._holders.items() if open_shards(h.unread) < targets[r]]
            if taker := min(able, key=lambda h: open_shards(begun(h.unread)), default=None):
                self._give(taker, first_shards(begun(self._free), 1))
        if self._repeats:
            self._share_the_pass(targets)
        for rank, holder in self._holders.items():
            self._give(holder, first_shards(self._free, targets[rank] - open_shards(holder.unread)))
            self._give(holder, within(self._free, spans_of(holder.unread)))

    def _shards_for(self, rank: int) -> int:
        holder, source = self._holders[rank], self._source
        offsets = [start % SPAN for start, _ in holder.unread]
        # The shortest shards end first, so those that are still open tell as much.
        length = max([source.length or holder.batch, *offsets, *(a % SPAN for a, _ in source.pool)])
        needed = -(-(self._demands[rank].want + sum(offsets)) // length)
        least = 2 * holder.lanes  # for each, one that is open and one to go on with
        if self._repeats:  # or it would read a shard of the next pass beside the same one of this
            least = min(least, source.identity.count // len(self._holders))
        return max(needed, least) + source.spares

    def _share_the_pass(self, targets: Mapping[int, int]) -> None:
        """By speed, so that no rank is far into the next while another has much left of this."""
        holders, count = self._holders, self._source.identity.count
        fresh = {rank: without(h.unread, begun(h.unread)) for rank, h in holders.items()}
        every = union(without(self._free, begun(self._free)), *fresh.values())
        this = span_of(every[0][0] // SPAN // count * count, count)
        busy = {rank: open_shards(begun(h.unread)) for rank, h in holders.items()}
        if (left := open_shards(within(every, this))) >= sum(targets.values()):
            return
        counts = self._by_speed(busy, left, targets)
        for rank in holders:
            own = within(fresh[rank], this)
            self._recall(rank, without(own, first_shards(own, counts[rank] - busy[rank])))
        for rank, holder in holders.items():
            lacking = counts[rank] - busy[rank] - open_shards(within(fresh[rank], this))
            self._give(holder, first_shards(within(self._free, this), lacking))

    def _by_speed(
        self, held: Mapping[int, int], further: int, most: Mapping[int, int]
    ) -> dict[int, int]:
        """Counts of shards, such that all ranks finish as nearly together as they can."""
        counts = dict(held)
        while further and (able := [rank for rank in counts if counts[rank] < most[rank]]):
            counts[min(able, key=lambda rank: (counts[rank] + 1) / self._demands[rank].speed)] += 1
            further -= 1
        return counts

    def _deal_parts(self) -> None:
        """Ranks that share a shard all read it, and each skips what is the others'."""
        lacking = {}
        for rank, holder in self._holders.items():
            want = self._demands[rank].want
            if self._samples_in(holder.unread) > 2 * want:
                self._recall(rank, part(holder.unread, want))
                holder.shard = holder.unread[0][0] // SPAN
            lacking[rank] = want - self._samples_in(holder.unread)
        # A window at a time, to stay close to the stream's order.
        while lacking := {
            rank: count
            for rank, count in lacking.items()
            if count > 0 and len(self._holders[rank].ranges) < MOST_RANGES and self._free
        }:
            for rank in lacking:
                if self._free:
                    ranges = self._next_part(rank)
                    self._give(self._holders[rank], ranges)
                    lacking[rank] -= max(self._samples_in(ranges), 1)

    def _next_part(self, rank: int) -> Ranges:
        holder, demand, length = self._holders[rank], self._demands[rank], self._source.length
        touched = first_shards(spans_of(self._free), self._source.identity.count)
        readers = {shard: 0 for a, b in touched for shard in range(a // SPAN, b // SPAN)}
        for other in self._holders.values():
            if other is not holder and other.shard in readers:
                readers[other.shard] += 1
        emptiest = min(readers, key=readers.__getitem__)
        if holder.shard not in readers or readers[holder.shard] > readers[emptiest]:
            holder.shard = emptiest
        count = demand.quota
        if length:  # so that each rank gets some of a short stream
            speeds = sum(each.speed for each in self._demands.values())
            count = min(count, int(length * demand.speed / speeds / 2))
        start, stop = within(self._free, span_of(holder.shard))[0]
        count = max(count // holder.batch, 1) * holder.batch
        is_the_end = start % SPAN < length <= start % SPAN + count
        return ((start, stop if is_the_end else min(start + count, stop)),)

    def _samples_in(self, ranges: Ranges) -> int:
        """By estimate, as long as a shard has not been read past the usual length."""
        length, samples = self._source.length or SPAN, 0
        for start, stop in ranges:
            end = (start // SPAN + 1) * SPAN
            usual = end - SPAN + length if start % SPAN <= length else end
            samples += min(stop, usual) - start
            if stop > end:
                samples += (stop - end) // SPAN * length + min(stop % SPAN, length)
        return samples
