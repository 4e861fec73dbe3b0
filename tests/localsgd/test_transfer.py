"""A snapshot's way from a donor to its receivers, with their rounds played in this process."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_py._localsgd import transfer
from flodl_py._localsgd.actions import OpenSpool
from flodl_py._localsgd.lazy_array import LazyArray, whole
from flodl_py._localsgd.procedure import Done, Return, resume
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.sampling import Sampling
from flodl_py._localsgd.snapshot import Header, TrainingSnapshot
from flodl_py._localsgd.spec import RunSpec
from flodl_py._localsgd.spool import MemorySpool
from flodl_py._protocol.records import Outcome
from flodl_py._reduce.dtypes import BY_NAME

OPENING_ROUNDS = 3  # two for the contents, and one for what is asked for
SPEC = RunSpec("run", {}, Sampling("sequential", 1), "", "", {})
HEADER = Header(SPEC, ReplicatedState.initial("lineage", 0, 1, ()), None, None, None, None)


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer, "FIRST_PIECE_BYTES", 16)
        patch.setattr(transfer, "PIECE_BYTES", 64)
        yield


class Receiver:
    def __init__(self, held=None, wanted=None):
        self.held, self.wanted, self.download = held or {}, wanted, transfer.Download()
        self.arrays = None

    async def receive(self):
        contents = await transfer.hear_contents(itself, 0)
        wanted = list(contents.entries) if self.wanted is None else self.wanted
        self.arrays, _ = await transfer.receive(
            itself, 0, contents, self.held, wanted, self.download
        )


def itself(round_):
    return round_


def next_round(procedure, answer):
    while isinstance(action := resume(procedure, Done(answer)), OpenSpool):
        answer = MemorySpool()
    return action


def send(arrays, *receivers, breaks_after=None):
    """Returns the bytes of each round that carried arrays. It may break after so many of those."""
    contents = transfer.Contents.of(TrainingSnapshot(HEADER, arrays))
    procedures = [transfer.send(itself, 0, contents, arrays), *(r.receive() for r in receivers)]
    sizes, outcome = [], None
    with contextlib.ExitStack() as stack:
        for procedure in procedures:
            stack.callback(procedure.close)
        while True:
            rounds = [next_round(procedure, outcome) for procedure in procedures]
            if any(isinstance(each, Return) for each in rounds):
                assert all(isinstance(each, Return) for each in rounds)
                break
            if len(sizes) - OPENING_ROUNDS == breaks_after:
                break
            donors, *others = offers = [each.arrays[0] for each in rounds]
            assert len({(r.op, r.arrays[0].dtype, r.arrays[0].shape) for r in rounds}) == 1
            result = np.max(offers, axis=0) if rounds[0].op == "max" else donors
            for offer in offers if rounds[0].op == "max" else others:
                offer[:] = result
            sizes.append(result.nbytes)
            outcome = Outcome("run", 0, len(sizes), members=(), ranks=tuple(range(len(rounds))))
    return sizes[OPENING_ROUNDS:]


def noise(nbytes, seed):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def assert_same(received, sent):
    def described(arrays):
        return {n: (x.dtype, x.shape, whole(x).tobytes()) for n, x in arrays.items()}

    assert described(received) == described(sent)


def test_arrays_of_every_kind_arrive_as_they_were():
    values = np.arange(60, dtype=np.float32)
    arrays = {
        "scalar": np.array(3, np.int64),
        "empty": np.zeros((0, 4), np.float32),
        "strided": values.reshape(6, 10).T,
        "narrow": values.astype(BY_NAME["bfloat16"]),
        "flags": values > 30,
        "lazy": LazyArray(values.dtype, (5, 12), lambda: np.split(-values, [7, 7, 41])),
    }
    send(arrays, receiver := Receiver())
    assert_same(receiver.arrays, arrays)


def test_the_pieces_grow_to_a_limit():
    assert send({"a": noise(250, 0)}, Receiver()) == [16, 32, 64, 64, 64, 10]


def test_nothing_is_sent_that_is_held_unwanted_or_equal_to_another():
    arrays = {name: noise(100, seed) for seed, name in enumerate(("held", "stale", "unwanted"))}
    arrays["twin"] = arrays["stale"].copy()
    held = {"held": arrays["held"].copy(), "stale": noise(100, 9)}
    receiver = Receiver(held, ["held", "stale", "twin"])
    assert sum(send(arrays, receiver)) == 100
    assert_same(receiver.arrays, {name: arrays[name] for name in receiver.wanted})


def test_the_same_bytes_in_another_shape_are_not_held():
    arrays = {"a": noise(24, 0).reshape(4, 6)}
    send(arrays, receiver := Receiver({"a": arrays["a"].reshape(6, 4)}))
    assert_same(receiver.arrays, arrays)


@pytest.mark.parametrize("rounds", range(7))
def test_after_a_break_no_byte_comes_twice(rounds):
    arrays, receiver = {"a": noise(100, 0), "b": noise(7, 1), "c": noise(200, 2)}, Receiver()
    before = send(arrays, receiver, breaks_after=rounds)
    assert receiver.arrays is None
    assert sum(before + send(arrays, receiver)) == 307
    assert_same(receiver.arrays, arrays)


def test_a_later_snapshot_sends_what_has_changed_and_what_broke_off():
    first, receiver = {"frozen": noise(100, 0), "trained": noise(100, 1)}, Receiver()
    assert sum(send(first, receiver, breaks_after=3)) == 112
    later = first | {"trained": noise(100, 2)}
    assert sum(send(later, receiver)) == 100
    assert_same(receiver.arrays, later)


@given(
    sizes=st.lists(st.integers(0, 150), min_size=1, max_size=5),
    attempts=st.lists(
        st.tuples(st.sets(st.integers(0, 4)), st.sets(st.integers(0, 2)), st.integers(0, 6)),
        max_size=5,
    ),
)
def test_receivers_that_broke_off_at_different_places_all_get_the_last_snapshot(sizes, attempts):
    receivers, seeds = [Receiver() for _ in range(3)], itertools.count()
    arrays = {str(index): noise(size, next(seeds)) for index, size in enumerate(sizes)}
    for changed, present, rounds in attempts:
        send(arrays, *(receivers[index] for index in present), breaks_after=rounds)
        arrays |= {str(i): noise(sizes[i], next(seeds)) for i in changed if i < len(sizes)}
    send(arrays, *receivers)
    for receiver in receivers:
        assert_same(receiver.arrays, arrays)
