"""An ordinary DDP script, which knows nothing of flodl-py: `ddp_script.py BACKEND FOLDER`."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

backend, folder = sys.argv[1:]
dist.init_process_group(backend)
torch.manual_seed(0)
data = TensorDataset(torch.randn(256, 32), torch.randint(10, [256]))
loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data), num_workers=1)
torch.manual_seed(dist.get_rank())
layers = [nn.Linear(32, 512), nn.BatchNorm1d(512), nn.Tanh(), nn.Linear(512, 768), nn.Tanh()]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(768, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
torch.save(model.module.state_dict(), f"{folder}/{backend}-{dist.get_rank()}.pt")
dist.destroy_process_group()
