"""Ranks that run a test's functions, forked from one process that has imported torch."""

import functools
import importlib
import inspect
import os
import pickle
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe

import psutil
import pytest
import torch
import torch.distributed as dist

import flodl_py
from tests.harness.forkserver import TORCH, ForkServer
from tests.harness.processes import PATIENCE_S

_SERVER = ForkServer(f"import {__name__}, flodl_py.distributed._creation", TORCH)
_COMMAND = [sys.executable, "-c", f"from {__name__} import serve; serve()"]

# The tests use today's names, and run on the oldest torch that is allowed too.
vars(dist).setdefault("all_gather_single", dist.all_gather_into_tensor)
vars(dist).setdefault("reduce_scatter_single", dist.reduce_scatter_tensor)


def _send(pipe, value):
    pipe.send_bytes(pickle.dumps(value))  # `send` would pass a tensor as shared memory


def serve():
    pipe = Connection(0)
    while True:
        module, name, arguments = pipe.recv()
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            _send(pipe, (True, function(**arguments)))
        except BaseException:
            _send(pipe, (False, traceback.format_exc()))


def start(store=None, backend="flodl", timeout_s=PATIENCE_S / 2):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    where = {"init_method": f"file://{store}", "rank": rank, "world_size": size} if store else {}
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout_s), **where)


def error_of_start(**arguments):
    with pytest.raises(flodl_py.FlodlError) as caught:
        start(**arguments)
    assert isinstance(caught.value, RuntimeError)
    return f"{type(caught.value).__name__}: {caught.value}"


class Ranks:
    def __init__(self, size, env=lambda rank: {}):
        self.processes, self._pipes = [], []
        for rank in range(size):
            ours, theirs = Pipe()
            own = {"RANK": str(rank), "WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "lo"}
            own["FLODL_LOG_LEVEL"] = "error"  # the daemons would report each killed rank
            with theirs:
                variables = os.environ | own | env(rank)
                self.processes.append(_SERVER.popen(_COMMAND, variables, theirs.fileno(), 1, 2))
            self._pipes.append(ours)

    def begin(self, function, on=None, **arguments):
        for rank in on or range(len(self._pipes)):
            _send(self._pipes[rank], (function.__module__, function.__name__, arguments))

    def finish(self, on=None):
        replies = []
        for rank in on or range(len(self._pipes)):
            assert self._pipes[rank].poll(PATIENCE_S), f"rank {rank} hangs"
            replies.append(self._pipes[rank].recv())
        failures = [text for worked, text in replies if not worked]
        assert not failures, "\n".join(failures)
        return [value for _, value in replies]

    def run(self, function, on=None, **arguments):
        self.begin(function, on, **arguments)
        return self.finish(on)

    def daemons(self):
        return [child for each in self.processes for child in psutil.Process(each.pid).children()]

    def kill(self, on=None):
        for rank in on or range(len(self.processes)):
            self.processes[rank].kill()
            self.processes[rank].wait()

    def close(self):
        self.kill()
        for pipe in self._pipes:
            pipe.close()


def since_torch(version):
    return pytest.mark.skipif(
        torch.__version__ < version, reason=f"it asks for what torch {version} does"
    )


def on_every_rank(body):
    """Makes a test of `body`, which runs on each rank of the `world` fixture."""

    @functools.wraps(body)
    def test(world, **arguments):
        world.run(body, **arguments)

    parameters = [*inspect.signature(lambda world: None).parameters.values()]
    parameters += inspect.signature(body).parameters.values()
    test.__signature__ = inspect.Signature(parameters)
    return test
