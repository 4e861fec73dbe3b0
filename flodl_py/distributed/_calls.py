"""The collectives of torch's ProcessGroup: each checks the caller's tensors, and queues a call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor

from flodl_py.distributed import _arguments as arguments
from flodl_py.distributed._arguments import Options, one_for_each_rank, only_tensor, read_options
from flodl_py.distributed._collectives import Collectives
from flodl_py.distributed._errors import mistake, unsupported
from flodl_py.distributed._lane import Job, for_any_thread
from flodl_py.distributed._links import Links
from flodl_py.distributed._old_torch import for_the_caller
from flodl_py.distributed._work import Work, all_of

Tensors: TypeAlias = Tensor | Sequence[Tensor]
ByRank: TypeAlias = dict[int, Tensor]
Sizes: TypeAlias = Sequence[int] | None

_Base: Any = dist.ProcessGroup  # its stubs are overloads, which these methods merge


def _in_turn(calls: Sequence[Callable[[], None]]) -> None:
    for call in calls:
        call()


def _pairs(name: str, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[tuple[Any, Any]]:
    if len(outputs) != len(inputs):
        raise mistake(f"{name} has {len(inputs)} inputs, but {len(outputs)} outputs.")
    return list(zip(outputs, inputs, strict=True))


class CollectiveMethods(_Base):  # type: ignore[misc]
    """`*rest` and `**named` are torch's options, in any form that `read_options` takes."""

    def __init__(self, links: Links, timeout_s: float) -> None:
        self._place, self._size = links.place, len(links.ranks)
        super().__init__(self._place, self._size)
        self._links = links
        self._timeout_s = timeout_s
        self._submitted = 0
        self._coalesced: list[Work] | None = None  # inside torch's `_coalescing_manager`
        self._run = Collectives(links.lane.group, links.ranks)

    def barrier(self, *rest: Any, **named: Any) -> Work:
        return self._submit("barrier", read_options(*rest, **named), self._run.barrier, [])

    def broadcast(self, tensors: Tensors, *rest: Any, **named: Any) -> Work:
        name, options = "broadcast", read_options(*rest, **named)
        tensor = only_tensor(name, tensors)
        arguments.check_rank(name, options.root, self._size)
        call = partial(self._run.broadcast, tensor, options.root)
        return self._submit(name, options, call, [tensor])

    def allreduce(self, tensors: Tensors, *rest: Any, **named: Any) -> Work:
        name, options = "all_reduce", read_options(*rest, **named)
        tensor = only_tensor(name, tensors)
        if not tensor.is_sparse:
            return self._all_reduce([tensor], options)
        if options.op != "sum":
            raise unsupported(f"{name} of a sparse tensor with {options.op}", "It has only SUM.")
        call = partial(self._run.all_reduce_sparse, tensor)
        return self._submit(name, options, call, [tensor], allows_sparse=True)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._all_reduce(list(tensors), read_options(opts))

    def reduce(self, tensors: Tensors, *rest: Any, **named: Any) -> Work:
        name, options = "reduce", read_options(*rest, **named)
        tensor = only_tensor(name, tensors)
        arguments.check_rank(name, options.root, self._size)
        arguments.check_reducible(name, [tensor], options.op)
        call = partial(self._run.reduce, tensor, options.op, options.root)
        return self._submit(name, options, call, [tensor])

    def allgather(self, outputs: list[Any], inputs: Tensors, *rest: Any, **named: Any) -> Work:
        return self._all_gather("all_gather", read_options(*rest, **named), [(outputs, inputs)])

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        name, options = "all_gather_coalesced", read_options(opts)
        columns = zip(*(_pairs(name, row, inputs) for row in outputs), strict=True)
        gathers = [([output for output, _ in column], column[0][1]) for column in columns]
        return self._all_gather(name, options, gathers)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        name, options, calls = "all_gather_into_tensor", read_options(opts), []
        for output, tensor in _pairs(name, outputs, inputs):
            arguments.check_fits(name, output, tensor, into=self._size)
            calls.append(partial(self._run.all_gather_single, output, tensor))
        return self._submit(name, options, partial(_in_turn, calls), outputs, inputs)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Any], *rest: Any, **named: Any) -> Work:
        name, options = "reduce_scatter", read_options(*rest, **named)
        output, inputs = only_tensor(name, outputs), one_for_each_rank(name, inputs, self._size)
        arguments.check_fits(name, output, inputs[self._place])
        arguments.check_one_dtype(name, inputs)
        arguments.check_reducible(name, [output], options.op)
        call = partial(self._run.reduce_scatter, output, inputs, options.op)
        return self._submit(name, options, call, [output], inputs)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        name, options, calls = "reduce_scatter_tensor", read_options(opts), []
        pairs = _pairs(name, outputs, inputs)
        arguments.check_reducible(name, outputs, options.op)
        for output, tensor in pairs:
            arguments.check_fits(name, output, tensor, out=self._size)
            calls.append(partial(self._run.reduce_scatter_single, output, tensor, options.op))
        return self._submit(name, options, partial(_in_turn, calls), outputs, inputs)

    def gather(self, outputs: list[Any], inputs: Tensors, *rest: Any, **named: Any) -> Work:
        name, options = "gather", read_options(*rest, **named)
        sent = {options.root: only_tensor(name, inputs)}
        return self._route(name, options, self._on_root(name, outputs, options), sent)

    def scatter(self, outputs: Tensors, inputs: list[Any], *rest: Any, **named: Any) -> Work:
        name, options = "scatter", read_options(*rest, **named)
        received = {options.root: only_tensor(name, outputs)}
        return self._route(name, options, received, self._on_root(name, inputs, options))

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], *rest: Any, **named: Any
    ) -> Work:
        name, options = "all_to_all", read_options(*rest, **named)
        outputs, inputs = (one_for_each_rank(name, each, self._size) for each in (outputs, inputs))
        return self._route(name, options, dict(enumerate(outputs)), dict(enumerate(inputs)))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out: Sizes, into: Sizes, *rest: Any, **named: Any
    ) -> Work:
        name, options = "all_to_all_single", read_options(*rest, **named)
        outputs = dict(enumerate(arguments.split_rows(name, output, out, self._size)))
        inputs = dict(enumerate(arguments.split_rows(name, tensor, into, self._size)))
        return self._route(name, options, outputs, inputs, whole=output)

    # What earlier releases of torch call them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: object) -> None:
        """The calls go one by one all the same, and `_end_coalescing` gives one work for them."""
        self._coalesced = []

    def _end_coalescing(self, device: object) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return all_of(works)

    def _new_work(self, name: str, outputs: list[Tensor]) -> Work:
        work = Work(name, outputs)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _all_reduce(self, tensors: list[Tensor], options: Options) -> Work:
        arguments.check_reducible("all_reduce", tensors, options.op)
        call = partial(self._run.all_reduce, tensors, options.op)
        return self._submit("all_reduce", options, call, tensors)

    def _all_gather(self, name: str, options: Options, gathers: list[tuple[Any, Tensors]]) -> Work:
        calls, written, read = [], [], []
        for lists, tensors in gathers:
            outputs = one_for_each_rank("all_gather", lists, self._size)
            tensor = only_tensor("all_gather", tensors)
            arguments.check_fits("all_gather", outputs[self._place], tensor)
            arguments.check_one_dtype("all_gather", [tensor, *outputs])
            calls.append(partial(self._run.all_gather, outputs, tensor))
            written += outputs
            read.append(tensor)
        return self._submit(name, options, partial(_in_turn, calls), written, read)

    def _on_root(self, name: str, lists: Sequence[Any], options: Options) -> ByRank:
        arguments.check_rank(name, options.root, self._size)
        if options.root != self._place:
            return {}
        return dict(enumerate(one_for_each_rank(name, lists, self._size)))

    def _route(
        self,
        name: str,
        options: Options,
        outputs: ByRank,
        inputs: ByRank,
        whole: Tensor | None = None,
    ) -> Work:
        """The result is `whole`, if the outputs are pieces of it."""
        written, read = list(outputs.values()), list(inputs.values())
        arguments.check_one_dtype(name, written + read)
        call = partial(self._run.all_to_all, outputs, inputs)
        return self._submit(name, options, call, written if whole is None else [whole], read)

    def _submit(
        self,
        name: str,
        options: Options,
        call: Callable[[], None],
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor] = (),
        *,
        allows_sparse: bool = False,
    ) -> Work:
        tensors = [*outputs, *inputs]
        if not allows_sparse:
            arguments.check_dense(name, tensors)
        work = self._new_work(name, list(outputs))
        job = Job(for_any_thread(call, tensors), work, options.timeout_s or self._timeout_s)
        self._submitted += 1
        self._links.lane.submit(job, blocking=options.blocking)
        return for_the_caller(work)
