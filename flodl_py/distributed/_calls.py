"""For each collective of torch's: check the caller's tensors, and say what is to be run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from flodl_py.distributed._arguments import (
    Options,
    check_fits,
    check_one_dtype,
    check_rank,
    check_reducible,
    one_for_each_rank,
    only_tensor,
    split_rows,
)
from flodl_py.distributed._collectives import Collectives
from flodl_py.distributed._errors import mistake, unsupported

Tensors: TypeAlias = Tensor | Sequence[Tensor]
Sizes: TypeAlias = Sequence[int] | None


class CollectiveCall(NamedTuple):
    name: str
    options: Options
    call: Callable[[], None]
    outputs: Sequence[Tensor] = ()  # the future's value
    inputs: Sequence[Tensor] = ()
    allows_sparse: bool = False


def _together(name: str, options: Options, calls: Sequence[CollectiveCall]) -> CollectiveCall:
    def call() -> None:
        for each in calls:
            each.call()

    outputs = [tensor for each in calls for tensor in each.outputs]
    inputs = [tensor for each in calls for tensor in each.inputs]
    return CollectiveCall(name, options, call, outputs, inputs)


def _pairs(name: str, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[tuple[Any, Any]]:
    if len(outputs) != len(inputs):
        raise mistake(f"{name} has {len(inputs)} inputs, but {len(outputs)} outputs.")
    return list(zip(outputs, inputs, strict=True))


class CallBuilder:
    def __init__(self, run: Collectives, place: int, size: int) -> None:
        self._run = run
        self._place = place
        self._size = size

    def barrier(self, options: Options) -> CollectiveCall:
        return CollectiveCall("barrier", options, self._run.barrier)

    def broadcast(self, tensors: Tensors, options: Options) -> CollectiveCall:
        name = "broadcast"
        tensor = only_tensor(name, tensors)
        check_rank(name, options.root, self._size)
        call = partial(self._run.broadcast, tensor, options.root)
        return CollectiveCall(name, options, call, [tensor])

    def all_reduce(self, tensors: Tensors, options: Options) -> CollectiveCall:
        name = "all_reduce"
        tensor = only_tensor(name, tensors)
        if not tensor.is_sparse:
            return self.all_reduce_coalesced([tensor], options)
        if options.op != "sum":
            raise unsupported(f"{name} of a sparse tensor with {options.op}", "It has only SUM.")
        call = partial(self._run.all_reduce_sparse, tensor)
        return CollectiveCall(name, options, call, [tensor], allows_sparse=True)

    def all_reduce_coalesced(self, tensors: Sequence[Tensor], options: Options) -> CollectiveCall:
        name, tensors = "all_reduce", list(tensors)
        check_reducible(name, tensors, options.op)
        call = partial(self._run.all_reduce, tensors, options.op)
        return CollectiveCall(name, options, call, tensors)

    def reduce(self, tensors: Tensors, options: Options) -> CollectiveCall:
        name, op, root = "reduce", options.op, options.root
        tensor = only_tensor(name, tensors)
        check_rank(name, root, self._size)
        check_reducible(name, [tensor], op)
        return CollectiveCall(name, options, lambda: self._run.reduce(tensor, op, root), [tensor])

    def all_gather(
        self, lists: Sequence[Any], tensors: Tensors, options: Options
    ) -> CollectiveCall:
        name = "all_gather"
        outputs, tensor = one_for_each_rank(name, lists, self._size), only_tensor(name, tensors)
        check_fits(name, outputs[self._place], tensor)
        check_one_dtype(name, [tensor, *outputs])
        call = partial(self._run.all_gather, outputs, tensor)
        return CollectiveCall(name, options, call, outputs, [tensor])

    def all_gather_coalesced(
        self, lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], options: Options
    ) -> CollectiveCall:
        name = "all_gather_coalesced"
        columns = zip(*(_pairs(name, outputs, inputs) for outputs in lists), strict=True)
        calls = [
            self.all_gather([output for output, _ in column], column[0][1], options)
            for column in columns
        ]
        return _together(name, options, calls)

    def all_gather_single(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], options: Options
    ) -> CollectiveCall:
        name = "all_gather_into_tensor"
        pairs = _pairs(name, outputs, inputs)
        for output, tensor in pairs:
            check_fits(name, output, tensor, into=self._size)

        def call() -> None:
            for output, tensor in pairs:
                self._run.all_gather_single(output, tensor)

        return CollectiveCall(name, options, call, outputs, inputs)

    def reduce_scatter(
        self, tensors: Tensors, lists: Sequence[Any], options: Options
    ) -> CollectiveCall:
        name, op = "reduce_scatter", options.op
        output, inputs = only_tensor(name, tensors), one_for_each_rank(name, lists, self._size)
        check_fits(name, output, inputs[self._place])
        check_one_dtype(name, inputs)
        check_reducible(name, [output], op)
        call = partial(self._run.reduce_scatter, output, inputs, op)
        return CollectiveCall(name, options, call, [output], inputs)

    def reduce_scatter_single(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], options: Options
    ) -> CollectiveCall:
        name = "reduce_scatter_tensor"
        pairs = _pairs(name, outputs, inputs)
        check_reducible(name, outputs, options.op)
        for output, tensor in pairs:
            check_fits(name, output, tensor, out=self._size)

        def call() -> None:
            for output, tensor in pairs:
                self._run.reduce_scatter_single(output, tensor, options.op)

        return CollectiveCall(name, options, call, outputs, inputs)

    def gather(self, lists: Sequence[Any], tensors: Tensors, options: Options) -> CollectiveCall:
        name = "gather"
        inputs = {options.root: only_tensor(name, tensors)}
        return self._route(name, self._on_root(name, lists, options), inputs, options)

    def scatter(self, tensors: Tensors, lists: Sequence[Any], options: Options) -> CollectiveCall:
        name = "scatter"
        outputs = {options.root: only_tensor(name, tensors)}
        return self._route(name, outputs, self._on_root(name, lists, options), options)

    def all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], options: Options
    ) -> CollectiveCall:
        name = "all_to_all"
        outputs, inputs = (one_for_each_rank(name, each, self._size) for each in (outputs, inputs))
        return self._route(name, dict(enumerate(outputs)), dict(enumerate(inputs)), options)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_sizes: Sizes, in_sizes: Sizes, options: Options
    ) -> CollectiveCall:
        name = "all_to_all_single"
        outputs = dict(enumerate(split_rows(name, output, out_sizes, self._size)))
        inputs = dict(enumerate(split_rows(name, tensor, in_sizes, self._size)))
        return self._route(name, outputs, inputs, options)._replace(outputs=[output])

    def _on_root(self, name: str, lists: Sequence[Any], options: Options) -> dict[int, Tensor]:
        check_rank(name, options.root, self._size)
        if options.root != self._place:
            return {}
        return dict(enumerate(one_for_each_rank(name, lists, self._size)))

    def _route(
        self, name: str, outputs: dict[int, Tensor], inputs: dict[int, Tensor], options: Options
    ) -> CollectiveCall:
        written, read = list(outputs.values()), list(inputs.values())
        check_one_dtype(name, written + read)
        call = partial(self._run.all_to_all, outputs, inputs)
        return CollectiveCall(name, options, call, written, read)
