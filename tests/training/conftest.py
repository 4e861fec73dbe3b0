import contextlib
import itertools
import threading

import pytest
import torch

from flodl_py._client.connecting import find_destination
from tests.harness.cluster import Cluster
from tests.harness.forkserver import TORCH
from tests.harness.remote import Remote
from tests.training.kit import Gate


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def host(cluster, monkeypatch):
    """Daemons that `join` finds, for ranks that are threads of this process."""

    def start(ranks, **options):
        return _aim_at(cluster([ranks], **options), monkeypatch)

    return start


@pytest.fixture(scope="module")
def _standing_daemons():
    made = {}
    yield made
    for each in made.values():
        each.close()
        each.assert_no_internal_errors()


@pytest.fixture
def world(_standing_daemons, monkeypatch):
    """The same, but the daemons serve one test's run after another's."""
    used = []

    def start(ranks):
        if ranks not in _standing_daemons:
            _standing_daemons[ranks] = Cluster([ranks]).start()
        used.append(_standing_daemons[ranks])
        return _aim_at(used[-1], monkeypatch)

    yield start
    for each in used:
        each.controller.wait_for("run ended", len(each.controller.events("run formed")))


def _aim_at(cluster, monkeypatch):
    for name, value in (cluster.env | {"FLODL_RELAY": cluster.relay_addresses[0]}).items():
        monkeypatch.setenv(name, value)
    return cluster


@pytest.fixture
def group_of_one():
    """Call it for a process in which `dist.group.WORLD` is a gloo group.

    Not this one: torch's caches keep a group, and a data worker that is forked from another thread
    crashes as it frees them.
    """
    with contextlib.ExitStack() as stack:

        def start():
            process = stack.enter_context(Remote({"GLOO_SOCKET_IFNAME": "lo"}, server=TORCH))
            process.do("import torch.distributed as dist")
            process.do(
                'dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)'
            )
            return process

        yield start


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture(scope="module")
def _standing_hosts():
    with contextlib.closing(Cluster([1, 1]).start()) as hosts:
        yield hosts
    hosts.assert_no_internal_errors()


@pytest.fixture
def two_hosts(_standing_hosts, monkeypatch):
    """For two ranks that are threads, whose changes then cross the wire."""
    hosts, ranks, lock = _standing_hosts, itertools.count(), threading.Lock()

    def destination():
        with lock:
            rank = next(ranks) % 2
        return find_destination(hosts.relay_of(rank), rank, hosts.salt, trains=True)

    monkeypatch.setattr("flodl_py._training.run.find_training_destination", destination)
    yield hosts
    hosts.controller.wait_for("run ended", len(hosts.controller.events("run formed")))
