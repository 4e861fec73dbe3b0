"""Stand-ins for a script's optimizer and scheduler, whose states tell what they have missed."""

import numpy as np
import xxhash

from flodl_py._localsgd.snapshot import OPTIMIZER


class TallyOptimizer:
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


class PlateauSchedule:
    """Only the script can step it, after each epoch. Like `Schedule`, it loads a state later."""

    def __init__(self):
        self.steps = 0
        self.deferred = None

    def state(self):
        return self.steps if self.deferred is None else self.deferred

    def begin_epoch(self):
        self.steps, self.deferred = self.state(), None
