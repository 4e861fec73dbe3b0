"""The methods that torch calls on a process group, from Python and from C++."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from flodl_py.distributed._arguments import check_dense, check_rank, only_tensor, read_options
from flodl_py.distributed._calls import CallBuilder, CollectiveCall, Sizes, Tensors
from flodl_py.distributed._collectives import Collectives
from flodl_py.distributed._errors import mistake, unsupported
from flodl_py.distributed._lane import Job, for_any_thread
from flodl_py.distributed._links import Links
from flodl_py.distributed._work import Work
from flodl_py.distributed._world import World
from flodl_py.errors import FlodlError

_Base: Any = dist.ProcessGroup  # its stubs are overloads, which these methods merge


class ProcessGroup(_Base):  # type: ignore[misc]
    """`*rest` and `**named` are torch's options, in any form that `read_options` takes."""

    def __init__(
        self, backend: str, store: Store, world: World, links: Links, timeout_s: float
    ) -> None:
        super().__init__(links.place, len(links.ranks))
        self.world = world
        self._backend = backend
        self._store = store
        self._links = links
        self._timeout_s = timeout_s
        self._name = self._description = ""
        self._submitted = 0
        collectives = Collectives(links.lane.group, links.ranks)
        self._calls = CallBuilder(collectives, links.place, self.size())

    def barrier(self, *rest: Any, **named: Any) -> Work:
        return self._submit(self._calls.barrier(read_options(*rest, **named)))

    def broadcast(self, tensors: Tensors, *rest: Any, **named: Any) -> Work:
        return self._submit(self._calls.broadcast(tensors, read_options(*rest, **named)))

    def allreduce(self, tensors: Tensors, *rest: Any, **named: Any) -> Work:
        return self._submit(self._calls.all_reduce(tensors, read_options(*rest, **named)))

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._submit(self._calls.all_reduce_coalesced(tensors, read_options(opts)))

    def reduce(self, tensors: Tensors, *rest: Any, **named: Any) -> Work:
        return self._submit(self._calls.reduce(tensors, read_options(*rest, **named)))

    def allgather(self, outputs: list[Any], inputs: Tensors, *rest: Any, **named: Any) -> Work:
        return self._submit(self._calls.all_gather(outputs, inputs, read_options(*rest, **named)))

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        return self._submit(self._calls.all_gather_coalesced(outputs, inputs, read_options(opts)))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        return self._submit(self._calls.all_gather_single(outputs, inputs, read_options(opts)))

    def reduce_scatter(self, outputs: Tensors, inputs: list[Any], *rest: Any, **named: Any) -> Work:
        options = read_options(*rest, **named)
        return self._submit(self._calls.reduce_scatter(outputs, inputs, options))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        return self._submit(self._calls.reduce_scatter_single(outputs, inputs, read_options(opts)))

    def gather(self, outputs: list[Any], inputs: Tensors, *rest: Any, **named: Any) -> Work:
        return self._submit(self._calls.gather(outputs, inputs, read_options(*rest, **named)))

    def scatter(self, outputs: Tensors, inputs: list[Any], *rest: Any, **named: Any) -> Work:
        return self._submit(self._calls.scatter(outputs, inputs, read_options(*rest, **named)))

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], *rest: Any, **named: Any
    ) -> Work:
        return self._submit(self._calls.all_to_all(outputs, inputs, read_options(*rest, **named)))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out: Sizes, into: Sizes, *rest: Any, **named: Any
    ) -> Work:
        options = read_options(*rest, **named)
        return self._submit(self._calls.all_to_all_single(output, tensor, out, into, options))

    # What earlier releases of torch call them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: Sequence[Tensor], target: int, tag: int = 0) -> Work:
        tensor = only_tensor("send", tensors)
        check_dense("send", [tensor])
        check_rank("send", target, self.size())
        work = Work(f"send to rank {target}", [tensor])
        try:
            self._links.send(work, tensor, target, tag, self._timeout_s)
        except FlodlError as error:
            work.finish(error)
        return work

    def recv(self, tensors: Sequence[Tensor], source: int, tag: int = 0) -> Work:
        check_rank("recv", source, self.size())
        return self._receive(f"recv from rank {source}", tensors, {source}, tag)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int = 0) -> Work:
        if not (others := set(range(self.size())) - {self.rank()}):
            raise mistake("recv from any rank needs another rank, but this group has only one.")
        return self._receive("recv from any rank", tensors, others, tag)

    def shutdown(self) -> None:
        self.world.close(self._links, drain=True)

    def abort(self) -> None:
        self.world.close(self._links, drain=False)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout_s = timeout.total_seconds()

    # torch keeps the following in a group's C++ backends, and a Python group has none.

    def getBackendName(self) -> str:
        return self._backend

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def get_group_store(self) -> Store:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._submitted

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def monitored_barrier(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported("monitored_barrier", "Use barrier: the controller logs who is late.")

    def _start_coalescing(self, device: torch.device) -> NoReturn:
        raise unsupported("_coalescing_manager with a device", "Leave the device out.")

    def split_group(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported("split_group", "Use new_group.")

    def merge_remote_group(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported("merge_remote_group", "Put all ranks in one init_process_group.")

    def _register_on_completion_hook(self, hook: object) -> NoReturn:
        raise unsupported("completion hooks", "Add a callback to the work's future.")

    def _submit(self, collective: CollectiveCall) -> Work:
        tensors = [*collective.outputs, *collective.inputs]
        if not collective.allows_sparse:
            check_dense(collective.name, tensors)
        work = Work(collective.name, list(collective.outputs))
        timeout_s = collective.options.timeout_s or self._timeout_s
        job = Job(for_any_thread(collective.call, tensors), work, timeout_s)
        self._submitted += 1
        self._links.lane.submit(job, blocking=collective.options.blocking)
        return work

    def _receive(self, name: str, tensors: Sequence[Tensor], sources: set[int], tag: int) -> Work:
        tensor = only_tensor("recv", tensors)
        check_dense("recv", [tensor])
        work = Work(name, [tensor])
        self._links.inbox.post(work, tensor, sources, tag, self._timeout_s)
        return work
