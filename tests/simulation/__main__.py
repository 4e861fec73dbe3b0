"""`python -m tests.simulation rounds|training|takeover FIRST STOP` runs those seeds in parallel."""

import gc
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.campaign import run_seeds

_SEEDS_A_JOB = 250

if __name__ == "__main__":
    kind, seeds = sys.argv[1], range(*map(int, sys.argv[2:]))
    jobs = [seeds[start : start + _SEEDS_A_JOB] for start in range(0, len(seeds), _SEEDS_A_JOB)]
    counts = Counter()
    gc.freeze()  # or each full collection goes over all of torch
    with ProcessPoolExecutor() as pool:
        for each in pool.map(partial(run_seeds, kind=kind), jobs):
            counts.update(each)
    for path, count in counts.items():
        print(f"{count:8}  {path}")
    print(f"{len(seeds)} seeds passed")
