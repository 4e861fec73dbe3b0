"""What the loops need to know of a run beyond `Run`'s public members. No other file reaches in."""

from collections.abc import Generator

from flodl_py._localsgd.ranges import length
from flodl_py._training.run import Run
from flodl_py._training.trainer import Trainer


class Share:
    """This rank's part of the epoch, as of the batch that it took last."""

    def __init__(self, run: Run) -> None:
        assert isinstance(run._trainer, Trainer)
        self._trainer = run._trainer
        self._state = run._trainer._state

    @property
    def is_dry(self) -> bool:
        """It holds no further batch, so taking one would close its window."""
        return self._left() <= 0

    def batches_done(self, in_hand: int = 0) -> float:
        """By all ranks, as far as this one can tell. `in_hand` of its own are not trained yet."""
        ledger, batch = self._state.progress.ledger, self._state.feed.profile.batch
        assert ledger.size is not None
        ahead = (self._state.meter.batches - in_hand) * self._trainer._timing.crowd
        own_to_come = in_hand + -(-self._left() // batch)
        return min(ledger.done / batch + ahead, -(-ledger.size // batch) - own_to_come)

    def finish(self, epochs: Generator[int, None, None]) -> None:
        """End the training after this epoch. Only leaving the loop would count as a departure."""
        self._trainer.gave_up = True
        if next(epochs, None) is not None:
            self._state.epoch = None
            while not (self._state.progress.finished or self._trainer._closes_alone()):
                pass
            epochs.close()

    def _left(self) -> int:
        return length(self._trainer._queue()) - self._state.meter.samples
