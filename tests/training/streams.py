"""Streams of each kind. Every one yields the numbers of its samples."""

import itertools
import random

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info


def own_part(rows):
    info = get_worker_info()
    return rows[info.id :: info.num_workers] if info else rows


class Plain(IterableDataset):
    def __init__(self, rows):
        self.rows = rows
        self.reads = []

    def __iter__(self):
        for row in own_part(self.rows):
            self.reads.append(row)
            yield row


class Stateful(Plain):
    """As in torchdata's tutorial, it keeps its own place, and goes back to the start at its end."""

    at = 0

    def __iter__(self):
        for row in own_part(self.rows)[self.at :]:
            self.at += 1
            self.reads.append(row)
            yield row
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class _Iterator:
    def __init__(self, dataset):
        self.rows, self.reads, self.at = own_part(dataset.rows), dataset.reads, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.rows):
            raise StopIteration
        self.at += 1
        self.reads.append(self.rows[self.at - 1])
        return self.reads[-1]

    state_dict, load_state_dict = Stateful.state_dict, Stateful.load_state_dict


class WithStatefulIterator(Plain):
    def __iter__(self):
        return _Iterator(self)


class WithLargeState(Stateful):
    def state_dict(self):
        return {"at": self.at, "random": random.Random(self.at).getstate()}


class Sharded(IterableDataset):
    def __init__(self, shards, kind=Plain):
        self.shards, self.kind = shards, kind
        self.num_shards = len(shards)

    def __iter__(self):
        return itertools.chain(*own_part(self.shards))

    def shard(self, num_shards, index):
        return self.kind(list(itertools.chain(*self.shards[index::num_shards])))


def cut(sizes):
    ends = [0, *itertools.accumulate(sizes)]
    return [list(range(start, stop)) for start, stop in itertools.pairwise(ends)]


def _rows_of(shards):
    for shard in shards:
        yield from ({"row": row} for row in shard)


def hugging_face(shards):
    import datasets

    return datasets.IterableDataset.from_generator(_rows_of, gen_kwargs={"shards": shards})


def numbers(samples):
    """A collate function."""
    return [sample["row"] if isinstance(sample, dict) else sample for sample in samples]


def array(samples):
    """Not a tensor, whose handing over makes a data worker complain if its rank is killed."""
    return np.array(numbers(samples))
