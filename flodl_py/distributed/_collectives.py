"""torch's collectives, in terms of a `Group`.

Tensors travel flat, since gloo lets shapes differ between ranks. They are written through `.data`,
since gloo's writes do not count as in-place changes for autograd.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from flodl_py._client.group import Group
from flodl_py._reduce.dtypes import Array
from flodl_py.distributed._arguments import Reduction
from flodl_py.errors import SchemaMismatchError
from flodl_py.worker._staging import as_tensor


def flat(tensor: Tensor) -> Tensor:
    """A view if the tensor is contiguous, else a copy."""
    return tensor.data.contiguous().view(-1)


def fill(target: Tensor, values: Tensor) -> None:
    target.data.copy_(values.view(target.shape))


def _may_overlap(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _in_place(tensors: Sequence[Tensor], call: Callable[[list[Tensor]], object]) -> None:
    flats = [flat(tensor) for tensor in tensors]
    call(flats)
    for tensor, values in zip(tensors, flats, strict=True):
        if not tensor.is_contiguous():
            fill(tensor, values)


class Collectives:
    """Roots and list positions are torch's group ranks, which index `ranks`."""

    def __init__(self, group: Group, ranks: Sequence[int]) -> None:
        self._group = group
        self._ranks = list(ranks)
        self._places = {rank: place for place, rank in enumerate(ranks)}
        self._place = self._places[group.rank]

    def barrier(self) -> None:
        self._group.barrier()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if root == self._place:
            self._group.broadcast([flat(tensor)], self._ranks[root])
        else:
            _in_place([tensor], lambda flats: self._group.broadcast(flats, self._ranks[root]))

    def all_reduce(self, tensors: Sequence[Tensor], op: Reduction) -> None:
        # `Group.average` would leave out a rank with NaN, which a gradient scaler must see.
        _in_place(
            tensors, lambda flats: self._group.all_reduce(flats, "sum" if op == "avg" else op)
        )
        if op == "avg":
            for tensor in tensors:
                tensor.data.div_(len(self._ranks))

    def all_reduce_sparse(self, tensor: Tensor) -> None:
        own = tensor.coalesce()
        indices = self._share(own.indices().t()).t()
        values = self._share(own.values())
        # The caller's tensor takes over these parts, so they must be of its own kind.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            parts = indices.clone(), values.clone()
            total = torch.sparse_coo_tensor(*parts, tensor.shape, check_invariants=True)
            tensor.copy_(total.coalesce())

    def reduce(self, tensor: Tensor, op: Reduction, root: int) -> None:
        self.all_reduce([tensor if root == self._place else tensor.data.clone()], op)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        if any(output.numel() != tensor.numel() for output in outputs):
            self.all_to_all(dict(enumerate(outputs)), dict.fromkeys(range(len(outputs)), tensor))
            return
        gathered = self._group.all_gather(flat(tensor))
        for rank, output in zip(self._ranks, outputs, strict=True):
            fill(output, gathered[rank])

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> None:
        shape = (len(self._ranks), tensor.numel())
        _in_place([output], lambda flats: self.all_gather(flats[0].view(shape).unbind(), tensor))

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: Reduction) -> None:
        if all(tensor.numel() == output.numel() for tensor in inputs):
            self.reduce_scatter_single(output, torch.cat([flat(tensor) for tensor in inputs]), op)
            return
        totals = [tensor.data.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        self.all_reduce(totals, op)
        fill(output, totals[self._place])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, op: Reduction) -> None:
        slices = flat(tensor).view(len(self._ranks), output.numel())
        if self._ranks != (in_order := sorted(self._ranks)):  # as a Group deals them out
            slices = slices[[self._ranks.index(rank) for rank in in_order]]
        own = self._group.reduce_scatter(slices, "sum" if op == "avg" else op)
        fill(output, own.div_(len(self._ranks)) if op == "avg" else own)

    def all_to_all(self, outputs: Mapping[int, Tensor], inputs: Mapping[int, Tensor]) -> None:
        """Ranks that are left out send or get nothing, which makes a gather or a scatter."""
        sent = {self._ranks[place]: tensor for place, tensor in inputs.items()}
        if self._place not in inputs:
            sent[self._group.rank] = next(iter({**outputs, **inputs}.values())).new_empty(0)
        elif (own := outputs.get(self._place)) is not None and _may_overlap(
            own, inputs[self._place]
        ):
            sent[self._group.rank] = inputs[self._place].data.clone()
        self._group._all_to_all(sent, partial(self._deliver, outputs))

    def _deliver(self, outputs: Mapping[int, Tensor], arrived: Mapping[int, Array]) -> None:
        for place, rank in enumerate(self._ranks):
            got = arrived[rank].size if rank in arrived else 0
            if got != (room := outputs[place].numel() if place in outputs else 0):
                raise SchemaMismatchError(
                    f"Rank {place} sent {got} elements to rank {self._place}, whose output for it "
                    f"holds {room}. Check the sizes on both."
                )
        for rank, values in arrived.items():
            if values.size:  # through torch, since a numpy view would fix the storage's size
                fill(outputs[self._places[rank]], as_tensor(np.ascontiguousarray(values)))

    def _share(self, rows: Tensor) -> Tensor:
        """Every rank's rows, however many each has."""
        arrived = self._group.exchange(dict.fromkeys(self._ranks, rows.contiguous()))
        return torch.cat([arrived[rank] for rank in sorted(arrived)])
