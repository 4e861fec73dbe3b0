"""What `flodl doctor` expects of a training, by the estimates that `policy="auto"` chooses with."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flodl_py._base.limits import MAX_RANKS
from flodl_py._localsgd import estimates
from flodl_py._localsgd.estimates import Conditions
from flodl_py._localsgd.link import Link
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.rank_gain import rank_gain
from flodl_py._localsgd.strategy import Strategy
from flodl_py.errors import ConfigError

_USUAL_BATCH = 32
_LARGEST_BATCH = 10**9
_SHORTEST_STEP_S, _LONGEST_STEP_S = 1e-6, 86_400.0


@dataclass(frozen=True)
class Training:
    steps_s: tuple[float, ...]  # one for each machine, or one for all
    batch: int
    steps: int


class Machines(NamedTuple):
    """That are alike."""

    step_s: float
    rests: bool
    number: int
    gain: float  # of each


@dataclass(frozen=True)
class Prediction:
    strategy: Strategy
    useful_speedup: float
    machines: list[Machines]


def checked_training(
    steps_s: Sequence[float], batch: int | None, steps: int | None
) -> Training | None:
    for flag, value in (("--batch-size", batch), ("--steps", steps)):
        if value is not None and not steps_s:
            raise ConfigError(
                f"{flag} needs --step-time SECONDS, from which the gain is predicted."
            )
        if value is not None and value < 1:
            raise ConfigError(f"{flag} must be 1 or more, but is {value}.")
    if batch is not None and batch > _LARGEST_BATCH:
        raise ConfigError(f"--batch-size must be at most {_LARGEST_BATCH:,}, but is {batch}.")
    if len(steps_s) > MAX_RANKS:
        raise ConfigError(f"Give --step-time at most {MAX_RANKS} times, not {len(steps_s)}.")
    for seconds in steps_s:
        if not _SHORTEST_STEP_S <= seconds <= _LONGEST_STEP_S:
            raise ConfigError(
                "--step-time is the seconds that one optimizer step takes a machine alone, such as "
                f"0.25. It must be from a microsecond to a day, but is {seconds:g}."
            )
    if not steps_s:
        return None
    return Training(tuple(steps_s), batch or _USUAL_BATCH, steps or estimates.USUAL_STEPS)


def predict(
    training: Training, parameters: int, latency_s: float, int8_transfer_s: float
) -> Prediction:
    """For a `training` that lists every machine."""
    batch, least = training.batch, min(training.batch // 2, 2)
    profiles = {
        machine: RankProfile(batch, pace=step_s / batch, least=least)
        for machine, step_s in enumerate(training.steps_s)
    }
    link = Link(latencies=(latency_s,), transfers=(int8_transfer_s,), values=parameters)
    steps = min(training.steps, estimates.MOST_STEPS)
    given = Conditions(profiles, link, epoch_steps=steps, run_steps=steps)
    best = estimates.best(given)
    useful = estimates.speedup(best, given)
    alike = defaultdict(list)
    for machine, step_s in enumerate(training.steps_s):
        alike[step_s, machine not in best.shares].append(machine)
    machines = [
        Machines(step_s, rests, len(numbers), rank_gain(numbers[0], best, given, useful))
        for (step_s, rests), numbers in sorted(alike.items())
    ]
    return Prediction(best, useful, machines)
