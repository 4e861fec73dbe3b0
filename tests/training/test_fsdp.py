"""A group that FSDP2 has sharded is one replica, with whole tensors as far as others can tell."""

import itertools
import json
import math
import secrets
import signal
import sys

import pytest
from safetensors.torch import load_file

from tests.harness.forkserver import TORCH, ForkServer
from tests.harness.processes import Process, flodl
from tests.training.fsdp_member import digest

FSDP = ForkServer("import torch.distributed.fsdp, torch.distributed.tensor.parallel", TORCH)


@pytest.fixture
def replica(tmp_path):
    """Call it to start the members of a `mesh`, or a plain rank. Each has other first weights."""
    started, numbers = [], itertools.count()

    def start(cluster, mesh=None, host=0, **options):
        env = {"GLOO_SOCKET_IFNAME": "lo"}
        if cluster:
            env |= cluster.env | {"FLODL_RELAY": cluster.relay_addresses[host]}
        if "case" not in options:
            options |= {"replica": next(numbers), "mesh": mesh}
        size, store = math.prod(mesh or [1]), f"file://{tmp_path / secrets.token_hex(4)}"
        for rank in range(size):
            place = mesh and {"init_method": store, "rank": rank, "world_size": size}
            told = json.dumps(options | {"place": place}, default=str)
            started.append(
                Process([sys.executable, "-m", "tests.training.fsdp_member", told], env, FSDP)
            )
        return started[-size:]

    yield start
    for member in started:
        member.kill()


def assert_ended(members, status=0):
    for member in members:
        assert member.wait(90) == status, "\n".join(member.lines[-40:])


def agreed(members, event, part):
    first, *others = (member.wait_for(event)[part] for member in members)
    assert others == [first] * len(others)
    return first


def assert_trained_as_one(members, *, with_warnings=False):
    assert_ended(members)
    weights = agreed(members, "left", "weights")
    assert agreed(members, "counted", "lost") == agreed(members, "counted", "oftener") == []
    assert members[0].wait_for("counted")["gain"] > 0
    assert with_warnings or not [
        x for m in members for x in m.records if x.get("level") == "warning"
    ]
    return weights


def open_once_all_train(gate, members):
    for member in members:
        member.wait_for("under way")
    gate.open()


def exported(state):
    result = flodl("export", state, state / "out.safetensors")
    assert result.returncode == 0, result.stderr
    tensors = load_file(state / "out.safetensors")
    names = (name.partition(".")[2] for name in tensors)
    return dict(zip(names, digest(tensors.values()), strict=True))


def test_two_shards_and_a_plain_replica_end_alike_through_a_kill_and_a_resume(
    cluster, replica, gate, tmp_path
):
    flags = ["--state", tmp_path / "state", "--checkpoint-every", "0.2"]
    daemons = cluster([1, 1], flags=flags)
    first = replica(daemons, [2], gate=gate.path) + replica(daemons, host=1, gate=gate.path)
    at_first = agreed(first, "joined", "weights")
    daemons.controller.wait_for("checkpoint stored")
    for process in [*first, daemons.controller]:
        process.kill()
    stored = exported(tmp_path / "state")

    daemons = cluster([1, 1], flags=flags)
    second = replica(daemons, [2], gate=gate.path) + replica(daemons, host=1, gate=gate.path)
    assert agreed(second, "joined", "optimizer")
    assert agreed(second, "joined", "weights").items() >= stored.items()
    assert stored["embedding.weight"] != at_first["embedding.weight"]
    open_once_all_train(gate, second)
    weights = assert_trained_as_one(second)
    assert weights["base.weight"] == at_first["base.weight"]
    assert (
        exported(tmp_path / "state").items()
        >= {name: each for name, each in weights.items() if name != "head.weight"}.items()
    )


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["AdamW", "Master"])
def test_what_a_group_saves_as_it_breaks_off_is_read_at_any_count_of_shards(
    cluster, replica, gate, tmp_path, optimizer
):
    flags = ["--state", tmp_path / "state"]
    options = {"optimizer": optimizer, "policy": "sync", "gate": gate.path}
    daemons = cluster([1], flags=flags)
    pair = replica(daemons, [2], at={9: "break"}, **options)
    assert_ended(pair)
    daemons.controller.kill()
    stored = exported(tmp_path / "state")
    daemons = cluster([1, 1], flags=flags)
    later = replica(daemons, [3], **options) + replica(daemons, host=1, **options)
    assert agreed(later, "joined", "optimizer") == agreed(pair, "left", "optimizer") != []
    assert agreed(later, "joined", "weights").items() >= stored.items()
    assert agreed(later, "joined", "noise") == agreed(pair, "joined", "noise")
    later[2].wait_for("under way")
    later[2].signal(signal.SIGTERM)
    assert_ended(later[:3])
    gate.open()
    assert_trained_as_one(later[3:], with_warnings=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"policy": "auto", "mixed": True}, {"optimizer": "Master", "by_columns": True}],
    ids=["auto in mixed precision", "columns with master weights"],
)
def test_groups_of_other_sizes_train_together(cluster, replica, options):
    daemons = cluster([1, 1])
    members = replica(daemons, [2], **options) + replica(daemons, [3], 1, **options)
    assert_trained_as_one(members)


@pytest.mark.slow
@pytest.mark.parametrize("wire", ["int8", "sparse"])
def test_a_group_trains_on_during_its_rounds(cluster, replica, wire):
    daemons, options = cluster([1, 1]), {"policy": "async", "wire": wire, "size": 1200, "epochs": 1}
    pair = replica(daemons, [2], **options)
    assert_trained_as_one(pair + replica(daemons, host=1, **options))
    assert pair[0].events("rebase")
    assert bool(pair[0].events("read_sparse")) == (wire == "sparse")


@pytest.mark.slow
def test_a_group_of_replicated_shards_trains_beside_a_plain_rank(cluster, replica):
    daemons = cluster([1, 1])
    assert_trained_as_one(replica(daemons, [2, 2]) + replica(daemons, host=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("donor", "newcomer"),
    [([2], [3]), ([2], None), (None, [2])],
    ids=["shards from shards", "plain from shards", "shards from plain"],
)
def test_a_newcomer_catches_up_from_a_donor_that_trains_on(cluster, replica, gate, donor, newcomer):
    daemons = cluster([1, 0])
    options = {"frozen_rows": 20_001, "fragment": 50_000, "longest_pause_s": 0, "gate": gate.path}
    first = replica(daemons, donor, **options)
    first[0].wait_for("under way")
    late = replica(daemons, newcomer, 1, **options)
    late[0].wait_for("catching up while the others train")
    assert agreed(late, "joined", "optimizer")
    open_once_all_train(gate, late)
    weights = assert_trained_as_one(first + late)
    assert len(late[0].events("catching up while the others train")) == 1
    assert weights["base.weight"] == agreed(first, "joined", "weights")["base.weight"]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1], ids=["first", "other"])
def test_a_group_that_loses_a_member_rejoins_and_no_sample_is_lost(cluster, replica, gate, victim):
    daemons = cluster([1, 1], scale=0.2)
    plain = replica(daemons, gate=gate.path)
    pair = replica(daemons, [2], 1, gate=gate.path)
    pair[victim].wait_for("under way")
    pair[victim].kill()
    assert_ended([pair[1 - victim]], 1)
    again = replica(daemons, [2], 1, gate=gate.path)
    open_once_all_train(gate, again)
    assert_trained_as_one(plain + again, with_warnings=True)


@pytest.mark.slow
def test_nan_in_one_shard_drops_the_window_and_a_thawed_weight_is_shared(cluster, replica, gate):
    daemons = cluster([1, 1])
    pair = replica(daemons, [2], at={2: "thaw", 5: "spoil"}, gate=gate.path)
    plain = replica(daemons, host=1, at={2: "thaw"}, gate=gate.path)
    pair[0].wait_for_text("this rank's window gave NaN")
    gate.open()
    weights = assert_trained_as_one(pair + plain, with_warnings=True)
    assert weights["scale"] != agreed(pair, "joined", "weights")["scale"]


@pytest.mark.slow
def test_a_group_whose_member_fails_loses_no_sample(cluster, replica, gate):
    daemons = cluster([1, 1], scale=0.2)
    plain = replica(daemons, gate=gate.path)
    primary, follower = replica(daemons, [2], 1, at={3: "fail"}, gate=gate.path)
    assert_ended([follower, primary], 1)
    follower.wait_for_text("ValueError: only this member")
    gate.open()
    assert_trained_as_one(plain, with_warnings=True)


@pytest.mark.slow
def test_a_group_with_no_launcher_trains_alone_and_can_stop(replica):
    pair = replica(None, [2], at={9: "stop"})
    assert_ended(pair)
    assert agreed(pair, "left", "weights") != agreed(pair, "joined", "weights")
    assert agreed(pair, "counted", "once") == 9 * 8


@pytest.mark.slow
def test_every_member_hears_each_refusal(cluster, replica):
    daemons = cluster([1])
    pair = replica(daemons, [2], case="refusals")
    assert_ended(pair)
    for member in pair:
        assert "pass the group of its ranks as inner_group" in member.wait_for("no group")["why"]
        assert "sharded over ranks [0, 1], but" in member.wait_for("another group")["why"]
        assert "extra_state/average/0.weight is a DTensor" in member.wait_for("extra")["why"]
        assert "tensor parallelism" in member.wait_for("tensor parallel")["why"]
        assert "tensor parallelism" in member.wait_for("both")["why"]
        assert "fully_shard" in member.wait_for("first version")["why"]
    pair = replica(daemons, [2], at={2: "grow"})
    assert_ended(pair, 1)
    for member in pair:
        member.wait_for_text("has added, removed or resized 'net.gate.further'")


@pytest.mark.slow
def test_an_optimizer_with_a_state_of_local_shards_is_refused_at_its_first_step(replica):
    pair = replica(None, [2], optimizer="Local")
    assert_ended(pair, 1)
    for member in pair:
        member.wait_for_text("ConfigError: The Local's state for 'net.embedding.weight' holds a")
