import re
from functools import reduce

import numpy as np
import pytest

from examples.pauli_propagation import pauli
from flodl_py import ConfigError
from flodl_py.testing import LocalWorld
from tests.client.exchange.kit import assert_agreed, kinds
from tests.harness.processes import ROOT, flodl

TOLERANCE = 1e-11
QUBITS = 5
SINGLE = {(0, 0): [[1, 0], [0, 1]], (1, 0): [[0, 1], [1, 0]], (0, 1): [[1, 0], [0, -1]]}
SINGLE[1, 1] = [[0, -1j], [1j, 0]]
CNOT = np.eye(4)[[0, 1, 3, 2]]


def random_terms(count, qubits=QUBITS):
    random, terms = np.random.default_rng(1), np.empty(count, pauli.TERM)
    terms["x"], terms["z"] = random.integers(1 << qubits, size=(2, count), dtype="u8")
    terms["c"] = random.normal(size=count) + 1j * random.normal(size=count)
    return terms


def random_gates(qubits=QUBITS):
    random, gates = np.random.default_rng(2), []
    for width in (1, 2, 2):
        masks = random.integers(1, 1 << qubits, size=2, dtype="u8")
        shape = (2**width, 2**width)
        matrix, _ = np.linalg.qr(random.normal(size=shape) + 1j * random.normal(size=shape))
        gates.append(pauli.Rotation(*masks, random.uniform(0, 3)))
        gates.append(pauli.Unitary(random.choice(qubits, width, replace=False), matrix))
    return [*gates, pauli.Unitary((qubits - 1, 0), CNOT)]


def trotter_gates(qubits):
    bonds = [pauli.Rotation(0, 3 << q, 0.3 + q / 97) for q in range(qubits - 1)]
    return (bonds + [pauli.Rotation(1 << q, 0, 0.2 + q / 89) for q in range(qubits)]) * 2


def dense(terms):
    """Qubit 0 is the first factor, unlike in the example's own check."""
    return sum(
        c * reduce(np.kron, [SINGLE[x >> q & 1, z >> q & 1] for q in range(QUBITS)])
        for x, z, c in terms.tolist()
    )


def dense_gate(gate):
    identity = np.eye(2**QUBITS)
    if isinstance(gate, pauli.Rotation):
        values, vectors = np.linalg.eigh(dense(np.array([(gate.x, gate.z, 1)], pauli.TERM)))
        return vectors * np.exp(-0.5j * gate.angle * values) @ vectors.conj().T
    front = range(len(gate.qubits))
    moved = np.moveaxis(identity.reshape((2,) * QUBITS + (-1,)), gate.qubits, front)
    product = (gate.matrix @ moved.reshape(len(gate.matrix), -1)).reshape(moved.shape)
    return np.moveaxis(product, front, gate.qubits).reshape(identity.shape)


def propagating(terms, gates, heisenberg=False, truncate=pauli.keep_all, caps=None, **options):
    def work(group):
        sharded = pauli.ShardedSum(group, **options)
        sharded.scatter(terms)
        sharded.max_chunk_bytes = caps and caps[group.rank]
        sharded.propagate(gates, heisenberg, truncate)
        sharded.max_chunk_bytes = None
        return sharded.gather()

    return work


def assert_same(got, wanted):
    assert np.array_equal(got[["x", "z"]], wanted[["x", "z"]])
    assert abs(got["c"] - wanted["c"]).max() < TOLERANCE


@pytest.mark.parametrize("size", [1, 2, 4])
def test_real_ranks_match_dense_matrices(size):
    script = ROOT / "examples/pauli_propagation/simulate.py"
    result = flodl("run", "-n", size, script, "--check", "--max-chunk-bytes", 8192)
    assert result.returncode == 0, result.stderr
    found = re.findall(r"(\d+) of \d+ gates exchanged, dense error (\S+)", result.stdout)
    assert len(found) == 2
    assert all((int(n) > 0) == (size > 1) and float(error) < TOLERANCE for n, error in found)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("heisenberg", [False, True])
@pytest.mark.parametrize("merge", [True, False])
def test_a_random_circuit_matches_dense_matrices(size, heisenberg, merge):
    terms, gates = random_terms(60), random_gates()
    work = propagating(terms, gates, heisenberg, merge_before_sending=merge)
    got, *others = LocalWorld(size).run(work)
    whole = reduce(np.matmul, map(dense_gate, reversed(gates)))
    whole = whole.conj().T if heisenberg else whole
    assert abs(dense(got) - whole @ dense(terms) @ whole.conj().T).max() < TOLERANCE
    assert others == [None] * (size - 1)


def strongest(terms, n):
    """Whole powers of two of |c|^2, down to that of the nth largest."""
    exponents = np.frexp(abs(terms["c"]) ** 2)[1]
    return terms[exponents >= np.sort(exponents)[-min(n, len(terms))]]


def lightest(terms, limit):
    return terms[[(x | z).bit_count() <= limit for x, z, _ in terms.tolist()]]


TRUNCATIONS = {
    "top": (pauli.about_top(30), lambda terms: strongest(terms, 30)),
    "threshold": (pauli.above(0.02), lambda terms: terms[abs(terms["c"]) > 0.02]),
    "weight": (pauli.weight_at_most(2), lambda terms: lightest(terms, 2)),
}


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("heisenberg", [False, True])
@pytest.mark.parametrize("name", TRUNCATIONS)
def test_truncation_follows_the_full_sum(size, heisenberg, name):
    truncate, plainly = TRUNCATIONS[name]
    gates = trotter_gates(12)
    terms = wanted = np.array([(0, 1 << q, 1 + q / 7) for q in range(12)], pauli.TERM)
    dropped = 0
    for gate in gates[::-1] if heisenberg else gates:
        full = pauli.merged(gate.apply(wanted, heisenberg))
        wanted = plainly(full)
        dropped += len(full) - len(wanted)
    assert dropped
    assert_same(LocalWorld(size).run(propagating(terms, gates, heisenberg, truncate))[0], wanted)


def test_all_64_qubits_can_be_used():
    terms, gates = random_terms(20, 64), random_gates(64)
    undone = LocalWorld(4).run(propagating(terms, gates))[0]
    undone = LocalWorld(2).run(propagating(undone, gates, heisenberg=True))[0]
    assert_same(undone[abs(undone["c"]) > TOLERANCE], pauli.merged(terms))


@pytest.mark.parametrize("heisenberg", [False, True])
@pytest.mark.parametrize("caps", [[1024] * 2, [1024] * 4, [None, 1024], [None, 4096, 2048, 1024]])
def test_capped_exchanges_take_more_chunks_to_the_same_sum(heisenberg, caps):
    world, arguments = LocalWorld(len(caps)), (random_terms(300), random_gates(), heisenberg)
    wanted = world.run(propagating(*arguments))[0]
    plain = kinds(world)
    assert_same(world.run(propagating(*arguments, caps=caps))[0], wanted)
    assert plain.count("chunk") == plain.count("sizes") == kinds(world).count("sizes")
    assert kinds(world).count("chunk") > 3 * plain.count("chunk")


@pytest.mark.parametrize("size", [2, 4])
def test_only_gates_that_move_terms_between_ranks_exchange(size):
    world, gates = LocalWorld(size), trotter_gates(8)
    sums = world.run(pauli.ShardedSum)
    world.run(lambda group: sums[group.rank].scatter(random_terms(50, 8)))
    world.run(lambda group: sums[group.rank].propagate(gates, truncate=pauli.about_top(200)))
    crosses = [sums[0].owners(gate.shifts).any() for gate in gates]
    assert 0 < sum(crosses) == sums[0].exchanges < len(gates)
    rounds = [
        kind for remote in crosses for kind in ["sizes", "vote", "chunk"] * int(remote) + ["sum"]
    ]
    assert kinds(world) == ["vote", *rounds, "vote"]
    assert all((each.owners(each.terms) == rank).all() for rank, each in enumerate(sums))


def test_a_group_that_is_no_power_of_two_fails_the_scatter_on_every_rank():
    world = LocalWorld(3)
    errors = world.errors(propagating(random_terms(9), []))
    assert all(isinstance(e, ConfigError) and "power of two" in str(e) for e in errors)
    assert "chunk" not in kinds(world)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_recorded_error_leaves_the_sum_as_it_was(size):
    world, terms = LocalWorld(size), random_terms(50)
    sums = world.run(pauli.ShardedSum)
    world.run(lambda group: sums[group.rank].scatter(terms))
    sums[0].agreement.record(OSError("stale"))
    assert_agreed(world.errors(lambda g: sums[g.rank].propagate(random_gates())), 0, OSError)
    assert_same(world.run(lambda group: sums[group.rank].gather())[0], pauli.merged(terms))
    world.run(lambda group: sums[group.rank].propagate(random_gates()))


@pytest.mark.parametrize("size", [2, 4])
def test_a_failure_names_its_gate(size):
    def work(group):
        gates = random_gates()
        gates[2] = None if group.rank == 1 else gates[2]
        propagating(random_terms(50), gates, truncate=pauli.about_top(99))(group)

    assert_agreed(LocalWorld(size).errors(work), 1, AttributeError, step=2)
