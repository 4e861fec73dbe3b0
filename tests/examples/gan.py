"""A GAN with two optimizers and a moving average, which learns a shifted, stretched Gaussian."""

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.optim import swa_utils
from torch.utils.data import DataLoader

import flodl_py

EPOCHS = 20


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64),
        nn.LeakyReLU(),
        nn.Linear(64, 64),
        nn.LeakyReLU(),
        nn.Linear(64, outputs),
    )


def distance(samples, real):
    """Sliced Wasserstein."""
    angles = torch.linspace(0, torch.pi, 16)
    ours, theirs = (
        (x @ torch.stack([angles.cos(), angles.sin()])).sort(0)[0] for x in (samples, real)
    )
    return (ours - theirs).abs().mean().item()


torch.manual_seed(0)
data = torch.randn(12800, 2) @ torch.tensor([[1.5, 0.5], [0.0, 0.5]]) + torch.tensor([2.0, -1.0])
fixed_noise = torch.randn(len(data), 4)
generator, critic = network(4, 2), network(2, 1)
average = swa_utils.AveragedModel(generator, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99))
optimizers = [torch.optim.Adam(x.parameters(), 2e-3, (0.0, 0.99)) for x in (generator, critic)]
schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(x, EPOCHS) for x in optimizers]
run = flodl_py.join(
    {"generator": generator, "critic": critic},
    optimizers,
    DataLoader(data, 128, shuffle=True),
    schedulers,
    policy="auto",
    extra_state={"average": average},
)
for _ in run.epochs(EPOCHS):
    for real in run.loader:
        fake = generator(torch.randn(len(real), 4))
        optimizers[1].zero_grad()
        score = critic(real)
        (
            softplus(-score) + 0.01 * score.square() + softplus(critic(fake.detach()))
        ).mean().backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        softplus(-critic(fake)).mean().backward()
        optimizers[0].step()
        average.update_parameters(generator)
    for scheduler in schedulers:
        scheduler.step()
print(f"final loss {distance(average(fixed_noise), data):.4f}")
