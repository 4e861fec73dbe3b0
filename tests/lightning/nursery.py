"""`python -m tests.lightning.nursery` forks a rank for each line on its stdin.

Importing Lightning takes longer than any test here, so it is done once, in this process alone.
"""

import gc
import json
import os
import sys
import traceback
from pathlib import Path

import torch
from lightning.pytorch.utilities import rank_zero_only

from tests.lightning import scripts
from tests.training.kit import say


def be_a_rank(job, script, options, env, folder):
    os.environ.update(env)
    os.chdir(folder)
    rank_zero_only.rank = int(env.get("RANK", 0))  # as importing Lightning would have set it
    torch.seed()
    try:
        result = getattr(scripts, script)(lambda event: say(event, job=job), **options)
        Path(f"{job}.json").write_text(json.dumps(result))
    except SystemExit as leaving:
        return leaving.code or 0
    except BaseException:
        Path(f"{job}.error").write_text(traceback.format_exc())
        return 1
    return 0


def watch(order):
    if not (pid := os.fork()):
        os._exit(be_a_rank(**order))
    say("forked", job=order["job"], pid=pid)
    say("exited", job=order["job"], status=os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    scripts.tally(lambda event: None, size=4, epochs=1)  # a first fit imports more
    gc.freeze()
    for line in sys.stdin:
        if not os.fork():
            watch(json.loads(line))
            os._exit(0)
