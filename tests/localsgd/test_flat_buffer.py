"""Many tensors as one vector, and its cuts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_py._localsgd import flat_buffer
from flodl_py._localsgd.anchors import survey
from flodl_py._localsgd.flat_buffer import FRAGMENT_VALUES, FlatBuffer, fragment_count, same_bits
from flodl_py._reduce.wires import GROUP
from tests.localsgd.kit import Rank, tensors

SHAPES = st.lists(st.lists(st.integers(0, 40), max_size=3).map(tuple), min_size=1, max_size=6)
COUNTS = st.sampled_from((1, 2, 8, 32))


@given(SHAPES, COUNTS, st.booleans())
def test_the_fragments_hold_every_value_once_at_its_place(shapes, count, pads):
    flat = FlatBuffer("trained", items := tensors(*shapes), pads=pads)
    expected, found = np.zeros(flat.size), np.zeros(flat.size)
    for item, start in zip(items, flat.starts, strict=True):
        expected[start : start + item.size] = item.values.reshape(-1)
    fragments = flat.fragments(count)
    for fragment in fragments:
        for item, rows, start in fragment.pieces:
            values = item.values[rows or ...].reshape(-1)
            found[fragment.span][start : start + len(values)] += values
    assert np.array_equal(found, expected)
    assert [0, *(x.span.stop for x in fragments)] == [*(x.span.start for x in fragments), flat.size]


@given(SHAPES, COUNTS, st.booleans())
def test_a_finer_cut_keeps_the_places_of_a_coarser_one(shapes, count, pads):
    flat = FlatBuffer("trained", tensors(*shapes), pads=pads)
    starts = [fragment.span.start for fragment in flat.fragments(32)]
    assert [fragment.span.start for fragment in flat.fragments(count)] == starts[:: 32 // count]


def test_on_a_lossy_wire_no_group_holds_two_tensors_or_is_cut():
    flat = FlatBuffer("trained", tensors((3,), (500, 24), (), (129,)), pads=True)
    starts = [*flat.starts, *(fragment.span.start for fragment in flat.fragments(8))]
    assert not any(start % GROUP for start in starts)


def test_many_small_tensors_are_not_padded_to_many_times_their_size():
    assert FlatBuffer("trained", tensors(*[(4,)] * 1000), pads=True).size == 4000


def test_one_large_tensor_is_cut_into_equal_fragments():
    flat = FlatBuffer("trained", tensors((800, 10)), pads=False)
    assert [fragment.size for fragment in flat.fragments(8)] == [1000] * 8


@pytest.mark.parametrize(
    ("values", "least", "count"),
    [
        (0, 1, 1),
        (FRAGMENT_VALUES, 1, 1),
        (FRAGMENT_VALUES + 1, 1, 2),
        (5 * FRAGMENT_VALUES, 4, 8),
        (10, 4, 4),
    ],
)
def test_a_model_takes_a_power_of_two_of_rounds(values, least, count):
    assert fragment_count(values, least) == count


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_bits_tell_zeros_apart_and_nan_from_nothing(dtype):
    one, other = np.array([0.0, np.nan, 1, 1], dtype), np.array([-0.0, np.nan, 1, 2], dtype)
    assert same_bits(one, other).tolist() == [False, True, True, False]


def test_a_digest_that_follows_one_span_is_that_of_the_whole(monkeypatch):
    monkeypatch.setattr(flat_buffer, "_HASHED_VALUES", 16)
    (flat,) = Rank(tensors((100,))).weights.anchors.flats()
    before = flat.digest
    flat.anchor[15:33] += 1
    flat.rehash(slice(15, 33))
    followed = flat.digest
    survey(flat)
    assert before != followed == flat.digest


@given(SHAPES, st.sets(st.integers(0, 5)), st.sampled_from((0, -1, slice(None))), st.booleans())
def test_the_tensors_that_have_changed_are_named(shapes, indices, where, lossy):
    rank = Rank(items := tensors(*shapes), lossy=lossy)
    changed = [item for index, item in enumerate(items) if index in indices and item.size]
    for item in changed:
        item.values.reshape(-1)[where] += 1
    assert set(rank.weights.anchors.changed()) == set(changed)
