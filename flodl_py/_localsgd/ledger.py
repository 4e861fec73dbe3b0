"""The work ledger: each sample of an epoch is in the pool, in one rank's queue, or committed.

A rank works through its queue from the front, so one number says what it has done. Queues reach
past the next window, so that data workers can prefetch across a sync. Where batches are divided, a
queue holds the rank's slice of each.
"""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise

from msgspec import Struct

from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.lease import StreamReport
from flodl_py._localsgd.leasing import Demand
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.ranges import Ranges, joined, length, part
from flodl_py._localsgd.shards import Shards
from flodl_py._localsgd.shares import Shares, of_a_short_batch

_LEAST_LOOKAHEAD_BATCHES = 16  # covers an accumulation that has not been seen yet


class Assignment(Struct):
    profile: RankProfile
    queue: Ranges = ()
    pinned: int = 0  # at the front of the queue, and perhaps yielded already
    spent: bool = False  # it takes no more of this epoch
    benched: bool = False  # for one window, so that another rank tries what gave it NaN
    barred: bool = False  # by the guard, so it takes nothing while there is any other
    taken: int = 0  # samples committed in this epoch
    share: int = 0  # of a divided batch, as its queue was dealt
    slices: tuple[int, ...] = ()  # the lengths of the queue's, one for each batch; some may be 0
    lags: bool = False  # a window of this epoch had a divided batch that it took no part in

    def slices_in(self, samples: int) -> int:
        """How many hold the first `samples` of the queue."""
        return min(bisect_left([0, *accumulate(self.slices)], samples), len(self.slices))


class Ledger(Struct):
    size: int | None  # samples in an epoch; None for an iterable dataset
    epoch: int = 0
    pool: Ranges = ()
    done: int = 0  # samples committed in this epoch
    batches: int = 0  # committed in all epochs
    samples: int = 0  # and these
    epoch_batches: int = 0  # in this one, where a divided batch counts once
    workers: dict[int, Assignment] = {}
    # For a scheduler, an epoch that the script cuts short counts as much as one rank took of it.
    uncounted: int = 0  # samples of finished epochs
    worth: float = 1.0  # of a committed sample, going by the last epoch
    shards: Shards | None = None  # of an iterable dataset

    @property
    def remaining(self) -> int | None:
        return None if self.size is None else self.size - self.done

    @property
    def notice(self) -> str:
        """For the script's author, if the ranks' streams are not shared out as they could be."""
        return self.shards.notice if self.shards else ""

    def validate(self) -> None:
        if self.shards:
            self.shards.validate()
        if self.size is not None:
            spans = sorted(sum((worker.queue for worker in self.workers.values()), self.pool))
            assert all(a[1] <= b[0] for a, b in pairwise(spans)), "a sample is in two places"
            assert length(tuple(spans)) == self.remaining, "a sample is in no place"

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self.done, self.epoch_batches = epoch, 0, 0
        self.pool = ((0, self.size),) if self.size else ()
        self.workers = {rank: Assignment(worker.profile) for rank, worker in self.workers.items()}
        if self.shards:
            self.shards.begin_epoch()

    def end_epoch(self) -> None:
        workers, self.worth = self.workers.values(), 1.0
        if self.size and self.remaining and all(worker.spent for worker in workers):
            most = max(worker.taken for worker in workers)
            self.uncounted += self.size - most
            self.worth = most / (self.done or 1)
        self.begin_epoch(self.epoch + 1)

    def cursor(self, rank: int, samples: int, batches: int, *, is_divided: bool) -> Cursor:
        """Of a rank that has taken so many since its last commit."""
        worker = self.workers[rank]
        slices = worker.slices[batches:] if is_divided else None
        if not (shards := self.shards):
            return Cursor(worker.queue, samples, slices)
        lease, left_at = shards.lease_of(rank), shards.left_at.get(rank, ())
        return Cursor(worker.queue, samples, slices, lease, batches, left_at)

    def lacks_lease(self, rank: int) -> bool:
        """In a run of steps, where it would have to read what may be another's."""
        shards = self.shards
        return shards is not None and shards.is_endless and not shards.lease_of(rank).ranges

    def hear(self, rank: int, stream: StreamReport | None) -> None:
        """Of each report, whatever becomes of its window."""
        if stream and (shards := self._shards_for(stream)):
            shards.hear(rank, stream)
            if stream.status != "reading" and not shards.is_endless:
                self.workers[rank].spent = False  # its script still wants a batch

    def _shards_for(self, stream: StreamReport) -> Shards | None:
        """Unless the report is of an epoch that is over. An older checkpoint has none yet."""
        self.shards = self.shards or Shards()
        return self.shards if self.shards.is_endless or stream.epoch == self.epoch else None

    def commit(
        self, rank: int, samples: int, batches: int, stream: StreamReport | None = None
    ) -> None:
        worker = self.workers[rank]
        worker.queue = part(worker.queue, samples)
        worker.slices = worker.slices[batches:]
        worker.taken += samples
        self.done += samples
        self.samples += samples
        self.batches += batches
        if stream and (shards := self._shards_for(stream)):
            self.hear(rank, stream)
            shards.commit(rank, batches, stream)

    def trim(self, rank: int, keep: int) -> None:
        worker = self.workers[rank]
        if surplus := part(worker.queue, keep):
            self.pool = joined(sorted(self.pool + surplus))
            worker.queue = part(worker.queue, 0, keep)
        worker.slices = worker.slices[: worker.slices_in(keep)]
        worker.pinned = min(worker.pinned, keep)

    def empty(self, rank: int) -> None:
        """Without a share, so that the next deal divides anew the batches that it had a part of."""
        self.trim(rank, 0)
        self.workers[rank].share = 0
        if self.shards:
            self.shards.release(rank)

    def is_even(self, batch: int) -> bool:
        """Whether each rank with a share takes as many batches in this epoch as one process would.

        Slices that go back to the pool make further ones. A rank has fewer if it has no part of a
        short batch, or of those that the others had in hand when it got its share.
        """
        workers = self.workers.values()
        dealt = max((len(worker.slices) for worker in workers), default=0)
        if any(worker.lags or (worker.share and len(worker.slices) < dealt) for worker in workers):
            return False
        batches = self.epoch_batches + dealt + -(-length(self.pool) // batch)
        return self.done >= self.epoch_batches * batch and batches == -(-(self.size or 0) // batch)

    def keep_only(self, ranks: Collection[int]) -> None:
        for rank in sorted(self.workers.keys() - ranks):
            self.trim(rank, 0)
            del self.workers[rank]
            if self.shards:
                self.shards.remove(rank)

    def is_exhausted(self) -> bool:
        """Whether the epoch is over: no rank would take anything of what is left."""
        left = self.remaining
        if left == 0 or not self.workers:
            return left == 0
        if any(any(worker.slices) and not worker.spent for worker in self.workers.values()):
            return False  # though they may add up to less than a batch
        return not self._willing()

    def _willing(self) -> dict[int, Assignment]:
        left, shards = self.remaining, self.shards
        free = {rank: worker for rank, worker in self.workers.items() if not worker.barred}
        return {
            rank: worker
            for rank, worker in sorted((free or self.workers).items())
            if not (worker.spent or (shards and shards.is_finished(rank)))
            and (left is None or worker.profile.usable(left))
        }

    def takers(self) -> dict[int, RankProfile]:
        willing = self._willing()
        rested = {rank: worker for rank, worker in willing.items() if not worker.benched}
        return {rank: worker.profile for rank, worker in (rested or willing).items()}

    def deal(
        self,
        quotas: Mapping[int, int],
        speeds: Mapping[int, float],
        first: Collection[int] = (),
        lots: int = 1,
    ) -> None:
        """Fill the queues for a window of `quotas`. If too little is left, share it by `speeds`."""
        if self.remaining is None:
            self._lease(quotas, speeds)
            return
        free = self.remaining - sum(worker.pinned for worker in self.workers.values())
        profiles = {rank: self.workers[rank].profile for rank in quotas}
        wants = {rank: _lookahead(profiles[rank], quota) for rank, quota in quotas.items()}
        if sum(wants.values()) > free:
            # However slow a rank is, it gets a step of each epoch.
            wants = _share(free, profiles, speeds, first or (() if self.done else quotas))
        lacking = {}
        for rank, worker in self.workers.items():
            target = worker.pinned + wants.get(rank, 0)
            self.trim(rank, target)
            worker.share, worker.slices = 0, ()
            lacking[rank] = target - length(worker.queue)
        while any(lacking.values()):  # a window at a time, to stay close to the sampler's order
            for rank, quota in quotas.items():
                worker = self.workers[rank]
                lot = -(-quota // (lots * worker.profile.stride)) * worker.profile.stride
                count = min(lot, quota, lacking[rank])
                worker.queue = joined(worker.queue + part(self.pool, 0, count))
                self.pool = part(self.pool, count)
                lacking[rank] -= count
        self._lease(quotas, speeds)

    def _lease(self, quotas: Mapping[int, int], speeds: Mapping[int, float]) -> None:
        if shards := self.shards:
            demands = {}
            for rank in sorted(quotas.keys() & shards.holders.keys()):
                worker, quota = self.workers[rank], quotas[rank]
                want = _lookahead(worker.profile, quota)
                if self.size is not None:  # it counts steps, and the rank takes only its queue's
                    want = length(worker.queue) + worker.profile.stride
                    quota = min(quota, want)
                usual = Demand(quota, want, speeds[rank], worker.pinned > 0)
                demands[rank] = shards.demand(rank, usual, worker.profile.batch)
            shards.deal(demands, {rank: worker.pinned for rank, worker in self.workers.items()})

    def deal_slices(self, shares: Shares, window_batches: int, *, in_step: bool) -> None:
        """Divide the next batches by `shares`. If `in_step`, all get a slice of the same ones."""
        workers = {rank: self.workers[rank] for rank in shares}
        # An empty slice is trained on as a stand-in, whose gradient only a step in common cancels.
        if in_step or any(
            w.share != shares.get(rank, 0) or 0 in w.slices for rank, w in self.workers.items()
        ):
            for rank, worker in self.workers.items():
                self.trim(rank, worker.pinned)
                worker.share = shares.get(rank, 0)
        for rank in self.workers.keys() - shares.keys():
            self.trim(rank, self.workers[rank].pinned)
        ahead = max(_LEAST_LOOKAHEAD_BATCHES, *(w.profile.prefetch for w in workers.values()))
        wanted = window_batches * (1 if in_step else 2) + ahead
        free = min(len(w.slices) - w.slices_in(w.pinned) for w in workers.values())
        batch, least = sum(shares.values()), {r: w.profile.least for r, w in workers.items()}
        dealt: dict[int, list[Ranges]] = {rank: [] for rank in shares}
        for _ in range(wanted - free):
            samples = length(part(self.pool, 0, batch))
            if not samples or not all(w.profile.usable(samples) for w in workers.values()):
                break
            sizes = shares if samples == batch else of_a_short_batch(samples, shares, least)
            for rank, size in sizes.items():
                if size or in_step:
                    dealt[rank].append(part(self.pool, 0, size))
                    self.pool = part(self.pool, size)
        for rank, slices in dealt.items():
            worker = workers[rank]
            worker.queue = joined([*worker.queue, *(span for each in slices for span in each)])
            worker.slices += tuple(map(length, slices))
        self._lease({rank: share * window_batches for rank, share in shares.items()}, shares)


def _lookahead(profile: RankProfile, quota: int) -> int:
    batches = max(profile.prefetch, _LEAST_LOOKAHEAD_BATCHES)
    return 2 * quota + -(-batches // profile.accumulation) * profile.stride


def _share(
    free: int,
    profiles: Mapping[int, RankProfile],
    speeds: Mapping[int, float],
    first: Collection[int],
) -> dict[int, int]:
    """In whole steps, so that all finish as nearly together as they can."""
    shares = dict.fromkeys(profiles, 0)
    for rank in sorted(shares.keys() & first):
        shares[rank] = profiles[rank].usable(min(profiles[rank].stride, free))
        free -= shares[rank]
    seconds = free / (sum(speeds.values()) or 1)
    for rank, profile in profiles.items():
        samples = min(int(seconds * speeds[rank]), free) // profile.stride * profile.stride
        shares[rank] += samples
        free -= samples
    while able := [rank for rank, profile in profiles.items() if profile.usable(free)]:
        rank = min(able, key=lambda rank: (shares[rank] + profiles[rank].stride) / speeds[rank])
        samples = profiles[rank].usable(min(profiles[rank].stride, free))
        shares[rank] += samples
        free -= samples
    return shares
