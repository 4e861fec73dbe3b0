"""The collectives as coroutines. Each group has one thread, so copies never block the loop."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self, TypeAlias, TypeVar
from weakref import finalize

from flodl_py._client.connecting import make_session
from flodl_py._client.group import Group, Round
from flodl_py._client.session import Session
from flodl_py._client.tensors import Tensor, as_list
from flodl_py._reduce.ops import ReduceOp
from flodl_py._reduce.wires import Wire

T = TypeVar("T")
_Jobs: TypeAlias = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


def _work(jobs: _Jobs) -> None:
    while job := jobs.get():
        future, call = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        del job, future, call  # or the group would never be dropped


class AsyncGroup:
    """`Group` for asyncio. Get one from `flodl_py.connect_async()`.

    Calls run in the order in which they are awaited. Cancelling one that has started takes this
    rank out of the run, and its tensors then hold either their old values or the whole result.
    """

    def __init__(self, _group: Group) -> None:
        self._group = _group
        self._jobs: _Jobs = SimpleQueue()
        # A daemon thread, unlike an executor's, cannot hold up the exit while it waits for a peer.
        self._thread = Thread(target=_work, args=(self._jobs,), name="flodl", daemon=True)
        self._thread.start()
        self._stop_thread = finalize(self, self._jobs.put, None)

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def members(self) -> tuple[int, ...]:
        return self._group.members

    async def average(
        self,
        tensors: Iterable[Tensor],
        weight: float = 1.0,
        wire: Wire = "f32",
        feedback: str | None = None,
    ) -> Round:
        listed = as_list(tensors)
        return await self._call(lambda: self._group.average(listed, weight, wire, feedback), listed)

    async def all_reduce(self, tensors: Iterable[Tensor], op: ReduceOp = "sum") -> Round:
        listed = as_list(tensors)
        return await self._call(lambda: self._group.all_reduce(listed, op), listed)

    async def broadcast(self, tensors: Iterable[Tensor], root: int = 0) -> Round:
        listed = as_list(tensors)
        return await self._call(lambda: self._group.broadcast(listed, root), listed)

    async def all_gather(self, tensor: Tensor) -> dict[int, Tensor]:
        return await self._call(lambda: self._group.all_gather(tensor), [tensor])

    async def reduce_scatter(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        return await self._call(lambda: self._group.reduce_scatter(tensor, op), [tensor])

    async def exchange(
        self, tensors: Mapping[int, Tensor], max_chunk_bytes: int | None = None
    ) -> dict[int, Tensor]:
        listed = list(tensors.values()) if isinstance(tensors, Mapping) else []
        return await self._call(lambda: self._group.exchange(tensors, max_chunk_bytes), listed)

    async def subgroup(self, ranks: Iterable[int]) -> "AsyncGroup | None":
        group = await self._call(lambda: self._group.subgroup(ranks))
        return AsyncGroup(group) if group else None

    async def barrier(self) -> None:
        await self._call(self._group.barrier)

    async def admit(self) -> Round:
        return await self._call(self._group.admit)

    async def close(self) -> None:
        """Leave the run. A collective that is still waiting fails."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._group.__exit__(kind, error, traceback)
        if self._stop_thread.alive:
            await self._call(self._group.close)  # behind whatever that interrupted
            self._stop_thread()
            self._thread.join()

    async def _call(self, call: Callable[[], T], tensors: Iterable[Tensor] = ()) -> T:
        if not self._stop_thread.alive:
            return call()  # which raises at once, since the group is closed
        if sys.modules.get("torch"):
            from flodl_py.worker._streams import on_callers_streams

            call = on_callers_streams(call, tensors)
        future: Future[T] = Future()
        self._jobs.put((future, call))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if not future.cancel():
                self._group._session.interrupt()
                with contextlib.suppress(Exception):  # until the thread lets go of the tensors
                    await asyncio.wrap_future(future)
            raise


async def connect_async(
    relay: str | None = None,
    rank: int | None = None,
    salt: str | bytes | None = None,
    strict: bool = False,
) -> AsyncGroup:
    """`connect()` for asyncio. Cancelling it gives up the rank's place."""
    # Finding the relay may mean waiting for other ranks, and for a daemon to start.
    found: Future[Session] = Future()
    jobs: _Jobs = SimpleQueue()
    jobs.put((found, lambda: make_session(relay, rank, salt, strict)))
    jobs.put(None)
    Thread(target=_work, args=(jobs,), name="flodl connect", daemon=True).start()
    session = await asyncio.wrap_future(found)
    group = AsyncGroup(Group(session))
    try:
        await group._call(session.open)
        group._group._count_subgroups_afresh()
    except BaseException:
        await group.close()
        raise
    return group
