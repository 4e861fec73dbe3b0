"""`python -m tests.simulation FIRST STOP` runs those seeds, and says which paths they reached."""

import sys

from tests.simulation.campaign import RECOVERY_PATHS, run_seeds

first, stop = map(int, sys.argv[1:])
counts = run_seeds(range(first, stop))
for path in RECOVERY_PATHS:
    print(f"{counts[path]:8}  {path}")
print(f"{stop - first} seeds passed")
