import torch

from flodl_py._training.instances import instances_of


def test_it_finds_the_instances_of_every_subclass():
    class Own(torch.optim.AdamW):
        pass

    optimizers = [kind([torch.ones(1)], 0.1) for kind in (torch.optim.SGD, Own)]
    assert set(optimizers) <= set(instances_of(torch.optim.Optimizer))
    assert instances_of(Own) == optimizers[1:]
