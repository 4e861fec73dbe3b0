"""Ranks that read a stream under one ledger, with no network and no model."""

import itertools
from collections import Counter

import msgspec
import pytest
from torch.utils.data import DataLoader

from flodl_py._localsgd.lease import StreamReport
from flodl_py._localsgd.ledger import Assignment, Ledger
from flodl_py._localsgd.shards import Shards
from flodl_py._training.batches import batches_of
from tests.training.streams import numbers


class Rank:
    def __init__(self, loader, speed, ledger):
        self.batches, self.speed = batches_of(loader), speed
        self.batches.is_endless = ledger.shards.is_endless
        self.in_hand, self.trained = [], 0


class Training:
    """What the training machine does with a stream. A rank's speed is its batches in a window."""

    def __init__(self, make, speeds, *, is_endless=False, **options):
        self.make = lambda rank: DataLoader(
            make(rank), **{"batch_size": 4, "collate_fn": numbers} | options
        )
        self.ledger = Ledger(None, shards=Shards(is_endless))
        self.ranks, self.committed, self.windows = {}, [], 0
        for rank, speed in enumerate(speeds):
            self.join(rank, speed)

    def join(self, number, speed):
        self.ranks[number] = Rank(self.make(number), speed, self.ledger)
        self.ledger.workers[number] = Assignment(self.ranks[number].batches.profile)
        self.deal()

    def kill(self, number):
        self.ranks.pop(number).batches.close()
        self.ledger.keep_only(self.ranks)
        self.deal()

    def drop(self, number):
        self.ranks[number].in_hand.clear()
        self.ledger.empty(number)
        self.deal()

    def resume(self):
        speeds = {number: rank.speed for number, rank in self.ranks.items()}
        for number in speeds:
            self.kill(number)
        self.ledger = msgspec.msgpack.decode(msgspec.msgpack.encode(self.ledger), type=Ledger)
        for number, speed in speeds.items():
            self.join(number, speed)

    def deal(self):
        quotas = {r: self.ranks[r].speed * p.batch for r, p in self.ledger.takers().items()}
        self.ledger.deal(quotas, quotas)
        self.ledger.validate()

    def take(self, number, count):
        """Returns whether the rank ran dry."""
        rank = self.ranks[number]
        rank.batches.begin_epoch(7, self.ledger.epoch)
        if self.ledger.lacks_lease(number):
            return False
        for _ in range(count):
            cursor = self.ledger.cursor(number, 0, len(rank.in_hand), is_divided=False)
            if (batch := rank.batches.take(cursor)) is None:
                assert not self.ledger.shards.is_endless
                return True
            rank.in_hand.append(batch.value)
        return False

    def window(self, overlaps=(), commits=True):
        """Returns whether the epoch has ended."""
        ledger, reports = self.ledger, {}
        self.windows += 1
        for number, rank in self.ranks.items():
            worker = ledger.workers[number]
            worker.spent, count = self.take(number, rank.speed), len(rank.in_hand)
            note = msgspec.msgpack.encode(rank.batches.stream_report(count))
            assert len(note) < 1500
            reports[number] = count, msgspec.msgpack.decode(note, type=StreamReport | None)
            if number in overlaps and not worker.spent:
                self.take(number, rank.speed)
        for number, (_, report) in reports.items():
            ledger.hear(number, report)
        for number, (count, report) in reports.items():
            rank = self.ranks[number]
            if commits:
                done, rank.in_hand = rank.in_hand[:count], rank.in_hand[count:]
                ledger.commit(number, sum(map(len, done)), count, report)
                self.committed += done
                rank.trained += count
            ledger.workers[number].pinned = len(rank.in_hand)
        if has_ended := ledger.is_exhausted():
            assert not any(rank.in_hand for rank in self.ranks.values())
            ledger.end_epoch()
        self.deal()
        return has_ended

    def epoch(self, rng=None):
        """Its samples. With `rng`, faults come in its first windows."""
        for window in range(2000):
            luck, some = rng.random() if rng and window < 30 else 1, list(self.ranks)
            if luck < 0.07 and len(some) > 1:
                self.kill(rng.choice(some))
            elif 0.07 <= luck < 0.15:
                self.join(max(some) + 1, rng.randint(1, 6))
            elif 0.15 <= luck < 0.25:
                self.take(victim := rng.choice(some), 2)
                self.drop(victim)
            elif 0.25 <= luck < 0.29:
                self.resume()
            overlaps = [rank for rank in self.ranks if rng and rng.random() < 0.4]
            if self.window(overlaps, commits=not rng or rng.random() > 0.15):
                return self.drain()
        pytest.fail("the epoch does not end")

    def drain(self):
        self.sizes = Counter(map(len, self.committed))
        samples, self.committed = list(itertools.chain(*self.committed)), []
        return samples
