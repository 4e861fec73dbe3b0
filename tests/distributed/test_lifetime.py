"""Starting and ending: the daemons, the salt, and ranks that go."""

import base64
import os
import secrets
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

import flodl_py
from tests.distributed.ranks import error_of_start, since_torch, start
from tests.harness.processes import is_gone, wait_until


def count_ranks():
    dist.all_reduce(count := torch.ones(1))
    return int(count)


def stop():
    dist.destroy_process_group()
    return [t.name for t in threading.enumerate() if t.name.startswith("flodl ") and t.is_alive()]


def wait_until_gone(daemons):
    assert daemons
    wait_until(lambda: all(map(is_gone, daemons)), "the daemons have ended")


def use_every_thread():
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier(dist.new_group(), async_op=True)
    sent = dist.isend(torch.ones(1), (rank + 1) % size)
    dist.recv(torch.ones(1))
    sent.wait()


def start_on_a_lasting_store(path):
    store = dist.FileStore(str(path))
    dist.init_process_group("flodl", store=store, rank=int(os.environ["RANK"]), world_size=3)


def test_destroy_ends_daemons_and_threads_and_the_same_store_serves_again(ranks, tmp_path):
    world = ranks(3)
    for _ in range(2):
        world.run(start_on_a_lasting_store, path=tmp_path / "store")
        world.run(use_every_thread)
        (daemon,) = world.daemons()
        assert not any("libtorch" in region.path for region in daemon.memory_maps())
        listening = [x.laddr.ip for x in daemon.net_connections() if x.status == psutil.CONN_LISTEN]
        assert set(listening) == {"127.0.0.1"}
        assert set().union(*world.run(stop)) <= {
            "flodl host daemon"
        }  # which waits for that process
        wait_until_gone([daemon])


def fail_without(rank):
    for call in (count_ranks, lambda: dist.recv(torch.ones(1), rank)):
        with pytest.raises(flodl_py.PeerFailedError) as caught:
            call()
        assert caught.value.rank == rank


def pass_a_message():
    (dist.send if dist.get_rank() == 1 else dist.recv)(
        value := torch.tensor(dist.get_rank()), 3 - dist.get_rank()
    )
    return int(value)


def fork_a_worker():
    if (pid := os.fork()) == 0:
        threading.Event().wait()
    return pid


def test_the_daemons_outlive_the_rank_that_started_them_but_not_the_last(ranks, tmp_path):
    world = ranks(3)
    world.run(start, store=tmp_path / "store")
    daemons = world.daemons()
    worker = psutil.Process(*world.run(fork_a_worker, on=[1]))
    try:
        world.kill(on=[0])
        world.run(fail_without, on=[1, 2], rank=0)
        assert world.run(pass_a_message, on=[1, 2]) == [1, 1]
        world.kill()
        wait_until_gone(daemons)
    finally:
        worker.kill()


@pytest.mark.parametrize("given", [False, True])
def test_the_salt_shows_neither_in_the_store_nor_on_a_command_line(ranks, tmp_path, given):
    own = secrets.token_hex(16)
    world = ranks(2, lambda rank: {"FLODL_SALT": own} if given else {})
    world.run(start, store=tmp_path / "store")
    (daemon,) = world.daemons()
    salt = bytes.fromhex(daemon.environ()["FLODL_SALT"])
    assert (salt.hex() == own) == given and world.run(count_ranks) == [2, 2]
    public = (tmp_path / "store").read_bytes() + " ".join(daemon.cmdline()).encode()
    for form in (salt, salt.hex().encode(), base64.b64encode(salt)[:20]):
        assert form not in public


@pytest.mark.parametrize(("other", "cause"), [("", "Only one of"), ("1" * 32, "different salts")])
def test_ranks_that_disagree_on_the_salt_all_say_so(ranks, tmp_path, other, cause):
    world = ranks(3, lambda rank: {"FLODL_SALT": other if rank == 2 else "0" * 32})
    for text in world.run(error_of_start, store=tmp_path / "store"):
        assert text.startswith("ConfigError") and cause in text and "0 and 2" in text
    assert not world.daemons()


@pytest.mark.parametrize("present", [0, 1])
def test_a_rank_that_never_comes_is_named(ranks, tmp_path, present):
    world = ranks(2)
    (text,) = world.run(error_of_start, on=[present], store=tmp_path / "store", timeout_s=0.2)
    assert text.startswith(f"DeadlineError: Rank {1 - present} did not answer")


def alone():
    output = torch.empty(2)
    dist.all_to_all_single(output, torch.ones(2), group=dist.new_group())
    dist.reduce_scatter_single(output, output + 1)
    return count_ranks(), output.tolist()


def test_a_world_of_one_needs_no_daemon(ranks, tmp_path):
    world = ranks(1)
    world.run(start, store=tmp_path / "store")
    assert world.run(alone) == [(1, [2, 2])] and not world.daemons()


def sum_on_a_flodl_subgroup():
    group = dist.new_group([1, 2], backend="flodl")
    if dist.get_rank():
        dist.all_reduce(total := torch.tensor(dist.get_rank()), group=group)
        return int(total)
    return None


def test_a_flodl_group_can_live_in_a_gloo_world(ranks, tmp_path):
    world = ranks(3)
    world.run(start, store=tmp_path / "store", backend="gloo")
    assert world.run(sum_on_a_flodl_subgroup) == [None, 3, 3]


def start_gloo_by_device():
    dist.Backend._plugins.pop("FAKE", None)  # which torch's compiler has registered here
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD.name()


@since_torch("2.7")
def test_registering_changes_nothing_for_other_backends(ranks):
    assert ranks(1).run(start_gloo_by_device) == ["gloo"]


def relays_of(hosts):
    return lambda rank: hosts.env | {"FLODL_RELAY": hosts.relay_of(rank)}


def refuse_gloo():
    with pytest.raises(Exception, match="MASTER_ADDR is not set"):
        dist.new_group(backend="gloo")


def test_given_relays_are_used_and_need_no_store(ranks, cluster):
    world = ranks(3, relays_of(cluster([2, 1])))
    for _ in range(2):
        world.run(start)
        assert world.run(count_ranks) == [3, 3, 3] and not world.daemons()
        world.run(use_every_thread)
        world.run(refuse_gloo)
        assert world.run(stop) == [[], [], []]


@pytest.mark.slow
def test_a_controller_with_another_world_size_is_an_error(ranks, cluster):
    world = ranks(3, relays_of(cluster([3])))
    (text,) = world.run(error_of_start, on=[0], timeout_s=0.3)
    assert text.startswith("DeadlineError") and "did not form" in text
    hosts = cluster([2])
    world = ranks(3, lambda rank: relays_of(hosts)(0))
    for text in world.run(error_of_start, on=[0, 1]):
        assert "world size is 3" in text and "has ranks [0, 1]" in text


def test_an_interface_that_the_host_lacks_is_named(ranks, tmp_path):
    world = ranks(2, lambda rank: {"GLOO_SOCKET_IFNAME": "none7"})
    for text in world.run(error_of_start, store=tmp_path / "store"):
        assert text.startswith("ConfigError: GLOO_SOCKET_IFNAME names 'none7'") and "lo" in text
