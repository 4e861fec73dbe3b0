"""Faults that take the controller's machine away, and the check that no work is thrown away."""

import numpy as np

from flodl_py._controller.snapshot import Snapshot
from flodl_py._localsgd.lazy_array import whole
from flodl_py._localsgd.snapshot import MODEL
from tests.simulation.daemons import DEADLINES

THROWN_AWAY = "committed work is on no rank and no disk"
OUTWEIGHED = "a history gave way to one with less work"
PATHS = {
    "a rank's history gives way": ("the run has two histories, and this rank's gives way", ""),
    "a survivor displaces a fresh start": ("a history gave way", "of another lineage"),
    "a survivor displaces a resumed run": ("a history gave way", "of the same lineage"),
    "a checkpoint is displaced": ("a checkpoint was displaced", ""),
    "a rank saves for lack of a controller": ("saved without a controller", ""),
    "a rank with SIGTERM stops waiting for the controller": ("hung up after SIGTERM", ""),
}


def _cut_off(world, hosts, seconds):
    until = world.clock.now + world.disturb(seconds)
    for route in (route for host in hosts for route in host.routes):
        route.up_at = max(route.up_at, until)


def take_the_controller_away(world):
    world.store.was_away = True
    _cut_off(world, world.hosts, DEADLINES.patience_s + world.random.choice((20.0, 150.0)))


def replace_the_controllers_machine(world):
    """Fresh ranks reach the new one before the only survivors do."""
    _replace_once_there_is_work(world, world.clock.now + 10, world.random.random() < 0.5)


def _replace_once_there_is_work(world, until, shares_a_disk):
    rng, store = world.random, world.store
    stored = store.newest.manifest.samples if store.newest else None
    least = stored if shares_a_disk else 0  # which the fresh ranks will have
    if least is None or all(r.local.replicated.ledger.samples <= least for r in world.ranks):
        if world.clock.now < until:
            world.clock.after(0.1, _replace_once_there_is_work, world, until, shares_a_disk)
        return
    if store.newest and store.newest.manifest.finished:
        return
    survivor = rng.choice(world.hosts)
    for process in (world.controller, *(s.process for s in world.slots if s.host is not survivor)):
        if process.alive:
            process.kill(silently=process is world.controller)
    world.disk, world.has_two_runs = Snapshot(), True
    if store.newest and not shares_a_disk:
        store.lost.append(store.newest)
        store.newest = None
    _cut_off(world, [survivor], rng.choice((2.5, 3.0, 4.0)))
    for seconds in (0.02, 0.31, 2.01):  # whenever it has been started again
        world.clock.after(seconds, _let_one_rank_form_a_run, world)


def _let_one_rank_form_a_run(world):
    world.controller.machine.roster.world_size = 1


FAULTS = (take_the_controller_away, *(replace_the_controllers_machine,) * 3)


def _draws(arrays):
    """For each sample, the number that went into it, or 0."""
    a, b, _ = whole(arrays[MODEL + "tally"]).reshape(-1, 3).T
    return np.divide(b, a, out=np.zeros_like(a), where=a > 1e-9)


def _own_draws(rank):
    """But for those that another history lacks, since a fault came before their fragment's turn."""
    draws = _draws(rank.weights.anchors.arrays())
    draws[list(rank.world.checks.unsent.lost)] = 0
    return draws


def _holds(whole_draws, part):
    return np.allclose(whole_draws[part > 0], part[part > 0], rtol=1e-6)


def check_kept(rank):
    """What it has committed is on a disk, unless it has tried and failed."""
    world, ours = rank.world, _own_draws(rank)
    stored = [*world.checkpoints(), *world.store.lost]
    is_kept = not ours.any() or any(_holds(_draws(each.arrays), ours) for each in stored)
    assert is_kept or rank.has_failed_to_save, THROWN_AWAY


def check_adoption(rank, arrays, before):
    """By the weights alone, as a rank whose state was `before` takes up another's."""
    world, checks, state = rank.world, rank.world.checks, rank.local.replicated
    ours, theirs = _own_draws(rank), _draws(arrays)
    if checks.has_drifted or _holds(theirs, ours):
        return
    if before.branches == state.branches:  # a newcomer may go back to another donor's snapshot
        return
    kind = "the same" if before.lineage == state.lineage else "another"
    world.reach("a history gave way", f"of {kind} lineage")
    check_kept(rank)
    # A donor's snapshot is older than the donor.
    winners = (each.local.replicated for each in world.ranks)
    most = max(each.ledger.samples for each in winners if each.branches == state.branches)
    assert state.finished or most >= before.ledger.samples, OUTWEIGHED
