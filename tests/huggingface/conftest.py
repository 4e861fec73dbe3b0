"""Importing a Trainer takes ten seconds, so one process does it and every rank is its fork."""

import contextlib
import itertools
import os
import signal

import pytest
import torch

from tests.harness.remote import Remote
from tests.test_manual import blocks

_names = itertools.count()


class Fork:
    """It evaluates `code` among the names of kit.py."""

    def __init__(self, parent, folder, code, env):
        self._parent, self._name = parent, next(_names)
        self._result = folder / f"result-{self._name}"
        # Its parent never reaps it, so the id stays its own.
        self._pid = parent.do(f"fork({self._name}, {code!r}, {env!r}, {str(self._result)!r})")

    def events(self, event, **fields):
        return self._parent.events(event, fork=self._name, **fields)

    def wait_for(self, event, count=1, **fields):
        return self._parent.wait_for(event, count, fork=self._name, **fields)

    def wait_for_next(self, event, **fields):
        return self.wait_for(event, len(self.events(event, **fields)) + 1, **fields)

    def error(self):
        return self.wait_for("ended")["error"]

    def result(self):
        assert self.error() is None, "\n".join(self._parent.lines[-40:])
        return torch.load(self._result)

    def signal(self, number):
        os.kill(self._pid, number)


@pytest.fixture(scope="module")
def _parent():
    with Remote({"OMP_NUM_THREADS": "1"}) as parent:
        parent.do("from tests.huggingface.kit import fork, warm_up; warm_up()")
        yield parent


@pytest.fixture
def start(_parent, tmp_path):
    """Call it for a `Fork`: a rank of `hosts` with the variables of `flodl run`, or one alone."""
    forks = []

    def start(code, hosts=None, rank=0, **env):
        if hosts:
            size = str(len(hosts.homes))
            env = (
                hosts.env
                | {"FLODL_RELAY": hosts.relay_addresses[0], "WORLD_SIZE": size}
                | {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": size}
                | env
            )
        forks.append(Fork(_parent, tmp_path, code, env))
        return forks[-1]

    yield start
    for each in forks:
        with contextlib.suppress(ProcessLookupError):
            each.signal(signal.SIGKILL)


@pytest.fixture
def script(tmp_path):
    """The manual's example."""
    (example,) = blocks("docs/huggingface.md", "python")
    (tmp_path / "train.py").write_text(example)
    return tmp_path / "train.py"
