"""Stand-ins for a script's optimizer and scheduler, whose states tell what they have missed."""

import numpy as np
import xxhash
from torch.optim.lr_scheduler import ReduceLROnPlateau

from flodl_py._localsgd.snapshot import OPTIMIZER

OVERRUN = "the scheduler is stepped past its end"


class TallyOptimizer:
    param_groups = ()

    def __init__(self, model):
        self.history = 0  # a digest of its gradients so far
        self.is_stale = False  # other ranks have trained while this one rested
        self._model = model

    def step(self):
        model = self._model
        for name, gradient in model.gradients.items():
            if model.items[name].is_trainable:
                model.items[name].values += gradient
                self.history = xxhash.xxh32_intdigest(gradient.tobytes(), self.history)
        model.counter += 1

    def arrays(self):
        return {OPTIMIZER: np.array([self.history, self.is_stale], np.int64)}

    def load(self, arrays):
        self.history, self.is_stale = int(arrays[OPTIMIZER][0]), bool(arrays[OPTIMIZER][1])


class CountingScheduler:
    def __init__(self):
        self.last_epoch = 0

    def step(self):
        self.last_epoch += 1

    def state_dict(self):
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state):
        self.last_epoch = state["last_epoch"]


class Plateau(CountingScheduler, ReduceLROnPlateau):
    """Only the script can step it, after each epoch."""


class OneCycle(CountingScheduler):
    def __init__(self, total_steps):
        super().__init__()
        self.total_steps = total_steps

    def step(self):
        super().step()
        assert self.last_epoch <= self.total_steps, OVERRUN
