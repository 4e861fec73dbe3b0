"""The shards of a stream: who holds each, and how far it has been read.

Each position of a source is in its pool, in one rank's lease, recalled from one, or committed.
"""

from collections.abc import Mapping
from itertools import combinations, pairwise

from msgspec import Struct

from flodl_py._localsgd.lease import MOST_RANGES, SPAN, Lease, StreamReport, span_of, unpack
from flodl_py._localsgd.leasing import Demand, Holder, Leasing, Source, recall
from flodl_py._localsgd.ranges import Ranges, union, within, without

__all__ = ["Shards", "StreamReport"]

_MOST_SOURCES = 256  # that no rank reads, which are kept for one that comes back
_MOST_WORKERS = 256  # whose streams can be taken up where the last epoch left them
_MOST_SPARES = 15
_COMPARED_SAMPLES = 2**16
_UNMEASURED_BATCHES = 96  # to have in hand before it is known how many a step takes
_NOT_SHARED = (
    "so each rank trains on all of them. To have them shared out, give every rank the same "
    "dataset, batch size and num_workers, and seed any shuffle; or shard the stream by rank"
)


class Shards(Struct):
    """Part of the ledger, and stored in checkpoints."""

    is_endless: bool = False  # the stream starts over, and the ledger counts steps
    sources: dict[int, Source] = {}  # by their identities' digests
    holders: dict[int, Holder] = {}
    left_at: dict[int, Ranges] = {}  # by rank, what its source had `reached` in the last epoch
    has_compared: bool = False  # the sources, which is done in one epoch only
    draws: float = 0.0  # batches in a step, if the ledger counts those and one is committed
    notice: str = ""

    def validate(self) -> None:
        for key, source in self.sources.items():
            held = (h.ranges + h.recalled for h in self._holders_of(key).values())
            spans = sorted(sum(held, source.pool))
            assert all(a[1] <= b[0] for a, b in pairwise(spans)), "a sample is in two places"

    def begin_epoch(self) -> None:
        if self.sources and not self.is_endless:
            self.left_at = {r: self.sources[h.source].reached for r, h in self.holders.items()}
            self.sources, self.holders, self.has_compared = {}, {}, True

    def lease_of(self, rank: int) -> Lease:
        if not (holder := self.holders.get(rank)):
            return Lease()
        source = self.sources[holder.source]
        has_more = len(holder.ranges) < MOST_RANGES and source.free(is_endless=False)
        compares = len(self.sources) > 1 and source.contents[0] < _COMPARED_SAMPLES
        return Lease(
            holder.ranges,
            not (has_more or self.is_endless),
            source.states,
            source.length,
            compares and not (self.has_compared or self.is_endless),
        )

    def is_finished(self, rank: int) -> bool:
        """Whether all of this rank's stream is committed."""
        holder = self.holders.get(rank)
        return holder is not None and not self.is_endless and not self._unread(holder.source)

    def hear(self, rank: int, report: StreamReport) -> None:
        """What holds whether or not the rank's work is committed."""
        identity = report.identity
        if identity.digest not in self.sources:
            if identity.head and identity.head in (s.identity.head for s in self.sources.values()):
                self.notice = (
                    f"the ranks' streams begin with the same sample but differ, {_NOT_SHARED}"
                )
            unheld = [key for key in self.sources if not self._holders_of(key)]
            for key in unheld[:-_MOST_SOURCES]:
                del self.sources[key]
            self.sources[identity.digest] = Source(identity)
        if rank not in self.holders or self.holders[rank].source != identity.digest:
            self.remove(rank)
            self.holders[rank] = Holder(identity.digest)
        holder, source = self.holders[rank], self.sources[identity.digest]
        holder.lanes, holder.batch = report.lanes, report.batch
        holder.is_dry, holder.read = report.status == "dry", unpack(report.packed)
        if report.length:  # a rank that has just come may have seen only a short one
            source.length = max(report.length, source.length * 7 // 8)

    def commit(self, rank: int, batches: int, report: StreamReport) -> None:
        """`batches` are as the ledger counts them."""
        self.hear(rank, report)
        own = self.holders[rank]
        source, read = self.sources[own.source], own.read
        source.pool = without(union(source.pool, own.recalled), read)
        own.read = own.recalled = ()
        for holder in self._holders_of(own.source).values():  # a shard's end cuts theirs too
            holder.ranges = without(holder.ranges, read)
            holder.recalled = without(holder.recalled, read)
        if report.has_overrun:
            source.spares = min(2 * source.spares + 1, _MOST_SPARES)
        if self.is_endless and batches and report.samples:
            self.draws = report.samples / report.batch / batches
        if source.identity.count <= _MOST_WORKERS and not self.is_endless:
            source.reached = _last_of_each_shard(union(source.reached, read), source.identity.count)
        source.states += report.states
        count, total = source.contents
        source.contents = count + report.contents[0], (total + report.contents[1]) % 2**64
        if not (self.has_compared or self._unread(own.source)):
            self._compare()

    def release(self, rank: int) -> None:
        """Of a rank that has no work in hand."""
        if holder := self.holders.get(rank):
            source = self.sources[holder.source]
            source.pool = union(source.pool, holder.ranges, holder.recalled)
            holder.ranges = holder.recalled = holder.read = ()
            holder.is_dry = False

    def remove(self, rank: int) -> None:
        self.release(rank)
        self.holders.pop(rank, None)

    def demand(self, rank: int, usual: Demand, batch: int) -> Demand:
        """`usual` is in the ledger's samples, of which `batch` make one of the rank's batches."""
        holder = self.holders[rank]
        rate = holder.batch * (self.draws or 1) / batch
        want = round(usual.want * rate)
        if self.is_endless and not self.draws:
            want = max(want, _UNMEASURED_BATCHES * holder.batch)
        return usual._replace(quota=round(usual.quota * rate), want=max(want, holder.batch))

    def deal(self, demands: Mapping[int, Demand], pinned: Mapping[int, int]) -> None:
        for key, source in self.sources.items():
            holders = self._holders_of(key)
            for rank in holders.keys() - demands.keys():
                recall(source, holders[rank], holders[rank].ranges, is_pinned=pinned[rank] > 0)
            if theirs := {rank: demands[rank] for rank in holders if rank in demands}:
                Leasing(source, holders, theirs, is_endless=self.is_endless).deal()
            for holder in holders.values():
                holder.is_dry = False  # as far as is known of its new lease
            self._keep_the_best_states(key)

    def _holders_of(self, key: int) -> dict[int, Holder]:
        return {rank: h for rank, h in sorted(self.holders.items()) if h.source == key}

    def _unread(self, key: int) -> Ranges:
        held = (h.ranges + h.recalled for h in self._holders_of(key).values())
        return union(self.sources[key].free(is_endless=self.is_endless), *held)

    def _keep_the_best_states(self, key: int) -> None:
        """For each shard, the last from which all that is left of it can be read."""
        source, unread, best = self.sources[key], self._unread(key), {}
        for state in sorted(source.states, key=lambda state: state.position):
            left = within(span_of(state.position // SPAN), unread)
            if left and state.position <= left[0][0]:
                best[state.position // SPAN] = state
        source.states = tuple(best.values())

    def _compare(self) -> None:
        whole = [s.contents for key, s in self.sources.items() if not self._unread(key)]
        if any(one == other and one[0] for one, other in combinations(whole, 2)):
            self.notice = f"the ranks' streams have the same samples in other orders, {_NOT_SHARED}"


def _last_of_each_shard(ranges: Ranges, count: int) -> Ranges:
    ends = (within(span_of(shard), ranges) for shard in range(count))
    return tuple((own[-1][1] - 1, own[-1][1]) for own in ends if own)
