"""Propagate a magnetisation through a disordered Ising chain: flodl run -n 4 simulate.py --check"""

import argparse
import sys
from functools import reduce

import numpy as np
import pauli

import flodl_py

TOLERANCE = 1e-11
MOST_DENSE_QUBITS = 10


def ising_circuit(qubits, layers):
    random, gates = np.random.default_rng(0), []
    for _ in range(layers):
        gates += [pauli.Rotation(0, 3 << q, random.uniform(0.2, 0.6)) for q in range(qubits - 1)]
        gates += [pauli.Rotation(1 << q, 0, random.uniform(0.2, 0.6)) for q in range(qubits)]
        scrambler, _ = np.linalg.qr(random.normal(size=(4, 4)) + 1j * random.normal(size=(4, 4)))
        gates.append(pauli.Unitary(random.choice(qubits, 2, replace=False), scrambler))
    return gates


def dense_sum(terms, qubits):
    """Qubit q is bit q of an index. A string has one entry in each column."""
    columns = np.arange(1 << qubits, dtype=np.uint64)
    matrix = np.zeros((len(columns),) * 2, complex)
    for x, z, coefficient in terms:
        turns = pauli.count(x & z) + 2 * pauli.count(columns & z)
        matrix[columns ^ x, columns] += coefficient * pauli.POWERS_OF_I[turns % 4]
    return matrix


def dense_gate(gate, qubits):
    if isinstance(gate, pauli.Rotation):
        generator = dense_sum([(gate.x, gate.z, -1j * np.sin(gate.angle / 2))], qubits)
        return np.cos(gate.angle / 2) * np.eye(1 << qubits) + generator
    index = np.arange(1 << qubits)
    inner = reduce(lambda high, qubit: 2 * high + (index >> qubit & 1), gate.qubits, 0)
    outer = index & ~sum(1 << qubit for qubit in gate.qubits)
    return gate.matrix[np.ix_(inner, inner)] * (outer[:, None] == outer)


def dense_error(start, end, gates, qubits, heisenberg):
    whole = reduce(lambda u, gate: dense_gate(gate, qubits) @ u, gates, np.eye(1 << qubits))
    whole = whole.conj().T if heisenberg else whole
    return abs(whole @ dense_sum(start, qubits) @ whole.conj().T - dense_sum(end, qubits)).max()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qubits", type=int, default=6)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--max-chunk-bytes", type=int)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--check", action="store_true", help="compare with dense matrices")
    choice.add_argument("--threshold", type=float, help="drop terms up to this magnitude")
    choice.add_argument("--weight", type=int, help="drop terms on more qubits than this")
    choice.add_argument("--top", type=int, help="keep about this many of the largest terms")
    options = parser.parse_args()
    if not 2 <= options.qubits <= (most := MOST_DENSE_QUBITS if options.check else 64):
        parser.error(f"--qubits must be from 2 to {most}")
    return options


def truncation(options):
    if options.threshold is not None:
        return pauli.above(options.threshold)
    if options.weight is not None:
        return pauli.weight_at_most(options.weight)
    return pauli.keep_all if options.top is None else pauli.about_top(options.top)


def main():
    options = parse_arguments()
    qubits, gates = options.qubits, ising_circuit(options.qubits, options.layers)
    start = np.array([(0, 1 << qubit, 1 / qubits) for qubit in range(qubits)], pauli.TERM)
    worst = 0.0
    with flodl_py.connect() as group:
        for picture, heisenberg in (("forward", False), ("Heisenberg", True)):
            sharded = pauli.ShardedSum(group, max_chunk_bytes=options.max_chunk_bytes)
            sharded.scatter(start)
            sharded.propagate(gates, heisenberg, truncation(options))
            if (end := sharded.gather()) is None:
                continue
            report = (
                f"{picture}: {len(end)} terms, <0|O|0> = {end['c'][end['x'] == 0].sum().real:.6f}, "
                f"{sharded.exchanges} of {len(gates)} gates exchanged"
            )
            if options.check:
                error = dense_error(start, end, gates, qubits, heisenberg)
                report, worst = f"{report}, dense error {error:.1e}", np.maximum(worst, error)
            print(report)
    if not worst <= TOLERANCE:
        sys.exit(f"The result differs from dense matrices by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
