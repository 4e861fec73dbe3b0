"""Ranks as real processes. Only they import Lightning."""

import itertools
import json
import os
import signal
import sys

import pytest

from tests.harness.cluster import Cluster
from tests.harness.processes import Process

_JOBS = itertools.count()


class Rank:
    def __init__(self, nursery, folder, env, script, options):
        self._nursery, self._folder, self._job = nursery, folder, f"job-{next(_JOBS)}"
        order = {"job": self._job, "script": script, "options": options, "env": env}
        nursery.popen.stdin.write(json.dumps(order | {"folder": str(folder)}) + "\n")
        nursery.popen.stdin.flush()

    def wait_for(self, event, count=1):
        return self._nursery.wait_for(event, count, job=self._job)

    def signal(self, number):
        pid = self.wait_for("forked")["pid"]
        if not self._nursery.events("exited", job=self._job):
            os.kill(pid, number)

    def status(self):
        return self.wait_for("exited")["status"]

    def result(self):
        assert self.status() == 0, (self._folder / f"{self._job}.error").read_text()
        return json.loads((self._folder / f"{self._job}.json").read_text())


@pytest.fixture(scope="session")
def _nursery():
    with Process([sys.executable, "-m", "tests.lightning.nursery"]) as nursery:
        yield nursery


@pytest.fixture(scope="session")
def _pair(_nursery):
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
def start(_nursery, tmp_path):
    """Starts one of `scripts`: alone, or with the environment that `flodl run` gives a rank."""
    ranks = []

    def start(script, daemons=None, rank=0, restarts=0, **options):
        env = {}
        if daemons:
            size = str(len(daemons.homes))
            env = daemons.env | {"FLODL_RELAY": daemons.relay_of(rank)}
            env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "FLODL_RESTARTS": str(restarts)}
            env |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        ranks.append(Rank(_nursery, tmp_path, env, script, options))
        return ranks[-1]

    yield start
    for rank in ranks:
        rank.signal(signal.SIGKILL)
