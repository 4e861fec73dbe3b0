"""Runs one of `scripts` in a fork of a process that has imported Lightning."""

import json
import os
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_only

from tests.lightning import scripts
from tests.training.kit import say


def warm_up():
    """A first fit imports more, which each fork would otherwise do again."""
    scripts.tally(lambda event: None, size=4, epochs=1)


def run(script, options, result):
    rank_zero_only.rank = int(os.environ.get("RANK", 0))  # as importing Lightning would have set it
    Path(result).write_text(json.dumps(getattr(scripts, script)(say, **options)))
    os._exit(0)  # tearing down these many modules takes a second
