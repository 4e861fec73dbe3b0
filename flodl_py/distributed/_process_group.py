"""A process group as torch calls it, from Python and from C++. Its collectives are in _calls.py."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from flodl_py.distributed._arguments import check_dense, check_rank, only_tensor
from flodl_py.distributed._calls import CollectiveMethods
from flodl_py.distributed._errors import mistake, unsupported
from flodl_py.distributed._links import Links
from flodl_py.distributed._work import Work
from flodl_py.distributed._world import World
from flodl_py.errors import FlodlError


class _PlainBackend:
    """What torch asks of a device's backend before it takes a path that is meant for NCCL."""

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


class ProcessGroup(CollectiveMethods):
    def __init__(
        self, backend: str, store: Store, world: World, links: Links, timeout_s: float
    ) -> None:
        super().__init__(links, timeout_s)
        self.world = world
        self._backend = backend
        self._store = store
        self._name = self._description = ""

    def send(self, tensors: Sequence[Tensor], target: int, tag: int = 0) -> Work:
        tensor = only_tensor("send", tensors)
        check_dense("send", [tensor])
        check_rank("send", target, self.size())
        work = self._new_work(f"send to rank {target}", [tensor])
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

    def _get_backend(self, device: torch.device) -> _PlainBackend:
        return _PlainBackend()

    def monitored_barrier(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported("monitored_barrier", "Use barrier: the controller logs who is late.")

    def split_group(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported("split_group", "Use new_group.")

    def merge_remote_group(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported("merge_remote_group", "Put all ranks in one init_process_group.")

    def _register_on_completion_hook(self, hook: object) -> NoReturn:
        raise unsupported("completion hooks", "Add a callback to the work's future.")

    def _receive(self, name: str, tensors: Sequence[Tensor], sources: set[int], tag: int) -> Work:
        tensor = only_tensor("recv", tensors)
        check_dense("recv", [tensor])
        work = self._new_work(name, [tensor])
        self._links.inbox.post(work, tensor, sources, tag, self._timeout_s)
        return work
