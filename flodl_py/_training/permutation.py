"""Random orders that are computed place by place, and so take no memory."""

import numpy as np

from flodl_py._reduce.dtypes import Array

_ROUNDS = 6


def scrambled(values: Array, key: Array | np.uint64) -> Array:
    """64 random bits for each value, by the finaliser of SplitMix64."""
    x = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def shuffled(places: Array, population: int, key: np.uint64) -> Array:
    """Places from `population` on belong to further passes, each in an order of its own.

    A Feistel network permutes the next power of 4, and is applied again to what lands outside.
    """
    half = np.uint64(-(-(population - 1).bit_length() // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    passes, values = np.divmod(places.astype(np.uint64), np.uint64(population))
    keys, outside = scrambled(passes, key), np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for number in range(_ROUNDS):
            left, right = right, left ^ (scrambled(right, keys[outside] + np.uint64(number)) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= population]
    return np.asarray(values, np.int64)
