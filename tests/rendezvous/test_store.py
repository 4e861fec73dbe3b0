"""Rendezvous on torch's store, before, during and after the script's own default group."""

import pytest

from tests.harness.processes import wait_until
from tests.harness.remote import everywhere
from tests.rendezvous.kit import SUM, errors_of, needs_namespaces

pytestmark = [pytest.mark.slow, needs_namespaces]

START = "import torch, torch.distributed as dist; dist.init_process_group('{}')"
COUNT = "dist.all_reduce(n := torch.ones(1)); n"
REPLICA = """
from flodl_py._client.connecting import find_replica_destination
to = find_replica_destination(connects=dist.get_rank() in {primaries})
if to:
    (session := to.session()).open()
to and session.last.members
"""


def ranks_on(launch, network, homes, env=None):
    shared = {"WORLD_SIZE": str(len(homes)), "GLOO_SOCKET_IFNAME": "eth0"} | (env or {})
    shared |= {"MASTER_ADDR": network.addresses[0], "MASTER_PORT": "29500"}
    return [launch.rank(shared | {"RANK": str(n)}, network.on(h)) for n, h in enumerate(homes)]


def test_default_groups_made_afterwards_are_not_disturbed(launch, network):
    ranks = ranks_on(launch, network, [0, 0])
    everywhere(ranks, "g = flodl_py.connect()")
    for backend in ("gloo", "flodl", "gloo"):
        everywhere(ranks, START.format(backend))
        assert everywhere(ranks, COUNT) == [[2], [2]]
        everywhere(ranks, "dist.destroy_process_group()")
        assert everywhere(ranks, SUM) == [[0, 3], [1, 3]]


@pytest.mark.parametrize("backend", ["gloo", "flodl"])
def test_a_default_group_is_enough_with_no_variables(launch, network, tmp_path, backend):
    ranks = [launch.rank({"GLOO_SOCKET_IFNAME": "lo"}, network.on(0)) for _ in range(2)]
    for number, rank in enumerate(ranks):
        where = f"'{backend}', 'file://{tmp_path}/store', rank={number}, world_size=2"
        rank.begin(START.replace("'{}'", where))
    for rank in ranks:
        rank.finish()
    everywhere(ranks, "g = flodl_py.connect()")
    assert everywhere(ranks, COUNT) == [[2], [2]]
    everywhere(ranks, "dist.destroy_process_group()")
    assert everywhere(ranks, SUM) == [[0, 3], [1, 3]]


def test_the_backend_holds_a_relay_for_a_given_controller_while_its_group_lasts(launch, network):
    ranks = ranks_on(launch, network, [0, 0], launch.controller(2, prefix=network.on(0)))
    everywhere(ranks, START.format("flodl"))
    assert everywhere(ranks, COUNT) == [[2], [2]] and len(launch.host_daemons()) == 1
    everywhere(ranks, "dist.destroy_process_group()")
    wait_until(lambda: not launch.host_daemons(), "the host daemon has ended")


def test_only_primaries_count_in_the_world_size(launch, network, tmp_path):
    ranks = ranks_on(launch, network, [0, 1, 1], {"FLODL_STATE": str(tmp_path / "state")})
    everywhere(ranks, START.format("gloo"))
    assert everywhere(ranks, REPLICA.format(primaries=[0, 2])) == [[0, 1], None, [0, 1]]
    everywhere(ranks, "to and session.close(clean=True)")
    assert everywhere(ranks, REPLICA.format(primaries=[1])) == [None, [0], None]
    assert everywhere(ranks, COUNT) == [[3]] * 3


def test_the_host_daemons_error_reaches_the_other_host(launch, network, tmp_path):
    (tmp_path / "file").touch()
    ranks = ranks_on(launch, network, [0, 1], {"FLODL_STATE": str(tmp_path / "file")})
    for text in errors_of(ranks):
        assert text.startswith("ConfigError: Cannot use") and "FLODL_STATE" in text


def test_connect_async_keeps_the_loop_running_and_can_be_cancelled_in_a_rendezvous(launch, network):
    ranks = ranks_on(launch, network, [0, 0])
    code = "import asyncio; asyncio.run(asyncio.wait_for(flodl_py.connect_async(), {})).members"
    assert errors_of(ranks[:1], code.format(0.2))[0].startswith("TimeoutError")
    assert everywhere(ranks, code.format(50)) == [[0, 1], [0, 1]]


def test_without_torch_the_way_out_is_named(launch, network):
    first, _ = ranks_on(launch, network, [0, 0])
    (text,) = errors_of([first], "import sys; sys.modules['torch'] = None; flodl_py.connect()")
    assert text.startswith("ConfigError") and "Install torch" in text
