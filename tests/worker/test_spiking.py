import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_py import ConfigError

seeded = settings(derandomize=True, deadline=None, max_examples=50)
seeds = st.integers(0, 2**32 - 1)


def stdp_reference(weights, pre, post, pre_traces, post_traces, dt_ms):
    decay = math.exp(-dt_ms / 20)
    a, b = decay * pre_traces.astype(float) + pre, decay * post_traces.astype(float) + post
    return np.clip(weights + 0.01 * np.outer(post, a) - 0.012 * np.outer(b, pre), 0, 2), a, b


def draw(seed, index):
    state = seed ^ index
    for _ in range(2):
        state = (1664525 * state + 1013904223) % 2**32
    return (state >> 8) / 2**24


def stdp_arguments(**changes):
    return {
        "weights": torch.ones(2, 3),
        "pre_spikes": torch.ones(3),
        "post_spikes": torch.ones(2),
        "pre_traces": torch.ones(3),
        "post_traces": torch.ones(2),
        "dt_ms": 1.0,
    } | changes


@pytest.mark.usefixtures("tiling")
class TestAgainstReference:
    @seeded
    @given(n_post=st.integers(0, 20), n_pre=st.integers(0, 20), dt=st.floats(0, 1e4), seed=seeds)
    def test_stdp(self, acc, n_post, n_pre, dt, seed):
        rng = np.random.default_rng(seed)
        weights = rng.uniform(-0.2, 2.2, (n_post, n_pre)).astype(np.float32)
        spikes = [rng.integers(0, 2, n).astype(np.float32) for n in (n_pre, n_post)]
        traces = [rng.uniform(0, 5, n).astype(np.float32) for n in (n_pre, n_post)]
        expected = stdp_reference(weights, *spikes, *traces, dt)
        tensors = [torch.tensor(array, device=acc.device) for array in (weights, *spikes, *traces)]
        acc.stdp_update(*tensors, dt)
        for actual, wanted in zip((tensors[0], *tensors[3:]), expected, strict=True):
            np.testing.assert_allclose(actual.cpu(), wanted, atol=1e-6)

    @seeded
    @given(stimuli=st.lists(st.floats(0, 1, width=32) | st.floats(width=32)), seed=seeds)
    def test_poisson(self, acc, stimuli, seed):
        expected = [
            math.isnan(x) or draw(seed, i) < min(max(x, 0), 1) for i, x in enumerate(stimuli)
        ]
        assert acc.poisson_encode(torch.tensor(stimuli), seed).tolist() == expected

    @seeded
    @given(seed=seeds)
    def test_poisson_draws_are_exact_and_the_comparison_is_strict(self, acc, seed):
        draws = torch.tensor([draw(seed, i) for i in range(60)]).view(6, 10)
        assert not acc.poisson_encode(draws, seed).any()
        assert acc.poisson_encode(draws + 2**-24, seed).all()


def test_stdp_known_answer(acc):
    weights, pre_traces, post_traces = torch.ones(2, 2), torch.ones(2), torch.ones(2)
    spikes = torch.tensor([1.0, 0.0])
    acc.stdp_update(weights, spikes, spikes, pre_traces, post_traces, 20)
    np.testing.assert_allclose(weights, [[0.99726424, 1.00367879], [0.99558545, 1]], atol=2e-7)
    np.testing.assert_allclose([pre_traces, post_traces], [[1.36787944, 0.36787944]] * 2, 1e-6)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_stdp_updates_the_traces_of_the_side_that_is_not_empty(acc, shape):
    post, pre = (torch.ones(n) for n in shape)
    post_traces, pre_traces = post.clone(), pre.clone()
    acc.stdp_update(torch.ones(shape), pre, post, pre_traces, post_traces, 0)
    assert pre_traces.tolist() + post_traces.tolist() == [2.0] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"dt_ms": dt}, "dt_ms") for dt in (-1, math.nan, math.inf, "1", None)),
        ({"weights": torch.ones(6)}, r"weights must have shape \[n_post, n_pre\]"),
        ({"weights": torch.ones(2, 3).double()}, "weights must be float32"),
        ({"pre_spikes": torch.ones(2)}, r"pre_spikes must have shape \[3\], got \[2\]"),
        ({"post_spikes": torch.ones(3)}, "post_spikes"),
        ({"pre_traces": torch.ones(2)}, "pre_traces"),
        ({"post_traces": torch.ones(1)}, "post_traces"),
    ],
)
def test_stdp_refuses_bad_arguments_and_changes_nothing(acc, changes, message):
    arguments = stdp_arguments(**changes)
    with pytest.raises(ConfigError, match=message):
        acc.stdp_update(**arguments)
    assert all((arguments[name] == 1).all() for name in ("weights", "pre_traces", "post_traces"))


def test_stdp_takes_encoded_spikes_and_updates_a_parameter(acc):
    weights, plain = torch.nn.Parameter(torch.ones(2, 3)), stdp_arguments()
    spikes = acc.poisson_encode(torch.ones(3), 0, non_blocking=True)
    acc.stdp_update(**stdp_arguments(weights=weights, pre_spikes=spikes))
    acc.stdp_update(**plain)
    assert torch.equal(weights, plain["weights"]) and (weights != 1).all()


def test_poisson_known_draws(acc):
    draws = torch.tensor([0.088125, 0.178829, 0.906717, 0.997421])
    assert acc.poisson_encode(draws + 1e-6, 42).tolist() == [1] * 4
    assert acc.poisson_encode(draws - 1e-6, 42).tolist() == [0] * 4


def test_poisson_fires_at_the_given_rate(acc):
    spikes = acc.poisson_encode(torch.full((100_000,), 0.3), 7)
    assert spikes.float().mean().item() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, True, None])
def test_poisson_refuses_a_seed_that_is_not_32_bits(acc, seed):
    with pytest.raises(ConfigError, match="seed"):
        acc.poisson_encode(torch.ones(1), seed)


def test_poisson_refuses_more_elements_than_it_has_draws(acc):
    with pytest.raises(ConfigError, match="draws repeat"):
        acc.poisson_encode(torch.ones(1).expand(2**32 + 1), 0)
