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


@pytest.mark.parametrize("accumulation", [1, 3, 64])
@pytest.mark.parametrize("is_replayed", [True, False])
def test_a_step_that_fires_no_hook_is_an_error(world, capsys, is_replayed, accumulation):
    """As one in a CUDA graph, which does not move the weights' versions either."""
    world(1)
    model = torch.nn.Sequential(torch.nn.Embedding(500, 4, max_norm=0.1), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(range(2 * accumulation + 8))
    run = flodl_py.join(model, optimizer, loader)
    for _ in run.epochs(1):
        for number, rows in enumerate(run.loader, 1):
            model(rows).sum().backward()  # which writes to the embedding
            if number == 2:
                model.load_state_dict({name: x / 2 for name, x in model.state_dict().items()})
            if number % accumulation == 0 and not is_replayed:
                optimizer.step()
            elif number % accumulation == 0:
                for weight in model.parameters():
                    weight.data -= 0.1 * weight.grad
    assert capsys.readouterr().err.count("with no optimizer.step()") == is_replayed
