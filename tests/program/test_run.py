import numpy as np
import pytest

import flodl_py
from flodl_py.program import (
    AllGather,
    AllReduce,
    Block,
    Broadcast,
    Copy,
    If,
    Loop,
    Program,
    ReduceScatter,
    Region,
)
from tests.harness.cluster import each
from tests.program.kit import buried, run_all

REDUCTIONS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def values(rank):
    return np.random.default_rng(rank).integers(-99, 99, (8, 3))


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reductions_match_numpy(groups, op):
    size = len(groups)
    program = Program([ReduceScatter("x", "share", op), Block([AllReduce("x", op)])])
    results = run_all(
        groups, program, lambda rank: {"x": values(rank), "share": np.zeros((8 // size, 3), int)}
    )
    expected = REDUCTIONS[op].reduce([values(rank) for rank in range(size)])
    for buffers, share in zip(results, np.split(expected, size), strict=True):
        np.testing.assert_array_equal(buffers["x"], expected)
        np.testing.assert_array_equal(buffers["share"], share)


def test_a_gather_fills_any_shape_and_layout_in_rank_order(groups):
    size = len(groups)
    outputs = ["stacked", "joined", "strided"]

    def make(rank):
        return {
            "x": values(rank).astype(">i8"),
            "stacked": np.zeros((size, 8, 3), int),
            "joined": np.zeros((size * 8, 3), int),
            "strided": np.zeros((3, size * 8), int).T,
        }

    expected = np.concatenate([values(rank) for rank in range(size)])
    for buffers in run_all(groups, Program(AllGather("x", name) for name in outputs), make):
        for name in outputs:
            np.testing.assert_array_equal(buffers[name].reshape(-1, 3), expected)


def test_a_rank_may_scatter_into_and_gather_from_a_view_of_the_whole(groups):
    def make(rank):
        whole = values(rank)
        return {"whole": whole, "own": np.split(whole, len(groups))[rank]}

    program = Program([ReduceScatter("whole", "own"), AllGather("own", "whole")])
    for buffers in run_all(groups, program, make):
        np.testing.assert_array_equal(buffers["whole"], sum(map(values, range(len(groups)))))


def test_the_last_rank_broadcasts_from_a_read_only_buffer(groups):
    root = len(groups) - 1

    def make(rank):
        array = values(rank)
        array.flags.writeable = rank != root
        return {"x": array}

    for buffers in run_all(groups, Program([Broadcast("x", root)]), make):
        np.testing.assert_array_equal(buffers["x"], values(root))


def test_scalars_and_empty_buffers_pass(groups):
    size = len(groups)
    program = Program(
        [AllGather("rank", "ranks"), AllGather("none", "none"), ReduceScatter("none", "none")]
    )

    def make(rank):
        return {"rank": np.int64(rank), "ranks": np.full(size, -1), "none": np.zeros((0, 2))}

    for buffers in run_all(groups, program, make):
        assert buffers["ranks"].tolist() == list(range(size))


def test_loops_and_branches_follow_what_earlier_nodes_wrote(groups):
    size = len(groups)
    program = Program(
        [
            AllReduce("times", "max"),
            Loop("times", [Region("twice", [Loop(2, [AllReduce("x")])]), Copy("zero", "times")]),
            If("times", [Copy("zero", "x")], [Copy("x", "seen")]),
            Loop("negative", [Copy("zero", "x")]),
            If(True, [AllReduce("x")], [Copy("zero", "x")]),
        ]
    )

    def make(rank):
        numbers = {"times": rank + 1, "x": 1, "zero": 0, "seen": 0, "negative": -1}
        return {name: np.array([number]) for name, number in numbers.items()}

    for buffers in run_all(groups, program, make):
        assert buffers["seen"] == size ** (2 * size)
        assert buffers["x"] == size ** (2 * size + 1)


def test_ranks_may_take_different_branches_that_hold_no_collective(groups):
    program = Program([If("rank", [Copy("rank", "x")]), AllReduce("x")])
    results = run_all(groups, program, lambda rank: {"rank": np.array(rank), "x": np.array(100)})
    assert {int(buffers["x"]) for buffers in results} == {100 + sum(range(len(groups)))}


def test_a_deep_program_runs(groups):
    size = len(groups)
    results = run_all(
        groups,
        buried(AllGather("x", "all")),
        lambda rank: {"x": np.array(rank + 1), "all": np.zeros(size, int)},
    )
    assert [buffers["all"].tolist() for buffers in results] == [list(range(1, size + 1))] * size


def test_a_run_adds_only_the_rounds_that_the_manual_lists(groups):
    program = Program([If("go", [Loop(3, [AllReduce("x")])])])
    before = each(groups, lambda group: group.all_reduce([]).number)[0]
    run_all(groups, program, lambda _: {"go": np.array(True), "x": np.ones(2)})
    rounds = each(groups, lambda group: group.all_reduce([]).number)[0] - before - 1
    assert rounds == (1 if len(groups) == 1 else 1 + 1 + 3)  # alone, only the opening is left


def test_a_world_of_one_needs_no_daemon_and_skips_the_loops_that_lowering_emptied():
    buffers = {"x": np.arange(4.0), "y": np.zeros((1, 4))}
    with flodl_py.connect() as group:
        Program([Loop(2**62, [AllReduce("x")]), AllGather("x", "y")]).run(group, buffers)
    assert buffers["y"].tolist() == [[0, 1, 2, 3]]


def test_overlapping_subgroups_run_in_program_order_and_again(world_of):
    program = Program(
        [
            AllReduce("x", group=1),
            AllReduce("x", group=2),
            AllGather("x", "pair", group=3),
            Broadcast("pair", root=2, group=2),
            AllReduce("x", "max", group=4),
            AllReduce("x", group=5),
        ]
    )
    subgroups = {1: [0, 1], 2: [3, 2], 3: [1, 2], 4: range(4), 5: [1, 0], 9: [3]}

    def make(rank):
        return {"x": np.array(10**rank)} | ({"pair": np.zeros(2, int)} if rank else {})

    for _ in range(2):
        results = run_all(world_of(4), program, make, subgroups=subgroups)
        assert [int(buffers["x"]) for buffers in results] == [2200, 2200, 1100, 1100]
        assert [buffers["pair"].tolist() for buffers in results[1:]] == [[11, 1100]] * 3


def test_subgroups_may_give_one_name_different_shapes(world_of):
    results = run_all(
        world_of(4),
        Program([ReduceScatter("x", "y", group=1), ReduceScatter("x", "y", group=2)]),
        lambda rank: {"x": np.arange(3 if rank else 2), "y": np.zeros(1 if rank else 2, int)},
        subgroups={1: [0], 2: [1, 2, 3]},
    )
    assert [buffers["y"].tolist() for buffers in results] == [[0, 1], [0], [3], [6]]


@pytest.mark.parametrize("ranks", [[3], [1, 3]])
def test_a_program_runs_on_a_subgroup_with_the_run_s_rank_numbers(world_of, ranks):
    def run(world):
        with world.subgroup(ranks) as group:
            buffers = {"x": np.array(world.rank), "y": np.array(1)}
            Program([Broadcast("x", root=3), AllReduce("y")]).run(group, buffers)
            return int(buffers["x"]), int(buffers["y"])

    assert each([world_of(4)[rank] for rank in ranks], run) == [(3, len(ranks))] * len(ranks)


def test_torch_parameters_and_views_are_written_in_place(groups):
    torch = pytest.importorskip("torch")
    size = len(groups)

    def make(rank):
        whole = torch.nn.Parameter(torch.full((4, 2), rank + 1.0, dtype=torch.bfloat16))
        own = whole.detach().chunk(size)[rank]
        line = torch.arange(4)
        views = {"own": own, "head": line[:3], "tail": line[1:]}
        return {"whole": whole, "line": line, "go": torch.tensor(True)} | views

    body = [ReduceScatter("whole", "own"), AllGather("own", "whole"), Copy("head", "tail")]
    for buffers in run_all(groups, Program([If("go", body)]), make):
        assert buffers["whole"].tolist() == [[size * (size + 1) / 2] * 2] * 4
        assert buffers["line"].tolist() == [0, 0, 1, 2]
