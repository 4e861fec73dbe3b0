"""Makes the sample of a checkpoint of this version: `python -m tests.checkpoints.sample`.

Once a release has written that version, its sample is never made again.
"""

import copy
import os
import shutil
import tempfile
from pathlib import Path

import torch
from torch import nn

from flodl_py._protocol.records import CHECKPOINT_VERSION
from tests.harness.cluster import Cluster
from tests.release.learners import STOP, Learner


def sample(version):
    return Path(__file__).parents[1] / "samples" / f"checkpoint_version_{version}"


class BasedLearner(Learner):
    """Adds a frozen base whose values show the seed, and a module in `extra_state`."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.model.table = nn.Parameter(torch.full((128, 128), seed + 0.5), requires_grad=False)
        self.extra["ema"] = copy.deepcopy(self.model[5])


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as state:
        daemons = Cluster([1], flags=["--state", state])
        try:
            daemons.start()
            os.environ.update(daemons.env, FLODL_RELAY=daemons.relay_addresses[0])
            BasedLearner().train(stop_after=STOP)
        finally:
            daemons.close()
        shutil.rmtree(sample(CHECKPOINT_VERSION), ignore_errors=True)
        shutil.copytree(Path(state) / "runs" / "default", sample(CHECKPOINT_VERSION))


if __name__ == "__main__":
    main()
