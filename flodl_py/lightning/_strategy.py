"""One device as ever, but among other ranks that write checkpoints too."""

import contextlib
from pathlib import PurePath
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_only

from flodl_py import Run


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

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._may_write(filepath):
            with self._run.busy() if self._run else contextlib.nullcontext():
                self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._may_write(filepath):
            self.checkpoint_io.remove_checkpoint(filepath)

    def _may_write(self, filepath: Any) -> bool:
        is_own = any(map(PurePath(filepath).is_relative_to, self._own_folders))
        return is_own or self.is_global_zero
