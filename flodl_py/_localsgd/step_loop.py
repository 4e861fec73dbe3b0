"""A loop that counts steps, as one epoch of the ledger in which a step has a batch's positions.

One rank takes the first step alone, since only that shows what a step is made of.
"""

from msgspec import Struct
from msgspec.structs import replace

from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.ledger import Ledger
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.ranges import Ranges, joined, length


class StepShape(Struct, frozen=True):
    batch: int = 1  # samples
    least: int = 0  # in a rank's share of them, or 0 if they cannot be divided
    draws: int = 0  # batches from the loader
    backwards: int = 1  # whose gradients add up before any optimizer steps


class StepLoop(Struct):
    """Stored in checkpoints."""

    count: int
    shape: StepShape | None = None  # once the first step is committed

    @property
    def batch(self) -> int:
        return self.shape.batch if self.shape else 1

    def fitted(self, profile: RankProfile) -> RankProfile:
        pace = profile.pace if profile.batch == self.batch else 0.0
        least = self.shape.least if self.shape else 1
        return replace(profile, batch=self.batch, drops_last=False, least=least, pace=pace)

    def lay_out(self, ledger: Ledger) -> None:
        """While no rank has work in hand. What is committed stays so."""
        for rank, worker in ledger.workers.items():
            ledger.empty(rank)
            worker.profile, worker.spent = self.fitted(worker.profile), False
        if ledger.shards:
            ledger.shards.is_endless = True
        if self.shape is None:
            ledger.size = min(self.count, 1)
            ledger.begin_epoch(0)
            return
        size = self.count * self.batch
        assert ledger.size is not None
        spans = (*(() if ledger.epoch else ledger.pool), (ledger.size, size))
        ledger.pool = joined((start, min(stop, size)) for start, stop in spans if start < size)
        ledger.epoch, ledger.size, ledger.done = 0, size, size - length(ledger.pool)

    def take_shape(self, shape: StepShape, ledger: Ledger) -> None:
        self.shape, ledger.size = shape, shape.batch
        self.lay_out(ledger)

    def number(self, cursor: Cursor, ledger: Ledger, taken: int) -> int:
        """Of the step that a rank takes next, after so many that are not committed."""
        if cursor.slices and cursor.slices[0] < self.batch:
            return min(ledger.done // self.batch + taken, self.count - 1)
        places = cursor.batch(0, self.batch)
        assert places
        return places[0][0] // self.batch

    def samples(self, places: Ranges, draw: int) -> Ranges:
        """Of the loader's endless order, that a step's `draw` gives for these of its positions."""
        assert self.shape
        batch, draws, found = self.batch, self.shape.draws, []
        for start, stop in places:
            for step in range(start // batch, -(-stop // batch)):
                # A draw that the first step did not make lies beyond all that it leads to expect.
                index = step * draws + draw if draw < draws else draw * self.count + step
                shift = (index - step) * batch
                found.append(
                    (max(start, step * batch) + shift, min(stop, (step + 1) * batch) + shift)
                )
        return tuple(found)
