"""Ranks as real processes. Only they import a Trainer, which takes ten seconds."""

import itertools
import sys

import pytest
import torch

from tests.harness.cluster import Cluster
from tests.harness.forkserver import TORCH, ForkServer
from tests.harness.processes import Process
from tests.test_manual import blocks

_SERVER = ForkServer(
    "import os; os.environ['HF_HUB_OFFLINE'] = '1'\n"  # or TRL would report its use
    "from tests.huggingface.kit import warm_up; warm_up()",
    TORCH,
)
_names = itertools.count()


class Rank(Process):
    """It evaluates `code` among the names of kit.py."""

    def __init__(self, folder, code, env):
        self._result = folder / f"result-{next(_names)}"
        call = f"from tests.huggingface import kit; kit.evaluate({code!r}, {self._result.name!r})"
        super().__init__([sys.executable, "-c", call], env, _SERVER, folder)

    def wait_for_next(self, event, **fields):
        return self.wait_for(event, len(self.events(event, **fields)) + 1, **fields)

    def error(self):
        return self.wait_for("ended")["error"]

    def result(self):
        assert self.error() is None, "\n".join(self.lines[-40:])
        return torch.load(self._result)


@pytest.fixture
def start(tmp_path):
    """Call it for a `Rank`: one of `hosts` with the variables of `flodl run`, or one alone."""
    ranks = []

    def start(code, hosts=None, rank=0, **env):
        if hosts:
            size = str(len(hosts.homes))
            env = (
                hosts.env
                | {"FLODL_RELAY": hosts.relay_addresses[0], "WORLD_SIZE": size}
                | {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": size}
                | env
            )
        ranks.append(Rank(tmp_path, code, env))
        return ranks[-1]

    yield start
    for each in ranks:
        each.kill()


@pytest.fixture(scope="session")
def _daemons():
    hosts = Cluster([2])
    try:
        yield hosts.start()
    finally:
        hosts.close()
    hosts.assert_no_internal_errors()


@pytest.fixture
def pair(_daemons, start):
    """Call it to start two ranks, on daemons that serve one test's run after another's."""
    yield lambda *codes: [start(code, _daemons, rank) for rank, code in enumerate((codes * 2)[:2])]
    _daemons.controller.wait_for("run ended", len(_daemons.controller.events("run formed")))


@pytest.fixture
def script(tmp_path):
    """The manual's example."""
    (example,) = blocks("docs/huggingface.md", "python")
    (tmp_path / "train.py").write_text(example)
    return tmp_path / "train.py"
