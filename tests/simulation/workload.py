"""What each rank passes to each round, and the result that must come of it.

Values and weights are small whole numbers, so the f32 result is exact and has only one right value.
A lossy result must lie within a bound of it.
"""

import zlib

import numpy as np

from flodl_py._protocol.records import Call, Contribution
from flodl_py._reduce.layout import encode_schema

_OPS = ("average",) * 5 + ("sum", "broadcast", "all_gather", "barrier", "all_to_all")
_BOUNDS = {"bf16": 4.0, "int8": 4.0, "ternary": 200.0, "sparse": np.inf}  # values: 100 to 200
_HUGE = np.float32(2.0**120)  # values then fit f32, and their sums do not


class Workload:
    def __init__(self, seed, ranks, *, with_grace, spoils):
        self._seed = seed
        self._ranks = ranks
        self._with_grace = with_grace
        self._spoils = spoils  # with hundreds of ranks, some rank would spoil every round

    def _roll(self, sides, *key):
        return zlib.crc32(repr((self._seed, key)).encode()) * 2654435761 // 4096 % sides

    def op(self, number):
        return "admit" if number % 4 == 0 else _OPS[self._roll(len(_OPS), "op", number)]

    def root(self, number):
        return self._roll(self._ranks, "root", number) if self.op(number) == "broadcast" else 0

    def wire(self, number):
        """The same lossy one in a run, so that a key comes round again."""
        is_lossy = self.op(number) == "average" and not self._roll(3, "lossy", number)
        return list(_BOUNDS)[self._roll(len(_BOUNDS), "wire")] if is_lossy else "f32"

    def weight(self, rank, number):
        return float(self._roll(4, "weight", rank, number)) if self.op(number) == "average" else 1.0

    def spoiled(self, rank, number):
        return self.op(number) == "average" and not self._roll(
            25 if self._spoils else 2000, "nan", rank, number
        )

    def values(self, rank, number):
        op = self.op(number)
        size = 0 if op in ("admit", "barrier") else (3, 6, 12, 40)[self._roll(4, "size", number)]
        size = size if self.wire(number) == "f32" else 40
        size += size and self._spoils and not self._roll(80, "mismatch", rank, number)
        values = ((np.arange(size) * (rank + 3) + number * 7) % 100 + 100).astype(np.float32)
        if op == "average" and self.wire(number) == "f32" and not self._roll(12, "huge", number):
            values *= _HUGE
        if self.spoiled(rank, number):
            values[-1] = np.nan
        return values

    def offer(self, rank, number):
        op, root, weight = self.op(number), self.root(number), self.weight(rank, number)
        values = self.values(rank, number)
        wire, schema = self.wire(number), encode_schema([("float32", values.shape)])
        call = Call(op, schema, wire, root, None if wire == "f32" else "key")
        contributes = rank == root if op == "broadcast" else weight > 0
        grace_s = 0.3 if self._with_grace and op == "average" else None
        return (
            call,
            Contribution(number, weight, contributes, note=b"%d" % rank, grace_s=grace_s),
            values,
        )

    def sends(self, rank, number, members):
        """Uneven numbers of bytes, which may leave some of the payload unsent."""
        most = self.values(rank, number).nbytes // len(members)
        return tuple((to, self._roll(most + 1, "sends", rank, to, number)) for to in members[::-1])

    def check_all_to_all(self, rank, outcome, done, result):
        expected = {}
        for source in outcome.members:
            payload = self.values(source, outcome.number).tobytes()
            for target, nbytes in self.sends(source, outcome.number, outcome.members):
                block, payload = payload[:nbytes], payload[nbytes:]
                expected |= {source: block} if target == rank and block else {}
        assert dict(zip(done.order, done.sizes, strict=True)) == {
            r: len(b) for r, b in expected.items()
        }
        assert result == b"".join(expected.values()), "the result is wrong"

    def check(self, outcome, order, result):
        """`result` is None where the tensors were left alone. Returns a lossy one's error."""
        number, ranks = outcome.number, outcome.ranks
        op = self.op(number)
        present = sorted((*ranks, *outcome.rejected))
        assert set(present) == set(outcome.members) - set(outcome.absent)
        if outcome.attempt is None:  # an admit, which followers call out of turn when alone
            assert result is None
            return None
        assert outcome.notes == {rank: b"%d" % rank for rank in present}
        weights = [self.weight(rank, number) for rank in ranks]
        assert outcome.mass == sum(weights)
        assert all(self.spoiled(rank, number) for rank in outcome.rejected)
        inputs = [self.values(rank, number).astype(np.float64) for rank in ranks]
        if op in ("barrier", "all_to_all") or not outcome.mass:
            assert result is None
        elif op == "broadcast":
            assert np.array_equal(result, self.values(self.root(number), number))
        elif op == "all_gather":
            assert sorted(order) == present
            assert np.array_equal(result, np.concatenate([self.values(r, number) for r in order]))
        else:
            total = sum(w * values for w, values in zip(weights, inputs, strict=True) if w)
            exact = total / outcome.mass if op == "average" else total
            if (wire := self.wire(number)) != "f32":
                assert abs(exact - result).max() <= _BOUNDS[wire], "the result is wrong"
                return exact - result
            assert np.array_equal(result, exact.astype(np.float32)), "the result is wrong"
        return None
