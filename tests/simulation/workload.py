"""What each rank passes to each round, and the result that must come of it.

Values and weights are small whole numbers, so the f32 result is exact and has only one right value.
A lossy result must lie within a bound of it.
"""

import zlib

import numpy as np

from flodl_py._protocol.records import Call, Contribution
from flodl_py._reduce.layout import encode_schema, stripes
from tests.simulation.daemons import SIZING

_OPS = ("average",) * 6 + (
    "sum",
    "broadcast",
    "all_gather",
    "barrier",
    "all_to_all",
    "vote",
    "scatter",
)
_BOUNDS = {"bf16": 4.0, "int8": 4.0, "ternary": 200.0, "sparse": np.inf}  # values: 100 to 200
_HUGE = np.float32(2.0**120)  # values then fit f32, and their sums do not


class Workload:
    def __init__(self, seed, ranks, *, with_grace, spoils, is_steady):
        self._seed = seed
        self._ranks = ranks
        self._with_grace = with_grace
        self._spoils = spoils  # with hundreds of ranks, some rank would spoil every round
        self._is_steady = is_steady

    def _pattern(self, number):
        """Rounds with the same one have the same call, weights and sizes, so they share a plan."""
        if self._is_steady and self._roll(8, "odd one", number):
            return -self._roll(2, "pattern", number // 2)
        return number

    def _roll(self, sides, *key):
        return zlib.crc32(repr((self._seed, key)).encode()) * 2654435761 // 4096 % sides

    def op(self, number):
        if number % (8 if self._is_steady else 4) == 0:
            return "admit"
        return _OPS[self._roll(len(_OPS), "op", self._pattern(number))]

    def root(self, number):
        is_broadcast = self.op(number) == "broadcast"
        return self._roll(self._ranks, "root", self._pattern(number)) if is_broadcast else 0

    def wire(self, number):
        """The same lossy one in a run, so that a key comes round again."""
        is_lossy = self.op(number) == "average" and not self._roll(
            3, "lossy", self._pattern(number)
        )
        return list(_BOUNDS)[self._roll(len(_BOUNDS), "wire")] if is_lossy else "f32"

    def weight(self, rank, number):
        return (
            float(self._roll(4, "weight", rank, self._pattern(number)))
            if self.op(number) == "average"
            else 1.0
        )

    def spoiled(self, rank, number):
        return self.op(number) == "average" and not self._roll(
            25 if self._spoils else 2000, "nan", rank, number
        )

    def values(self, rank, number, slices=1):
        op, size = self.op(number), (3, 6, 12, 40)[self._roll(4, "size", self._pattern(number))]
        size = {"admit": 0, "barrier": 0, "scatter": size % 11 * slices}.get(op, size)
        size = size if self.wire(number) == "f32" else 40
        size += size and self._spoils and not self._roll(80, "mismatch", rank, number)
        values = ((np.arange(size) * (rank + 3) + number * 7) % 100 + 100).astype(np.float32)
        if op == "average" and self.wire(number) == "f32" and not self._roll(12, "huge", number):
            values *= _HUGE
        if self.spoiled(rank, number):
            values[-1] = np.nan
        return values

    def offer(self, rank, number, members=()):
        """The call, the contribution and the payload."""
        op, root, weight = self.op(number), self.root(number), self.weight(rank, number)
        values, note = self.values(rank, number, len(members)), b"%d" % rank
        wire, schema = self.wire(number), encode_schema([("float32", values.shape)])
        if op in ("all_to_all", "vote"):
            sends = self.sends(rank, number, members)
            own = Contribution(number, weight, note=note, sends=sends, room=self.room(rank, number))
            payload = values.view(np.uint8)[: sum(nbytes for _, nbytes in sends)]
            return Call(op, encode_schema([])), own, payload
        if op == "scatter":
            spans = stripes(values.nbytes, len(members), SIZING.stripe_bytes)
            pieces = [values.view(np.uint8)[start:stop] for start, stop in spans]
            payload = values if len(values) % len(members) else np.concatenate(pieces)
            call = Call("sum", schema, slices=len(members))
            return call, Contribution(number, weight, note=note), payload
        call = Call(op, schema, wire, root, None if wire == "f32" else "key")
        contributes = rank == root if op == "broadcast" else weight > 0
        grace_s = 0.3 if self._with_grace and op == "average" else None
        return (
            call,
            Contribution(number, weight, contributes, note=note, grace_s=grace_s),
            values,
        )

    def sends(self, rank, number, members):
        """Uneven numbers of bytes, which may leave some of the payload unsent."""
        most = self.values(rank, number).nbytes // len(members)
        pattern = self._pattern(number)
        sizes = ((to, self._roll(most + 1, "sends", rank, to, pattern)) for to in members[::-1])
        return tuple((to, nbytes) for to, nbytes in sizes if nbytes)

    def room(self, rank, number):
        return (None, 20, *[1000] * 10)[self._roll(12, "room", rank, self._pattern(number))]

    def check_all_to_all(self, rank, outcome, members, spans, result):
        """`members` are those before the round. Returns whether the blocks went."""
        number, blocks = outcome.number, {to: {} for to in members}
        for source in outcome.ranks:
            payload = self.values(source, number).tobytes()
            for target, nbytes in self.sends(source, number, members):
                blocks[target][source], payload = payload[:nbytes], payload[nbytes:]
        rooms = {each: self.room(each, number) for each in outcome.ranks}
        fits = None not in rooms.values() and all(
            sum(map(len, got.values())) <= rooms.get(to, 0) for to, got in blocks.items()
        )
        assert (spans is not None) == (fits or self.op(number) == "all_to_all")
        if spans is not None:
            arrived = {source: result[start:stop] for source, start, stop in spans}
            assert arrived == blocks[rank], "the result is wrong"
        return spans is not None

    def check_slice(self, rank, outcome, result):
        ranks = outcome.ranks
        total = sum(self.values(each, outcome.number, len(ranks)) for each in ranks)
        assert result == np.split(total, len(ranks))[ranks.index(rank)].tobytes(), "a wrong slice"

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
        if op in ("barrier", "all_to_all", "vote", "scatter") or not outcome.mass:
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
