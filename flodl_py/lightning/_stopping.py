"""EarlyStopping's memory as part of a run's state, so that a newcomer stops when the others do."""

from typing import Any

from lightning.pytorch import Trainer


class Stopping:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._epoch = 0  # the first one whose end the callbacks have not seen
        self._theirs: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        if self._theirs and self._theirs["epoch"] > self._epoch:
            return self._theirs
        states = [callback.state_dict() for callback in self._trainer.early_stopping_callbacks]
        is_over = bool(states) and self._trainer.should_stop
        return {"epoch": self._epoch, "states": states, "should_stop": is_over}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Later, or a rank that catches up in mid-epoch would count that epoch's end twice."""
        self._theirs = state

    def begin_epoch(self, epoch: int) -> None:
        theirs, self._theirs, self._epoch = self._theirs, None, epoch
        if theirs and theirs["epoch"] >= epoch:
            callbacks = self._trainer.early_stopping_callbacks
            for callback, state in zip(callbacks, theirs["states"], strict=False):
                callback.load_state_dict(state)
            self._trainer.should_stop |= theirs["should_stop"]

    def end_epoch(self) -> None:
        self._epoch += 1
