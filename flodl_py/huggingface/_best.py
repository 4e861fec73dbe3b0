"""The Trainer's best checkpoint as part of a run's state, or a resume would rotate it away."""

from typing import Any

from transformers import TrainerState

_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class Best:
    def __init__(self, state: TrainerState) -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._state, name) for name in _FIELDS}

    def load_state_dict(self, theirs: dict[str, Any]) -> None:
        if self._state.best_metric is None:  # else this rank has evaluated, and knows better
            vars(self._state).update(theirs)
