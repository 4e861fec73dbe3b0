"""The lossy wires and their error feedback, between real relays."""

import ml_dtypes
import numpy as np
import psutil
import pytest

from flodl_py import ConfigError, EvictedError, SchemaMismatchError
from flodl_py._protocol.records import Contribution
from flodl_py._reduce.wires import LOSSY
from tests.harness.cluster import UNMEASURED, each, errors_of
from tests.mesh.kit import average, await_route, inputs


@pytest.mark.parametrize("route", ["star", "mesh"])
def test_with_feedback_the_errors_do_not_add_up_however_the_weights_change(cluster, route):
    hosts = cluster([2, 1, 1], flags=["--route", route])
    groups = hosts.connect_all()
    await_route(hosts, groups, [0, 1, 2] * (route == "mesh"))
    values = inputs(groups, 100_000)
    for wire, one_round in (("bf16", 0.003), ("int8", 0.01), ("ternary", 1.0)):
        drift = {None: 0.0, "a": 0.0, "b": 0.0}
        for number in range(40):
            weights = np.array([1, 2, 3, number % 4 != 2]) * 10.0 ** (number % 3)
            exact = np.average(list(values.values()), axis=0, weights=weights)
            for key, sign in ((None, 1), ("a", 1), ("b", -100)):
                signed = {group: sign * each for group, each in values.items()}
                drift[key] += average(signed, list(weights), wire=wire, feedback=key) / sign - exact
        plain, *fed = (np.linalg.norm(each) / np.linalg.norm(exact) for each in drift.values())
        assert max(fed) < min(5 * one_round, plain / 5)


@pytest.mark.parametrize(
    ("wire", "share"), [("int8", 0.27), ("ternary", 0.08), ("sparse", 0.4 / 32)]
)
def test_fewer_bytes_go_both_ways_and_wide_or_odd_tensors_are_safe(cluster, wire, share):
    hosts = cluster([1, 1], proxied=True, scale=UNMEASURED)
    groups, proxy = hosts.connect_all(), hosts.proxies[0]
    average(inputs(groups, 1_000_000), wire=wire)
    assert max(len(proxy.up.seen), len(proxy.down.seen)) < share * 4_000_000

    def call(group):
        tensors = [np.array([1 + group.rank * 1e-12]), np.zeros((0, 3), np.float32)]
        tensors += [np.full(3, 3e38, np.float32), np.full(200, 65504, np.float16)]
        tensors += [np.array(2.0 + 2 * group.rank, ml_dtypes.bfloat16)]
        for _ in range(3):
            group.average(tensors, wire=wire, feedback="odd")
        return [tensor.astype(np.float64).sum() for tensor in tensors]

    for wide, *rest in each(groups, call):
        assert wide == (1 + (1 + 1e-12)) / 2
        kept = (1, 7) if wire == "sparse" else (3, 200)
        assert rest == pytest.approx([0, kept[0] * 3e38, kept[1] * 65504, 3], rel=1e-6)


def test_one_key_keeps_the_errors_of_each_shape_that_it_is_used_with(cluster):
    groups = cluster([1, 1], flags=["--route", "star"]).connect_all()
    values, others = inputs(groups, 1000), inputs(groups, 500)
    first, second = (average(values, wire="ternary", feedback="own") for _ in range(2))
    assert not np.array_equal(first, second)
    for expected in (first, second):
        assert np.array_equal(average(values, wire="ternary", feedback="shared"), expected)
        average(others, wire="ternary", feedback="shared")


def test_the_errors_of_named_contents_outlast_a_change_of_wire(cluster):
    groups = cluster([1, 1], flags=["--route", "star"]).connect_all()
    values = inputs(groups, 10_000)

    def call(group):
        rounds = {"sparse": values[group].copy(), "int8": np.zeros_like(values[group])}
        for wire, tensor in rounds.items():
            group._in_place("average", tensor, Contribution(0, 1), wire, feedback="k", contents="c")
        return sum(rounds.values())

    for total in each(groups, call):
        assert abs(total - average(values)).max() < 0.05


def test_a_sparse_part_arrives_whole_behind_a_wider_tensor(cluster):
    groups, codec = cluster([1, 1]).connect_all(), LOSSY["sparse"]
    part = codec.decode(codec.encode(inputs(groups, 600_000)[groups[0]]), 600_000)

    def call(group):
        tensors = [part.copy(), np.ones(3)]
        group.average(tensors, group.rank * 4, "sparse")
        return tensors[0]

    assert all(np.array_equal(result, part) for result in each(groups, call))


def test_relays_carry_the_errors_that_a_stars_controller_has_no_room_for(cluster):
    hosts = cluster([1, 1, 1], flags=["--route", "star"])
    groups, controller = hosts.connect_all(), psutil.Process(hosts.controller.pid)
    values, before = inputs(groups, 17 << 20), controller.memory_info().rss
    total = average(values, wire="ternary", feedback="large")
    assert controller.memory_info().rss - before < 16 << 20
    exact = sum(values.values()) / 3
    missed = np.linalg.norm(total - exact)
    for each_values in values.values():
        each_values[:] = 0
    total += average(values, wire="ternary", feedback="large")
    assert np.linalg.norm(total - exact) < 0.8 * missed


def test_a_rejected_attempt_leaves_no_error_behind(cluster):
    groups = cluster([1, 1, 1], flags=["--route", "star"]).connect_all()
    values = inputs(groups, 500_000)
    clean = [average(values, [1, 1, 0], wire="ternary", feedback="clean") for _ in range(2)]
    values[groups[2]][-1] = np.nan
    for expected in clean:
        assert np.array_equal(average(values, wire="ternary", feedback="spoiled"), expected)


def test_a_daemon_with_no_memory_for_the_errors_says_so_and_serves_on(cluster):
    hosts = cluster([1, 1], flags=["--route", "star"])
    groups = hosts.connect_all()

    def limit_memory(daemon):
        process = psutil.Process(daemon.pid)
        room = process.memory_info().vms + (16 << 20)
        process.rlimit(psutil.RLIMIT_AS, (room, psutil.RLIM_INFINITY))

    def average_large(group):  # its errors take 32 MiB, and its untouched pages nothing
        group.average([np.zeros(16 << 20, np.float16)], group.rank, "int8", "large")

    limit_memory(hosts.controller)
    for error in errors_of(groups, average_large):
        assert isinstance(error, ConfigError)
        assert "controller has no memory for this round's error feedback" in str(error)
    assert each(groups, lambda g: g.average([np.ones(9)], 1, "int8", "small").mass) == [2, 2]

    psutil.Process(hosts.controller.pid).rlimit(psutil.RLIMIT_AS, (psutil.RLIM_INFINITY,) * 2)
    limit_memory(hosts.relays[1])
    stayed, evicted = errors_of(groups, average_large)
    assert (stayed, type(evicted)) == (None, EvictedError)
    assert "relay has no memory for the result or error feedback" in str(evicted)


def test_on_one_host_no_wire_rounds_anything(cluster):
    values = inputs(cluster([2]).connect_all(), 1000)
    assert np.array_equal(average(values, wire="ternary", feedback="k"), average(values))


def test_training_can_have_a_result_rounded_on_one_host_too(cluster):
    values = inputs(cluster([2]).connect_all(), 10_000)
    codec, mean = LOSSY["sparse"], average(values)

    def call(group):
        group._in_place("average", values[group], Contribution(0, 1), "sparse", always_rounds=True)
        return values[group]

    for result in each(list(values), call):
        assert np.array_equal(result, codec.decode(codec.encode(mean), len(mean)))


def test_the_key_must_be_text_and_the_same_on_every_rank(cluster):
    groups = cluster([1, 1]).connect_all()
    for bad in (7, "x" * 256, "\udc80"):
        with pytest.raises(ConfigError, match="feedback must be"):
            groups[0].average([np.ones(1)], wire="int8", feedback=bad)
    for error in errors_of(groups, lambda g: g.average([np.ones(1)], 1, "int8", f"k{g.rank}")):
        assert isinstance(error, SchemaMismatchError)
        assert "feedback='k1') on rank 1" in str(error)
