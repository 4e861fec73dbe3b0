"""A cluster in virtual time. The scripts, `join` and the codecs are real; clocks and links are not.

Each rank is a thread with a clock of its own, and so is each round that it runs in the background.
One thread runs at a time. A round ends when its last rank has come, plus its time on the link.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, cast
from unittest import mock

import numpy as np
from msgspec.structs import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd.procedure import Action, Done, resume
from flodl_py._protocol.control_messages import CheckpointInfo
from flodl_py._protocol.records import Outcome
from flodl_py._reduce.dtypes import F32, Array
from flodl_py._reduce.wires import LOSSY
from flodl_py._training.driver import TrainingDriver

LATENCY = 0.02  # steps, of any round
_STEP_S = 0.1  # what the ranks' clocks make of a step


@dataclass
class _Round:
    offers: dict[int, a.RunRound] = field(default_factory=dict)
    begins_at: float = 0.0
    result: Future[tuple[Outcome, float]] = field(default_factory=Future)


class VirtualCluster:
    relay = salt = None  # as a `Destination`

    def __init__(self, ranks: int, sync_steps: float, values: int) -> None:
        """A sync of so many `values` as int8 takes `sync_steps`."""
        self.logs: list[a.Log] = []
        self._ranks = tuple(range(ranks))
        self._steps_a_byte = (sync_steps - LATENCY) / LOSSY["int8"].nbytes(values)
        self._turn = threading.Lock()
        self._own = threading.local()  # the thread's `rank`, and its `now` in steps
        self._failure: Future[None] = Future()
        self._round, self._rounds = _Round(), 0
        self._errors: dict[Hashable, tuple[str, Array]] = {}

    def run(self, scripts: Sequence[Callable[[], None]]) -> float:
        """One for each rank. Returns the steps' time that the last of them took."""
        with (
            mock.patch("flodl_py._training.run.find_training_destination", lambda: self),
            mock.patch("flodl_py._training.driver.TrainingDriver", _VirtualDriver),
            mock.patch("flodl_py._training.driver.report_uncaught_error"),
            self._turn,
        ):
            tasks = [self._start(script, rank, 0.0) for rank, script in enumerate(scripts)]
            return max(self._wait(task)[1] for task in tasks)

    def spend(self, steps: float) -> None:
        self._own.now += steps

    def _start(self, work: Callable[[], object], rank: int, now: float) -> Future[Any]:
        task: Future[tuple[object, float]] = Future()

        def run() -> None:
            self._own.rank, self._own.now = rank, now
            with self._turn:
                try:
                    task.set_result((work(), self._own.now))
                except BaseException as error:
                    if not self._failure.done():
                        self._failure.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return task

    def _wait(self, task: Future[Any]) -> tuple[Any, float]:
        """Its result, and when it ended."""
        if not task.done():
            self._turn.release()
            wait([task, self._failure], return_when="FIRST_COMPLETED")
            self._turn.acquire()
        return cast(tuple[Any, float], (task if task.done() else self._failure).result())

    def _await(self, task: Future[Any]) -> Any:
        result, ended_at = self._wait(task)
        self._own.now = max(self._own.now, ended_at)
        return result

    def _offer(self, action: a.RunRound) -> Future[tuple[Outcome, float]]:
        round_ = self._round
        round_.offers[self._own.rank] = action
        round_.begins_at = max(round_.begins_at, self._own.now)
        if len(round_.offers) == len(self._ranks):
            self._round, self._rounds = _Round(), self._rounds + 1
            offers = dict(sorted(round_.offers.items()))
            assert len({(each.op, each.key, each.wire) for each in offers.values()}) == 1
            rejected = tuple(rank for rank, offer in offers.items() if _is_spoiled(offer))
            offers |= {rank: replace(offers[rank], weight=0.0) for rank in rejected}
            mass, nbytes = self._reduce(offers)
            steps = LATENCY + nbytes * self._steps_a_byte * (len(offers) > 1)
            notes = {rank: offer.note for rank, offer in offers.items()}
            ranks = tuple(rank for rank in self._ranks if rank not in rejected)
            outcome = Outcome("run", 0, self._rounds, self._ranks, ranks, mass, rejected, (), notes)
            round_.result.set_result((outcome, round_.begins_at + steps))
        return round_.result

    def _reduce(self, offers: dict[int, a.RunRound]) -> tuple[float, int]:
        """Returns the summed weights, and the bytes that one rank sends."""
        first, mass = offers[0], sum(offer.weight for offer in offers.values())
        if not (mass and first.arrays):
            return mass, 0
        nbytes = 0
        for dtype in {array.dtype for array in first.arrays}:
            arrays = {r: [x for x in o.arrays if x.dtype == dtype] for r, o in offers.items()}
            flats = {r: np.concatenate(each, axis=None) for r, each in arrays.items()}
            is_lossy = dtype == F32 and first.wire in LOSSY and len(offers) > 1
            if first.op == "broadcast":
                result = flats[first.root]
                del arrays[first.root]
            elif first.op in ("max", "or"):
                result = functools.reduce(np.maximum, flats.values())
            else:
                parts = {r: flats[r] * (o.weight / mass) for r, o in offers.items() if o.weight}
                if is_lossy:  # on the way to the host that sums them, and on the way back
                    rounded = (self._rounded(x, first, rank) for rank, x in parts.items())
                    result = self._rounded(functools.reduce(np.add, rounded), first, "sum")
                else:
                    result = functools.reduce(np.add, parts.values())
            nbytes += LOSSY[first.wire].nbytes(len(result)) if is_lossy else result.nbytes
            for each in arrays.values():
                start = 0
                for array in each:
                    array[...] = result[start : (start := start + array.size)].reshape(array.shape)
        return mass, nbytes

    def _rounded(self, values: Array, action: a.RunRound, by: Hashable) -> Array:
        """With error feedback, which a relay drops once its key stands for other tensors."""
        codec, (key, contents) = LOSSY[action.wire], action.feedback
        if (earlier := self._errors.get((by, key))) and earlier[0] == contents:
            values = values + earlier[1]
        rounded = codec.decode(codec.encode(values), len(values))
        self._errors[by, key] = contents, values - rounded
        return rounded


def _is_spoiled(offer: a.RunRound) -> bool:
    is_averaged = offer.op == "average" and offer.weight > 0
    return is_averaged and not all(np.isfinite(array).all() for array in offer.arrays)


class _VirtualDriver(TrainingDriver):
    def __init__(self, cluster: Any, *rest: Any) -> None:
        self._cluster: VirtualCluster = cluster
        super().__init__(cluster, *rest)

    def _now(self) -> float:
        return float(self._cluster._own.now * _STEP_S)

    def _perform(self, action: Action[Any]) -> object:
        cluster, own = self._cluster, self._cluster._own
        match action:
            case a.RunRound():
                return cluster._await(cluster._offer(action))
            case a.Connect():
                return own.rank, cluster._await(cluster._offer(a.RunRound("barrier")))
            case a.Spawn(procedure):
                work = functools.partial(self._drive, functools.partial(resume, procedure), Done())
                return cluster._start(work, own.rank, own.now)
            case a.Poll(task):
                return cluster._wait(cast(Future[Any], task))[1] <= own.now
            case a.Wait(task):
                return cluster._await(cast(Future[Any], task))
            case c.FindCheckpoint():
                return CheckpointInfo(keeps_checkpoints=False, finished=False)
            case a.Log():
                cluster.logs.append(action)
            case a.GroupAction() | c.CheckpointAction():
                pass
            case _:
                return super()._perform(action)
        return None
