"""Whatever one rank gets wrong, all raise, nobody waits, and no buffer changes."""

from unittest import mock

import numpy as np
import pytest

from flodl_py import ConfigError, ConnectionLostError, Group, PeerFailedError, SchemaMismatchError
from flodl_py.program import (
    AllGather,
    AllReduce,
    Block,
    Broadcast,
    If,
    Loop,
    Program,
    ReduceScatter,
    Region,
)
from tests.harness.cluster import errors_of
from tests.program.kit import DEPTH, buried, errors_of_run, run_all

STEP = AllReduce("x")


@pytest.fixture(scope="module")
def pair(world_of):
    groups = [world.subgroup([0, 1]) for world in world_of(4)[:2]]
    yield groups
    for group in groups:
        group.close()


@pytest.fixture(params=[2, 4], ids="{} ranks".format)
def several(request, pair, world_of):
    return pair if request.param == 2 else world_of(4)


def ones(groups, *names):
    return [{name: np.ones(4) for name in names} for _ in groups]


def assert_untouched(buffers):
    assert [own["x"].tolist() for own in buffers] == [[1] * 4] * len(buffers)


def assert_all_mismatch(errors, *parts):
    assert {type(error) for error in errors} == {SchemaMismatchError}
    (message,) = set(map(str, errors))
    assert all(part in message for part in parts), message


@pytest.mark.parametrize(
    ("usual", "odd", "shown"),
    [
        ([STEP], [AllReduce("x", "max")], "AllReduce('x', op='max', group=0) at depth 1"),
        ([STEP], [], "nothing"),
        ([], [AllReduce("absent")], "AllReduce('absent', op='sum', group=0) at depth 1"),
        ([Loop(2, [STEP])], [Loop(3, [STEP])], "Loop(3, [...]) at depth 1"),
        ([Block([]), STEP], [Block([STEP])], "at depth 2"),
        ([If(True, [STEP])], [If(True, [], [STEP])], "of an otherwise branch"),
        ([Region("é", [STEP])], [Region("é", [Broadcast("x")])], "in region 'é' at depth 2"),
    ],
)
def test_another_program_is_an_error_that_shows_the_first_difference(several, usual, odd, shown):
    buffers = ones(several, "x")

    def run(group):
        Program([STEP, *(odd if group.rank == 1 else usual)]).run(group, buffers[group.rank])

    assert_all_mismatch(errors_of(several, run), "different programs", f"{shown} on rank 1.")
    assert_untouched(buffers)


def test_a_difference_at_the_bottom_of_deep_programs_is_found(pair):
    programs = [buried(STEP), buried(Broadcast("x"))]
    errors = errors_of(pair, lambda group: programs[group.rank].run(group, {}))
    assert_all_mismatch(errors, f"from node {DEPTH + 1} on", "Broadcast('x'")


def test_a_rank_that_calls_something_else_is_a_mismatch(several):
    def run(group):
        return Program([]).run(group, {}) if group.rank else group.barrier()

    assert_all_mismatch(errors_of(several, run), "different collectives")


def test_another_dtype_is_found_before_the_first_node_runs(several):
    buffers = ones(several, "x", "y")
    buffers[1]["y"] = np.ones(4, "f4")
    errors = errors_of_run(several, Program([STEP, AllReduce("y")]), buffers)
    assert_all_mismatch(errors, "buffer 'y'", "float32[4] on rank 1.")
    assert_untouched(buffers)


def test_a_mismatch_inside_a_subgroup_reaches_the_ranks_outside_it(world_of):
    groups = world_of(4)
    buffers = ones(groups, "x")
    buffers[3]["x"] = np.ones(5)
    program = Program([AllReduce("x", group=1)])
    errors = errors_of_run(groups, program, buffers, subgroups={1: [2, 3]})
    assert_all_mismatch(errors, "float64[4] on rank 2; float64[5] on rank 3.")


def test_other_subgroups_are_a_mismatch(several):
    def run(group):
        Program([]).run(group, {}, subgroups={1: [0, 1] if group.rank else [0]})

    assert_all_mismatch(errors_of(several, run), "different subgroups: {1: [0]} on rank 0;")


@pytest.mark.parametrize("kind", [If, Loop])
def test_a_disputed_branch_is_an_error_and_undoes_the_nodes_before_it(several, kind):
    buffers = [{"x": np.ones(4), "rank": np.array(group.rank)} for group in several]
    errors = errors_of_run(several, Program([STEP, kind("rank", [Block([STEP])])]), buffers)
    assert_all_mismatch(errors, "Buffer 'rank' decides", "Put an AllReduce or a Broadcast")
    assert_untouched(buffers)


def test_a_rank_with_bad_buffers_raises_its_own_error_and_the_others_name_it(several):
    buffers = ones(several, "x", "y")
    del buffers[1]["y"]
    errors = errors_of_run(several, Program([STEP, AllReduce("y")]), buffers)
    assert type(errors.pop(1)) is ConfigError
    for error in errors:
        assert (type(error), error.rank) == (PeerFailedError, 1)
        assert "no buffer 'y'" in str(error)
    assert_untouched(buffers)


@pytest.mark.parametrize(
    ("node", "subgroups", "message"),
    [
        (Broadcast("x", root=2), {}, "root must be one of [0, 1], but is 2"),
        (Broadcast("x", group=1), {1: [1]}, "root must be one of [1], but is 0"),
        (AllReduce("x", group=7), {}, "Pass subgroups={7: [...]}"),
        (AllGather("x", "x"), {}, "must be float64[2, 3]"),
        (ReduceScatter("x", "x"), {}, "must divide among 2 ranks, but the buffer is float64[3]"),
    ],
)
def test_a_node_that_does_not_fit_the_group_fails_everywhere(pair, node, subgroups, message):
    buffers = [{"x": np.ones(3)}, {"x": np.ones(3)}]
    for error in errors_of_run(pair, Program([node]), buffers, subgroups=subgroups):
        assert type(error) is ConfigError
        assert message in str(error)


def test_an_error_in_a_subgroup_stops_ranks_that_wait_in_other_groups(world_of, monkeypatch):
    def refuse(*_):
        raise ConfigError("The round is too large.")

    monkeypatch.setattr(Group, "reduce_scatter", refuse)
    groups = world_of(4)
    buffers = [{"x": np.ones(4), "y": np.ones(2)} for _ in groups]
    program = Program([ReduceScatter("x", "y", group=1), AllReduce("x", group=2), STEP])
    errors = errors_of_run(groups, program, buffers, subgroups={1: [1, 2], 2: [2, 3]})
    assert list(map(type, errors)) == [PeerFailedError, ConfigError, ConfigError, PeerFailedError]
    assert errors[0].rank == errors[3].rank == 1
    assert_untouched(buffers)


def leave_at(group, method):
    def leave(*_):
        group.close()
        raise ConnectionLostError("It left.")

    setattr(group, method, leave)


@pytest.mark.parametrize(
    ("node", "method"),
    [
        (STEP, "all_reduce"),
        (Broadcast("x"), "broadcast"),
        (ReduceScatter("wide", "y"), "reduce_scatter"),
        (AllGather("y", "wide"), "all_gather"),
    ],
)
def test_a_lost_rank_fails_the_run_and_the_next_run_goes_on_without_it(world_of, node, method):
    groups = [world.subgroup(range(4)) for world in world_of(4)]  # the world outlives this loss
    leave_at(groups[3], method)
    buffers = [{"x": np.ones(4), "wide": np.ones(12), "y": np.ones(3)} for _ in groups]
    errors = errors_of_run(groups, Program([node]), buffers)
    assert [(type(error), error.rank) for error in errors[:3]] == [(PeerFailedError, 3)] * 3
    assert_untouched(buffers)
    results = run_all(groups[:3], Program([STEP]), buffers.__getitem__)
    assert [own["x"].tolist() for own in results] == [[3] * 4] * 3
    for group in groups:
        group.close()


def test_a_loss_in_a_subgroup_is_named_outside_it_and_a_strict_survivor_never_runs_alone(cluster):
    groups = cluster([3]).connect_all(strict=True)
    leave_at(groups[2], "subgroup")
    buffers = ones(groups, "x")
    program = Program([STEP, AllReduce("x", group=1)])
    errors = errors_of_run(groups, program, buffers, subgroups={1: [1, 2]})
    assert [(type(error), error.rank) for error in errors[:2]] == [(PeerFailedError, 2)] * 2
    assert_untouched(buffers)

    groups[1].close()
    for _ in range(2):  # the second run starts as the only member
        with pytest.raises(PeerFailedError, match="strict"):
            Program([STEP]).run(groups[0], buffers[0])
        assert groups[0].members == (0,)


def test_a_subgroup_that_one_rank_cannot_open_fails_on_all_and_opens_next_time(world_of):
    groups, subgroups = world_of(4), {1: [0, 1], 2: [1, 2]}
    program = Program([AllReduce("x", group=1), AllReduce("x", group=2)])
    buffers = [{"x": np.ones(1)} for _ in groups]
    refusal = ConnectionLostError("too many open files")
    with mock.patch.object(groups[1]._session, "subgroup", side_effect=refusal):
        errors = errors_of_run(groups, program, buffers, subgroups=subgroups)
    assert errors.pop(1) is refusal
    assert all(error.rank == 1 and "too many open files" in str(error) for error in errors)
    assert errors_of_run(groups, program, buffers, subgroups=subgroups) == [None] * 4
    assert [each["x"].item() for each in buffers] == [2, 3, 3, 1]
