"""One device as ever, but among other ranks that write checkpoints too."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_only

from flodl_py import Run
from flodl_py._training.integration import RunControl


class RankStrategy(SingleDeviceStrategy):
    def __init__(self, theirs: Strategy) -> None:
        self.__dict__.update(theirs.__dict__)
        self._run: Run | None = None
        self._own_folders: list[str] = []

    def take_part(self, run: Run, trainer: Trainer) -> None:
        """Every rank keeps checkpoints: any may die, and each may load its best one afterwards."""
        self._run = run
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is not None:
                if run.rank:
                    callback.dirpath = f"{str(callback.dirpath).rstrip('/')}/rank-{run.rank}"
                self._own_folders.append(str(callback.dirpath))

    @property
    def is_global_zero(self) -> bool:
        return self._run.is_leader if self._run else getattr(rank_zero_only, "rank", 0) == 0

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """For what all ranks do at the same step, each in its own time."""
        if self._run:
            RunControl(self._run).expect_delay()
        with self._run.busy() if self._run else contextlib.nullcontext():
            yield

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        def with_the_others() -> Any:
            """A training_step that returns None must still clip and step as the others do."""
            loss = closure()
            if loss is None and self._run and (control := RunControl(self._run)).averages_gradients:
                control.average_gradients()
                weights = (each for group in optimizer.param_groups for each in group["params"])
                if any(weight.grad is not None for weight in weights):
                    return torch.zeros(())  # or a loss scaler would leave the step out
            return loss

        return super().optimizer_step(optimizer, with_the_others, model, **kwargs)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        with self.busy():
            if self._may_write(filepath):
                self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._may_write(filepath):
            self.checkpoint_io.remove_checkpoint(filepath)

    def _may_write(self, filepath: Any) -> bool:
        is_own = any(map(PurePath(filepath).is_relative_to, self._own_folders))
        return is_own or self.is_global_zero
