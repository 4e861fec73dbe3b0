"""Ranks as real processes. Only they import Lightning."""

import itertools
import json
import sys

import pytest

from tests.harness.cluster import Cluster
from tests.harness.forkserver import TORCH, ForkServer
from tests.harness.processes import Process

_SERVER = ForkServer("from tests.lightning.rank import warm_up; warm_up()", TORCH)
_names = itertools.count()


class Rank(Process):
    def __init__(self, folder, env, script, options):
        self._result = folder / f"result-{next(_names)}.json"
        call = f"from tests.lightning.rank import run; run{script, options, self._result.name}"
        super().__init__([sys.executable, "-c", call], env, _SERVER, folder)

    def status(self):
        return self.wait()

    def result(self):
        assert self.status() == 0, "\n".join(self.lines[-40:])
        return json.loads(self._result.read_text())


@pytest.fixture(scope="session")
def _pair():
    daemons = Cluster([2]).start()
    yield daemons
    daemons.close()
    daemons.assert_no_internal_errors()


@pytest.fixture
def pair(_pair):
    """Daemons for two ranks, which serve one test's run after another's."""
    yield _pair
    _pair.controller.wait_for("run ended", len(_pair.controller.events("run formed")) or 1)


@pytest.fixture
def start(tmp_path):
    """Starts one of `scripts`: alone, or with the environment that `flodl run` gives a rank."""
    ranks = []

    def start(script, daemons=None, rank=0, restarts=0, **options):
        env = {}
        if daemons:
            size = str(len(daemons.homes))
            env = daemons.env | {"FLODL_RELAY": daemons.relay_of(rank)}
            env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "FLODL_RESTARTS": str(restarts)}
            env |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        ranks.append(Rank(tmp_path, env, script, options))
        return ranks[-1]

    yield start
    for rank in ranks:
        rank.kill()
