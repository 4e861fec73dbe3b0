"""Daemons that the backend starts on several hosts, which are network namespaces."""

import ctypes
import os
import subprocess

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.distributed.ranks import error_of_start, start
from tests.harness.namespaces import Network, namespaces_work
from tests.harness.processes import is_gone, wait_until

pytestmark = pytest.mark.skipif(not namespaces_work(), reason="needs root and iproute2")

HOMES = [0, 1, 1, 2]
_CLONE_NEWNET = 0x40000000


def move_in(namespaces):
    namespace = os.open(f"/run/netns/{namespaces[HOMES[int(os.environ['RANK'])]]}", os.O_RDONLY)
    assert ctypes.CDLL(None).setns(namespace, _CLONE_NEWNET) == 0


def serve_a_store():
    serve_a_store.kept = dist.TCPStore("127.0.0.1", 29500, is_master=True, wait_for_workers=False)


def sum_of_ranks(among):
    group = dist.new_group(among, use_local_synchronization=True)
    dist.all_reduce(total := torch.full([300_000], dist.get_rank()), group=group)
    return total.unique().tolist()


def test_hosts_that_share_a_file_and_no_address_are_told_what_to_set(ranks, tmp_path):
    with Network(3) as network:
        world = ranks(2, lambda rank: {"MASTER_ADDR": ""})
        world.run(move_in, namespaces=[network.on(host)[-1] for host in range(3)])
        for text in world.run(error_of_start, store=tmp_path / "store"):
            assert text.startswith("ConfigError") and "Set MASTER_ADDR" in text


@pytest.mark.parametrize("store", ["on rank 0's loopback", "on another host"])
def test_the_controller_is_found_and_serves_until_the_last_host_has_gone(ranks, store):
    with Network(3) as network:
        elsewhere = store == "on another host"

        def env(rank):
            host = network.addresses[2 * elsewhere] if rank or elsewhere else "127.0.0.1"
            agent = {"TORCHELASTIC_USE_AGENT_STORE": "True"}  # so that no rank serves it
            return {"MASTER_ADDR": host, "MASTER_PORT": "29500"} | agent

        world = ranks(4, env)
        world.run(move_in, namespaces=[network.on(host)[-1] for host in range(3)])
        world.run(serve_a_store, on=[3 * elsewhere])
        world.run(start)
        daemons = world.daemons()
        assert len(daemons) == 3
        assert world.run(sum_of_ranks, among=[0, 1, 2, 3]) == [[6]] * 4
        world.run(dist.destroy_process_group, on=[0])
        assert world.run(sum_of_ranks, on=[2, 3], among=[2, 3]) == [[5]] * 2
        world.kill()
        wait_until(lambda: all(map(is_gone, daemons)), "the daemons have ended", seconds=10)


def test_hosts_talk_over_the_interface_that_gloo_socket_ifname_names(ranks):
    with Network(2) as network:
        names = [network.on(host)[-1] for host in range(2)]
        commands = [f"-n {names[0]} link add fast0 type veth peer name fast0 netns {names[1]}"]
        for host, name in enumerate(names):
            commands += [f"-n {name} address add 10.214.0.{host + 1}/24 dev fast0"]
            commands += [f"-n {name} link set fast0 up"]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        store = {"MASTER_ADDR": network.addresses[0], "MASTER_PORT": "29500"}
        world = ranks(2, lambda rank: store | {"GLOO_SOCKET_IFNAME": "fast0,eth0"})
        world.run(move_in, namespaces=names)
        world.run(start)
        assert world.run(sum_of_ranks, among=[0, 1]) == [[1]] * 2
        assert world.run(addresses_that_daemons_talk_to) == [
            ["10.214.0.1", "10.214.0.2"],
            ["10.214.0.1"],
        ]


def addresses_that_daemons_talk_to():
    links = [x for child in psutil.Process().children() for x in child.net_connections("tcp")]
    return sorted({link.raddr.ip for link in links if link.raddr} - {"127.0.0.1"})
