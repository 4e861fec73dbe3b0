"""A sum of Pauli strings, spread over the ranks and propagated through a circuit.

A term is two 64-bit masks and a coefficient. On each qubit, (x, z) is (0, 0) for I, (1, 0) for X,
(0, 1) for Z and (1, 1) for Y.
"""

from functools import partial, reduce

import numpy as np

import flodl_py

TERM = np.dtype([("x", "u8"), ("z", "u8"), ("c", "c16")])
PAULIS = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[1, 0], [0, -1]], [[0, -1j], [1j, 0]]])
POWERS_OF_I = np.array([1, 1j, -1, -1j])
count = np.bitwise_count


def merged(terms):
    """One term for each string, sorted."""
    terms = terms[np.lexsort((terms["z"], terms["x"]))]
    is_first = np.ones(len(terms), bool)
    is_first[1:] = (terms["x"][1:] != terms["x"][:-1]) | (terms["z"][1:] != terms["z"][:-1])
    sums = terms[is_first]
    sums["c"] = np.add.reduceat(terms["c"], np.flatnonzero(is_first))
    return sums


class Rotation:
    """exp(-i angle G / 2), where G is the string with these masks."""

    def __init__(self, x, z, angle):
        self.x, self.z, self.angle = np.uint64(x), np.uint64(z), angle
        self.shifts = np.array([(x, z, 0)], TERM)  # by which it can change a term's masks

    def apply(self, terms, heisenberg):
        angle = -self.angle if heisenberg else self.angle
        anticommutes = count(terms["x"] & self.z ^ terms["z"] & self.x) % 2 == 1
        kept, new = terms.copy(), terms[anticommutes]
        kept["c"][anticommutes] *= np.cos(angle)
        x, z = new["x"], new["z"]
        turns = 2 * count(z & self.x) + count(x & z) + count(self.x & self.z)
        x ^= self.x
        z ^= self.z
        new["c"] *= 1j * np.sin(angle) * POWERS_OF_I[(turns - count(x & z)) % 4]
        return np.concatenate([kept, new])


class Unitary:
    """Any gate on one or two qubits. The first qubit is the matrix's most significant."""

    def __init__(self, qubits, matrix):
        self.qubits, self.matrix = tuple(qubits), np.asarray(matrix)
        digits = list(np.ndindex((4,) * len(self.qubits)))
        basis = np.array([reduce(np.kron, PAULIS[list(each)]) for each in digits])
        images = self.matrix @ basis @ self.matrix.conj().T
        self._transfer = np.einsum("tij,sji->st", basis, images).real / len(self.matrix)
        self._transfer[abs(self._transfer) < 1e-15] = 0  # so a Clifford gate splits no term
        strings = [(self._mask(each, 0), self._mask(each, 1), 0) for each in digits]
        self._strings = np.array(strings, TERM)
        self.shifts = self._strings[np.unique(np.bitwise_xor(*self._transfer.nonzero()))]

    def _mask(self, digits, bit):
        return sum((d >> bit & 1) << int(q) for d, q in zip(digits, self.qubits, strict=True))

    def apply(self, terms, heisenberg):
        before = np.zeros(len(terms), np.uint64)
        for qubit in map(int, self.qubits):
            before = before * 4 + (terms["x"] >> qubit & 1) + 2 * (terms["z"] >> qubit & 1)
        factors = (self._transfer.T if heisenberg else self._transfer)[before]
        rows, after = factors.nonzero()
        new, shifts = terms[rows], self._strings[before[rows].astype(int) ^ after]
        new["x"] ^= shifts["x"]
        new["z"] ^= shifts["z"]
        new["c"] *= factors[rows, after]
        return new


def keep_all(terms, group):
    return terms


def above(threshold):
    return lambda terms, group: terms[abs(terms["c"]) > threshold]


def weight_at_most(limit):
    return lambda terms, group: terms[count(terms["x"] | terms["z"]) <= limit]


def about_top(n):
    """Keeps the n largest of all ranks, and those within the same power of two of |c|^2."""

    def truncate(terms, group):
        exponents = (abs(terms["c"]) ** 2).view(np.int64) >> 52
        histogram = np.bincount(exponents, minlength=2048)
        group.all_reduce([histogram])
        larger = histogram.sum() - histogram.cumsum()
        return terms[larger[exponents] < n]

    return truncate


class ShardedSum:
    """Each rank owns the terms whose masks have its parities under some fixed random rows.

    That is linear, so a gate that changes masks by d moves terms from owner r to r ^ owner(d).
    Every method is a collective. After a failure, `scatter` starts afresh.
    """

    def __init__(self, group, seed=0, max_chunk_bytes=None, merge_before_sending=True):
        self.group, self.agreement = group, flodl_py.Agreement(group)
        self.max_chunk_bytes, self.merge_before_sending = max_chunk_bytes, merge_before_sending
        self.terms = np.empty(0, TERM)
        self.exchanges = 0
        self._seed = seed

    def scatter(self, terms):
        """Spread the lowest rank's `terms`. The other ranks' are ignored."""

        def draw_rows(resources):
            self._ranks = self.group.members
            if (size := len(self._ranks)).bit_count() != 1:
                raise flodl_py.ConfigError(f"The ranks must be a power of two, but are {size}.")
            shape = (size.bit_length() - 1, 2)
            self._rows = np.random.default_rng(self._seed).integers(2**64, size=shape, dtype="u8")

        def spread(resources):
            resources.callback(setattr, self, "terms", np.empty(0, TERM))
            own = np.array(terms if self.group.rank == self._ranks[0] else [], TERM)
            self.terms = merged(self._send(own, self.owners(own)))

        self.agreement.set_up(draw_rows, spread)

    def propagate(self, gates, heisenberg=False, truncate=keep_all):
        """O becomes U O U*, or U* O U in the Heisenberg picture. Step i is the ith gate applied."""
        ordered = reversed(gates) if heisenberg else gates
        self.agreement.run(partial(self._apply, gate, heisenberg, truncate) for gate in ordered)

    def gather(self):
        """The whole sum on the lowest rank, and None on the others."""
        (terms,) = self.agreement.run([lambda: self._send(self.terms, np.zeros(len(self.terms)))])
        return merged(terms) if self.group.rank == self._ranks[0] else None

    def owners(self, terms):
        owners = np.zeros(len(terms), int)
        for x, z in self._rows:
            owners = 2 * owners + count(terms["x"] & x ^ terms["z"] & z) % 2
        return owners

    def _apply(self, gate, heisenberg, truncate):
        terms = gate.apply(self.terms, heisenberg)
        if self.owners(gate.shifts).any():  # every rank knows this from the gate alone
            # A term that is small here may be large in the full sum, so none is dropped yet.
            terms = merged(terms) if self.merge_before_sending else terms
            terms = self._send(terms, self.owners(terms))
            self.exchanges += 1
        self.terms = truncate(merged(terms), self.group)

    def _send(self, terms, owners):
        rows = {
            rank: terms[owners == owner].view(np.uint64).reshape(-1, 4)
            for owner, rank in enumerate(self._ranks)
        }
        received = self.group.exchange(rows, self.max_chunk_bytes)
        return np.concatenate(list(received.values())).reshape(-1).view(TERM)
