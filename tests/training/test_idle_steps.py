import pytest
import torch

import flodl_py


@pytest.mark.parametrize("is_replayed", [True, False])
def test_a_backward_into_gradients_that_join_has_dropped_is_an_error(world, capsys, is_replayed):
    """As a CUDA graph's is."""
    world(1)
    model, x = torch.nn.Linear(4, 1, bias=False), torch.ones(4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(x).backward()
    captured = model.weight.grad
    for _ in flodl_py.join(model, optimizer).steps(10):
        captured.copy_(x) if is_replayed else model(x).backward()
        optimizer.step()
    assert capsys.readouterr().err.count("nothing is being trained") == is_replayed
