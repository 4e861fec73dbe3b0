"""The caller's own steps and set-up, under the agreement."""

from functools import partial

import numpy as np
import pytest

from flodl_py import Agreement, ConfigError, ConnectionLostError, FlodlError, SchemaMismatchError
from flodl_py.testing import LocalWorld
from tests.client.exchange.kit import assert_agreed, assert_named, kinds, swap

STEPS = {
    "local": lambda group: None,
    "exchange": partial(swap, cap=(3 * 24), count=8),
    "all_reduce": lambda group: group.all_reduce([np.ones(2)]),
    "barrier": lambda group: group.barrier(),
}


class Team:
    """A world with an agreement on each rank."""

    def __init__(self, size, **options):
        self.world = LocalWorld(size, **options)
        self.agreements = self.world.run(Agreement)
        self.ran = [[] for _ in range(size)]

    def run(self, kind="exchange", failing=None, count=4):
        """Each rank's error. `failing` gives the step at which a rank raises."""

        def step(group, number):
            if (failing or {}).get(group.rank) == number:
                raise ArithmeticError(f"rank {group.rank} cannot")
            STEPS[kind](group)
            self.ran[group.rank].append(number)

        return self.world.errors(
            lambda g: self.agreements[g.rank].run(partial(step, g, n) for n in range(count))
        )

    def set_up(self, *stages):
        return self.world.errors(
            lambda g: self.agreements[g.rank].set_up(*(partial(s, g.rank) for s in stages))
        )


@pytest.mark.parametrize("size", [1, 2, 4])
def test_an_exchange_adds_one_vote_and_a_local_step_nothing(size):
    world = LocalWorld(size)
    results = world.run(lambda g: Agreement(g).run([lambda: g.rank, lambda: swap(g), lambda: "x"]))
    assert results == [[rank, None, "x"] for rank in range(size)]
    assert kinds(world) == ["vote", "sizes", "vote", *["chunk"] * (size > 1), "vote"]


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("kind", STEPS)
def test_a_failed_step_is_named_whatever_the_peers_are_doing(size, kind):
    culprit = min(1, size - 1)
    errors = Team(size).run(kind, failing={culprit: 2})
    assert_agreed(errors, culprit, ArithmeticError, step=2)
    assert all(f"rank {culprit} cannot" in str(error) for error in errors)


def test_the_lowest_failed_rank_is_named_even_if_it_failed_later():
    errors = Team(4).run("local", failing={3: 0, 1: 2})
    assert_agreed(errors[:3], 1, ArithmeticError, step=2)
    assert str(errors[3]) == "rank 3 cannot"


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("at", "exchanges"), [("start", 0), ("reserve", 0), ("chunk", 1)])
def test_no_row_moves_after_the_exchange_that_failed(size, at, exchanges):
    team = Team(size)
    team.run(count=1)
    chunks = kinds(team.world).count("chunk")
    team.world.inject(size - 1, at, MemoryError(), skip=1 if at == "chunk" else 0)
    assert_agreed(team.run(), size - 1, MemoryError, step=0)
    assert chunks > 2 and kinds(team.world).count("chunk") == chunks * exchanges


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("at", "chunks"), [("send", 0), ("receive", 1)])
@pytest.mark.parametrize("strict", [False, True])
def test_a_link_that_dies_in_a_step_ends_the_run(size, at, chunks, strict):
    team = Team(size, strict=strict)
    team.world.inject(size - 1, at)
    assert_agreed(team.run(), size - 1, ConnectionLostError, "injected", step=0)
    assert kinds(team.world).count("chunk") == chunks


def test_a_rank_that_swallows_the_error_still_votes_no():
    def careless(group):
        caught = []
        for _ in range(3):
            try:
                swap(group)
            except (FlodlError, MemoryError) as error:
                caught.append(error)
        assert len(caught) == 3

    world = LocalWorld(2)
    world.inject(1, "reserve", MemoryError())
    errors = world.errors(lambda g: Agreement(g).run([partial(careless, g), pytest.fail]))
    assert_agreed(errors, 1, MemoryError, step=0)
    assert "chunk" not in kinds(world)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_failure_poisons_the_agreement_until_it_is_set_up_again(size):
    team = Team(size)
    first = team.run(failing={0: 1})
    again = team.run()
    assert_agreed(again, 0, ArithmeticError, step=1)
    assert again[0] is first[0] and team.ran == [[0]] * size
    team.world.run(swap)
    assert team.set_up() == team.run() == [None] * size


def test_a_rank_lost_between_runs_poisons_it_too():
    team = Team(3)
    team.world.cut(2)
    for _ in range(2):
        assert_named(team.run()[:2], 2)
    assert team.set_up()[:2] == team.run()[:2] == [None, None]


def test_a_loss_that_only_shrinks_a_step_still_fails_the_run():
    world = LocalWorld(3)

    def steps(group):
        yield lambda: world.cut(2) if group.rank == 2 else None
        yield group.barrier

    assert_agreed(world.errors(lambda g: Agreement(g).run(steps(g))), 2, ConnectionLostError)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_recorded_error_is_raised_once_and_no_step_runs(size):
    team = Team(size)
    team.agreements[-1].record(OSError("stale"))
    team.agreements[-1].record(OSError("later"))
    assert_agreed(team.run(), size - 1, OSError, "stale")
    assert team.ran == [[]] * size
    assert team.run() == [None] * size and team.ran == [[0, 1, 2, 3]] * size


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("last", [False, True])
def test_a_failed_start_releases_everything_on_every_rank(size, stage, last):
    team, culprit, taken, released = Team(size), (size - 1) * last, [], []

    def take(number, rank, resources):
        if (rank, number) == (culprit, stage):
            raise OSError("cannot start")
        taken.append((rank, number))
        resources.callback(released.append, (rank, number))

    errors = team.set_up(*(partial(take, number) for number in range(3)))
    assert_agreed(errors, culprit, OSError, step=stage)
    assert sorted(released) == sorted(taken) and len(taken) == size * (stage + 1) - 1
    assert_agreed(team.run(), culprit, OSError, step=stage)


def test_resources_are_kept_until_the_next_set_up_or_close():
    team, released = Team(2), []

    def take(rank, resources):
        resources.callback(released.append, rank)

    assert team.set_up(take) == team.run() == [None, None] and not released
    assert team.set_up(take) == [None, None] and sorted(released) == [0, 1]
    with team.agreements[1]:
        assert len(released) == 2
    assert released[2:] == [1]


def test_a_subgroups_agreement_can_be_the_step_of_an_outer_one():
    def work(group):
        pair = group.subgroup([group.rank & 2, group.rank | 1])
        steps = [lambda: 1 / (group.rank - 3), partial(swap, pair)]
        Agreement(group).run([partial(Agreement(pair).run, steps)])

    assert_agreed(LocalWorld(4).errors(work), 3, ZeroDivisionError, step=0)


def test_ranks_that_disagree_on_the_calls_all_raise():
    world = LocalWorld(2)
    errors = world.errors(lambda g: Agreement(g).set_up(*[id] * g.rank))
    assert all(isinstance(error, SchemaMismatchError) for error in errors)
    errors = world.errors(lambda g: Agreement(g).run([partial(swap, g)] * g.rank))
    assert_agreed(errors, 1, SchemaMismatchError, "rank 0 did not", step=0)


@pytest.mark.parametrize(
    ("steps", "text", "step"),
    [
        (lambda group: print, "iterable of steps", None),
        (lambda group: [int, 3], "must be callable", 1),
        (lambda group: [lambda: Agreement(group).run([])], "from a step", 0),
    ],
)
def test_bad_steps_on_one_rank_are_agreed(steps, text, step):
    errors = LocalWorld(2).errors(lambda g: Agreement(g).run(steps(g) if g.rank else []))
    assert_agreed(errors, 1, ConfigError, text, step)


def test_an_exit_in_a_step_takes_the_rank_out():
    def step(group):
        if group.rank:
            raise SystemExit(3)
        swap(group)

    errors = LocalWorld(2).errors(lambda group: Agreement(group).run([partial(step, group)]))
    assert_agreed(errors, 1, SystemExit, step=0)
