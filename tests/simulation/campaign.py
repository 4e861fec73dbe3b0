"""Many seeds, and a count of how often they reached each recovery path."""

from collections import Counter

from tests.simulation.takeover.world import TAKEOVER_PATHS, TakeoverWorld
from tests.simulation.training.paths import TRAINING_PATHS
from tests.simulation.training.world import TrainingWorld
from tests.simulation.world import World

# Each path, by the event that the code logs there and words from the reason that it gives.
RECOVERY_PATHS = {
    "retry without a lost rank": ("retrying the round", "is gone"),
    "retry after a reconnect": ("retrying the round", "reconnected"),
    "retry without a NaN": ("retrying the round", "NaN"),
    "retry with headroom": ("retrying the round", "not finite"),
    "retry outside shared memory": ("retrying the round", "gave it up"),
    "retry without a link between relays": ("retrying the round", "link between relays"),
    "a silent link between relays is dropped": ("peer link lost", "silent"),
    "a link is measured": ("link measured", ""),
    **{
        f"a {route} round, {wire}": (f"a {route} attempt", wire)
        for route in ("star", "mesh", "detour")
        for wire in ("f32", "bf16", "int8", "ternary", "sparse", "all-to-all", "scatter")
    },
    "a round is decided under a lease": ("a leased round", ""),
    "a leased round goes to the controller": ("round handed over", ""),
    "a relay begins on a standing plan": ("plan repeated", ""),
    "and that attempt is committed": ("a repeat is committed", ""),
    "a plan is lost between relays": ("plan sent again", ""),
    "blocks go with a vote": ("vote", "with its blocks"),
    "a vote lacks room for its blocks": ("vote", "alone"),
    "a direct message is taken": ("a message is taken", ""),
    "a direct message comes twice": ("message came twice", ""),
    "the last of a pair is told": ("a pair ends", "PeerGone"),
    "carried errors add up": ("errors add up", ""),
    "a rank sends its payload again": ("payload sent again", ""),
    "a held result is committed despite a loss": ("attempt salvaged", "is gone"),
    "a held result is committed after a reconnect": ("attempt salvaged", "reconnected"),
    "a restarted controller takes up a run": ("run resumed", ""),
    "a restarted controller learns a commit": ("outcome recovered", ""),
    "a silent link is replaced": ("silent link replaced", ""),
    "a dead host is dropped": ("relay gone", "was lost"),
    "a silent host is dropped": ("relay gone", "was silent"),
    "a host misses a restart": ("relay gone", "did not come back"),
    "retry without a stopped rank": ("retrying the round", "is stopped"),
    "a stopped rank is evicted": ("rank evicted", "was stopped"),
    "a late rank is named": ("waiting for late ranks", ""),
    "a late rank is evicted": ("rank lost", "--max-wait"),
    "a loss is found on reconnecting": ("rank lost", "its relay lost it"),
    "an evicted rank is told": ("rank raised evicted", ""),
    "a rank loses its relay": ("rank lost its relay", ""),
    "a rank leaves": ("rank left", ""),
    "a rank is admitted": ("rank admitted", ""),
    "a rank is told what it missed": ("rank missed rounds", ""),
    "a rank that lost track is left out": ("follower left out", ""),
    "a broadcast fails": ("round raised peer", ""),
    "a schema mismatch": ("round raised schema", ""),
    "a run ends and another forms": ("run ended", ""),
}


_KINDS = {
    "rounds": (World, RECOVERY_PATHS),
    "training": (TrainingWorld, TRAINING_PATHS),
    "takeover": (TakeoverWorld, TAKEOVER_PATHS),
}


def run_seeds(seeds, kind="rounds"):
    world, paths = _KINDS[kind]
    events = Counter()
    for seed in seeds:
        try:
            events.update(world(seed).run())
        except Exception as error:
            error.add_note(f"Repeat with: python -m tests.simulation {kind} {seed} {seed + 1}")
            raise
    return {
        path: sum(n for (name, why), n in events.items() if name == event and words in (why or ""))
        for path, (event, words) in paths.items()
    }
