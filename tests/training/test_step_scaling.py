import pytest
import torch
from torch import nn, optim

from flodl_py._localsgd.gains import InnerScale
from flodl_py._training.step_scaling import StepScaling

SCALE = InnerScale(0.5, 2, decay=0.25, momentum_power=2, variance_power=3, sgd_momentum_power=2)


def weights_after(make, scale=None):
    weight = nn.Parameter(torch.tensor([1.0, -2.0]))
    optimizer, scaling = make([weight]), StepScaling()
    own = str(optimizer.param_groups[0] | {"params": None})

    def check(*_):
        assert str(optimizer.param_groups[0] | {"params": None}) == own

    def closure():
        check()
        optimizer.zero_grad()
        weight.pow(3).sum().backward()

    if scale:
        optimizer.register_step_pre_hook(lambda _, *arguments: scaling.begin(arguments, scale))
        optimizer.register_step_post_hook(check)  # where a script may step its scheduler
    for _ in range(5):
        optimizer.step(closure)
    return weight.detach()


@pytest.mark.parametrize(
    ("scripts", "meant"),
    [
        (lambda w: optim.SGD(w, 0.02), lambda w: optim.SGD(w, 0.01)),
        (lambda w: optim.SGD(w, torch.tensor(0.02)), lambda w: optim.SGD(w, 0.01)),
        # The rate over one less the momentum is what is halved.
        (lambda w: optim.SGD(w, 0.02, 0.5), lambda w: optim.SGD(w, 0.015, 0.25)),
        (
            lambda w: optim.AdamW(w, 0.1, (0.8, 0.9), weight_decay=0.4),
            lambda w: optim.AdamW(w, 0.2, (0.64, 0.729), weight_decay=0.1),
        ),
        (
            lambda w: optim.Adam(w, 0.1, (0.8, 0.9), weight_decay=0.4),
            lambda w: optim.Adam(w, 0.2, (0.64, 0.729), weight_decay=0.4),
        ),
        (lambda w: optim.Adagrad(w, 0.1), lambda w: optim.Adagrad(w, 0.2)),
    ],
)
def test_a_step_is_scaled_and_its_closure_and_hooks_see_the_scripts_own_settings(scripts, meant):
    torch.testing.assert_close(weights_after(scripts, SCALE), weights_after(meant))
