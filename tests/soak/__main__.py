import argparse

from tests.harness.forkserver import ForkServer
from tests.soak import run, training

parser = argparse.ArgumentParser(description="Run real processes under a stream of faults.")
parser.add_argument("--seconds", type=float, required=True)
parser.add_argument("--faults", type=int, required=True, help="at least this many")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--training", action="store_true", help='under "exact" and "auto"')
parser.add_argument("--standbys", action="store_true", help="and kill controllers' hosts")
options = parser.parse_args()
ForkServer.enable()  # on a crowded machine, a restarted rank's imports alone would pass for a hang
rounds = run.soak_with_standbys if options.standbys else run.soak
soak = training.soak if options.training else rounds
for name, value in soak(options.seconds, options.faults, options.seed).items():
    print(f"{name}: {value}")
