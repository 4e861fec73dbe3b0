"""What each rank passes to each round, and the result that must come of it.

Values and weights are small whole numbers, so the f32 result is exact and has only one right value.
"""

import zlib

import numpy as np

from flodl_py.reduce.layout import encode_schema
from flodl_py.wire.records import Call, Stake

_OPS = ("average",) * 5 + ("sum", "broadcast", "all_gather", "barrier")
_HUGE = np.float32(2.0**120)  # values then fit f32, and their sums do not


class Workload:
    def __init__(self, seed, ranks, *, with_grace):
        self._seed = seed
        self._ranks = ranks
        self._with_grace = with_grace

    def _roll(self, sides, *key):
        return zlib.crc32(repr((self._seed, key)).encode()) * 2654435761 // 4096 % sides

    def op(self, number):
        return "admit" if number % 4 == 0 else _OPS[self._roll(len(_OPS), "op", number)]

    def root(self, number):
        return self._roll(self._ranks, "root", number) if self.op(number) == "broadcast" else 0

    def weight(self, rank, number):
        return float(self._roll(4, "weight", rank, number)) if self.op(number) == "average" else 1.0

    def spoiled(self, rank, number):
        return self.op(number) == "average" and not self._roll(25, "nan", rank, number)

    def values(self, rank, number):
        op = self.op(number)
        size = 0 if op in ("admit", "barrier") else (3, 6, 12, 40)[self._roll(4, "size", number)]
        size += size and not self._roll(80, "mismatch", rank, number)
        values = ((np.arange(size) * (rank + 3) + number * 7) % 100 + 100).astype(np.float32)
        if op == "average" and not self._roll(12, "huge", number):
            values *= _HUGE
        if self.spoiled(rank, number):
            values[-1] = np.nan
        return values

    def offer(self, rank, number):
        op, root, weight = self.op(number), self.root(number), self.weight(rank, number)
        values = self.values(rank, number)
        call = Call(op, encode_schema([("float32", values.shape)]), root=root)
        contributes = rank == root if op == "broadcast" else weight > 0
        grace_s = 0.3 if self._with_grace and op == "average" else None
        return call, Stake(number, weight, contributes, note=bytes([rank]), grace_s=grace_s), values

    def check(self, outcome, order, result):
        """`result` is None where the tensors were left alone."""
        number, ranks = outcome.number, outcome.ranks
        op = self.op(number)
        present = sorted((*ranks, *outcome.rejected))
        assert set(present) == set(outcome.members) - set(outcome.absent)
        if outcome.attempt is None:  # an admit, which followers call out of turn when alone
            assert result is None
            return
        assert outcome.notes == {rank: bytes([rank]) for rank in present}
        weights = [self.weight(rank, number) for rank in ranks]
        assert outcome.mass == sum(weights)
        assert all(self.spoiled(rank, number) for rank in outcome.rejected)
        inputs = [self.values(rank, number).astype(np.float64) for rank in ranks]
        if op == "barrier" or not outcome.mass:
            assert result is None
        elif op == "broadcast":
            assert np.array_equal(result, self.values(self.root(number), number))
        elif op == "all_gather":
            assert sorted(order) == present
            assert np.array_equal(result, np.concatenate([self.values(r, number) for r in order]))
        else:
            total = sum(w * values for w, values in zip(weights, inputs, strict=True) if w)
            exact = total / outcome.mass if op == "average" else total
            assert np.array_equal(result, exact.astype(np.float32)), "the result is wrong"
