"""Turns weights of any size into factors that f32 can multiply and sum."""

import math
from collections.abc import Collection, Mapping


def scale_weights(
    weights: Mapping[int, float], premultiplied: Collection[int], *, headroom: bool
) -> tuple[dict[int, float], float]:
    """Each rank's factor, and the divisor of the sum. At least one weight must be positive.

    The largest factor is about 1, so that small values do not underflow. With `headroom` the
    factors add up to at most a half, so that no sum can overflow.
    """
    top = max(weights.values())
    if not premultiplied and min(weights.values()) == top:
        weights, top = dict.fromkeys(weights, 1.0), 1.0  # saves a multiplication of each element
    mantissa, exponent = math.frexp(top)
    if mantissa == 0.5:
        exponent -= 1
    if premultiplied:
        exponent = max(exponent, 0)  # their values carry the weight, and must not be scaled up
    if headroom:
        exponent += len(weights).bit_length() + 1
    # Powers of two, so that scaling rounds nothing.
    scaled = {rank: math.ldexp(weight, -exponent) for rank, weight in weights.items()}
    divisor = math.fsum(scaled.values())
    scaled.update(dict.fromkeys(premultiplied, math.ldexp(1.0, -exponent)))
    return scaled, divisor
