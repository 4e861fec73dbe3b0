import math

import ml_dtypes
import numpy as np
import pytest

from flodl_py.placement import (
    Binding,
    Checkpoint,
    Indices,
    Omit,
    PlacementError,
    Range,
    Recipe,
    Shard,
    load_bindings,
)

Q = np.arange(24, dtype=np.float32).reshape(4, 6)
K = 100 + Q
V = 200 + Q[:2]
q = Recipe.source("q")


@pytest.fixture
def checkpoint(save):
    return Checkpoint(save({"q": Q, "k": K, "v": V, "half": Q.astype("f2"), "none": Q[:0]}))


def run(checkpoint, recipe):
    return load_bindings(checkpoint, [Binding("out", recipe)])["out"]


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (q, Q),
        (q.select(Indices(1, [5, 1, 3])).select(Range(1, 1, 3)), Q[:, [1, 3]]),
        (Recipe.concatenate(["q", "none", "v"]).select(Indices(0, [5, 4, 0])), [*V[::-1], Q[0]]),
        (Recipe.concatenate(["q", "k"], 1).select(Range(1, 5, 7)), np.hstack([Q, K])[:, 5:7]),
        (Recipe.stack(["q", "k"], 2).select(Shard(0, 1, 2)), np.stack([Q, K], 2)[2:]),
        (Recipe.stack(["q", "k"]).select(Indices(0, [1])), K[None]),
        (q.transpose([1, 0]).select(Shard(0, 0, 2)), Q.T[:3]),
        (q.reshape([2, 2, 6]).select(Range(1, 1, 2)), Q.reshape(2, 2, 6)[:, 1:]),
        (q.reshape([24]).select(Shard(0, 1, 2)), Q.ravel()[12:]),
        (q.reshape([4, 2, 3]).select(Indices(2, [2, 0])), Q.reshape(4, 2, 3)[..., [2, 0]]),
        (
            Recipe.source("none").reshape([0, 3, 2]).select(Range(1, 0, 2)),
            np.zeros((0, 2, 2), "f4"),
        ),
        (q.cast(ml_dtypes.bfloat16).select(Shard(1, 1, 3)), Q[:, 2:4].astype(ml_dtypes.bfloat16)),
    ],
)
def test_a_recipe_is_inferred_unread_and_reads_only_its_result(checkpoint, reads, recipe, expected):
    expected = np.asarray(expected)
    info = recipe.infer(checkpoint)
    assert (info.shape, info.dtype, info.nbytes) == (
        expected.shape,
        expected.dtype,
        expected.nbytes,
    )
    assert reads == []
    np.testing.assert_array_equal(run(checkpoint, recipe), expected, strict=True)
    assert sum(nbytes for _, nbytes in reads) == expected.size * Q.itemsize


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Recipe.source("absent"), "tensor 'absent' is not in the checkpoint"),
        (lambda: Recipe.source(3), "a tensor's name"),
        (lambda: Recipe.concatenate([]), "one or more"),
        (lambda: Recipe.concatenate("qk"), "one or more"),
        (lambda: Recipe.concatenate(["q", "v"], 1), "must agree"),
        (lambda: Recipe.concatenate(["q", "half"]), "must agree"),
        (lambda: Recipe.concatenate(["q"], 2), "no axis 2"),
        (lambda: Recipe.stack(["q", "v"]), "must agree"),
        (lambda: Recipe.stack(["q"], 3), "on axis 3"),
        (lambda: q.transpose([0, 0]), "not an order"),
        (lambda: q.reshape([5, 5]), "sizes differ"),
        (lambda: q.reshape([-1]), "0 or more"),
        (lambda: q.cast("text"), "cannot cast"),
        (lambda: q.cast(str), "cannot cast"),
        (lambda: q.select(Omit()), "expected a Shard"),
        (lambda: q.select(Range(0, 0, 5)), "runs past"),
        (lambda: q.reshape([6, 4]).select(Range(1, 0, 2)), "select before reshaping"),
        (lambda: q.reshape([24]).select(Range(0, 3, 9)), "select before reshaping"),
    ],
)
def test_a_bad_recipe_is_refused(checkpoint, build, message):
    with pytest.raises(PlacementError, match=message):
        build().infer(checkpoint)


def random_step(rng, recipe, array):
    axis = int(rng.integers(array.ndim))
    length = array.shape[axis]
    start, end = sorted(rng.choice(length + 1, 2, replace=False).tolist())
    match rng.integers(6):
        case 0:
            return recipe.select(Range(axis, start, end)), array.take(range(start, end), axis)
        case 1:
            indices = rng.permutation(length)[start:end]
            return recipe.select(Indices(axis, indices)), array.take(indices, axis)
        case 2:
            tail = recipe.select(Range(axis, 0, length))
            return Recipe.concatenate([recipe, tail], axis), np.concatenate([array, array], axis)
        case 3:
            return Recipe.stack([recipe, recipe], axis), np.stack([array, array], axis)
        case 4:
            axes = rng.permutation(array.ndim)
            return recipe.transpose(axes), array.transpose(axes)
    first = math.gcd(array.size, int(rng.integers(1, 13)))
    second = math.gcd(array.size // first, int(rng.integers(1, 7)))
    shape = (first, second, array.size // first // second)
    return recipe.reshape(shape), array.reshape(shape)


@pytest.mark.parametrize("seed", range(4))
def test_random_recipes_match_numpy_and_read_no_more_than_they_return(checkpoint, reads, seed):
    rng = np.random.default_rng(seed)
    refused = 0
    for _ in range(150):
        recipe, expected = Recipe.concatenate(["q", "k"]), np.concatenate([Q, K])
        for _ in range(rng.integers(1, 6)):
            recipe, expected = random_step(rng, recipe, expected)
        reads.clear()
        try:
            result = run(checkpoint, recipe)
        except PlacementError as error:
            assert "select before reshaping" in str(error)
            refused += 1
            continue
        np.testing.assert_array_equal(result, expected, strict=True)
        assert result.flags.c_contiguous
        assert sum(nbytes for _, nbytes in reads) == expected.nbytes
    assert refused < 30
