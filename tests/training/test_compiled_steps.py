import random

import pytest
import torch

from flodl_py._localsgd.gains import UNSCALED, InnerScale
from flodl_py._training.compiled_steps import note_compiled, steadied


def adam():
    return torch.optim.Adam([torch.zeros(1)])


def test_a_scale_that_swings_with_a_ranks_speed_stays_within_torchs_eight_compilations():
    optimizer, draw, used = adam(), random.Random(0), {UNSCALED}
    note_compiled(optimizer)
    for _ in range(1000):
        crowd = draw.uniform(1.5, 4)
        used.add(scale := steadied(optimizer, InnerScale(momentum_power=crowd)))
        assert scale.momentum_power == pytest.approx(crowd, rel=0.25)
    assert len(used) <= 8
    assert steadied(optimizer, UNSCALED) == UNSCALED


def test_a_step_that_is_not_compiled_gets_the_very_scale():
    assert steadied(adam(), InnerScale(1.01)) == InnerScale(1.01)
