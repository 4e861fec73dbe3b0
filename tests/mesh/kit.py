import numpy as np

from tests.harness.cluster import each
from tests.harness.processes import wait_until


def inputs(groups, size, seed=0):
    rng = np.random.default_rng(seed)
    return {group: rng.normal(size=size).astype(np.float32) for group in groups}


def average(values, weights=None, **options):
    """The mean that every rank got, bit for bit. `values` stay as they are."""

    def call(group):
        mine = values[group].copy()
        group.average([mine], weights[group.rank] if weights else 1.0, **options)
        return mine

    first, *others = each(list(values), call)
    assert all(first.tobytes() == other.tobytes() for other in others)
    return first


def await_route(hosts, groups, owners, detoured=()):
    """Links come up in their own time, and rounds run on whatever is there."""
    values = inputs(groups, 300_000)
    wanted = ([f"h{h}" for h in owners], [f"h{h}" for h in detoured])

    def is_chosen():
        average(values)
        chosen = hosts.controller.events("route chosen")
        return chosen and (chosen[-1]["owners"], chosen[-1]["detoured"]) == wanted

    wait_until(is_chosen, f"the route is {wanted}")
