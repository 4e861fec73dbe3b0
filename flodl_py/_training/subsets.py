"""Which samples a dataset has picked out of others, which ranks must agree on."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset

from flodl_py._training.order import whole_numbers


def digest_of_subsets(dataset: object) -> int:
    """It loads no sample."""
    state = xxhash.xxh3_64()
    for indices in _picks(dataset, set()):
        if isinstance(indices, range):
            state.update(msgspec.msgpack.encode([indices.start, indices.stop, indices.step]))
        elif (array := whole_numbers(indices)) is not None:
            state.update(array.data)
    return state.intdigest()


def _picks(dataset: Any, seen: set[int]) -> Iterator[Any]:
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    fields = getattr(dataset, "__dict__", {})
    if isinstance(dataset, Subset):
        yield dataset.indices
    elif _is_hugging_faces(dataset) and fields.get("_indices") is not None:
        yield np.asarray(fields["_indices"].column(0))  # after a shuffle, a select or a split
    inner = list(fields.values())
    if isinstance(dataset, ConcatDataset | StackDataset):
        parts = dataset.datasets
        inner += parts.values() if isinstance(parts, dict) else parts
    for each in inner:
        if isinstance(each, Dataset) or _is_hugging_faces(each):
            yield from _picks(each, seen)


def _is_hugging_faces(dataset: object) -> bool:
    return type(dataset).__module__ == "datasets.arrow_dataset"
