"""Trains with data workers that are not forked, as is the default from Python 3.14 on."""

import multiprocessing

import torch
from torch.utils.data import DataLoader, IterableDataset

import flodl_py
from tests.training.kit import fit, mlp, regression


class Stream(IterableDataset):
    def __iter__(self):
        return iter(regression(32))


if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["tests.training.kit"])
    for dataset in (regression(32), Stream()):
        model, seen = mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = flodl_py.join(model, optimizer, DataLoader(dataset, 4, num_workers=1))
        for _ in run.epochs(2):
            for batch in run.loader:
                fit(model, optimizer, batch)
                seen += batch[2].tolist()
        print("each sample twice:", sorted(seen) == sorted(2 * list(range(32))))
