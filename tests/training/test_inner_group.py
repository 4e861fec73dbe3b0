"""A DDP group is one replica: it shares out its batches, syncs as one, and fails as one."""

import json
import secrets
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import flodl_py
from tests.harness.forkserver import TORCH
from tests.harness.processes import Process, flodl
from tests.training import ddp_member
from tests.training.ddp_member import EPOCHS, SIZE
from tests.training.kit import counted_once, mlp

MEMBER = ["-m", "tests.training.ddp_member"]


def start_pair(cluster, tmp_path, case, host=0, **options):
    store = f"file://{tmp_path / secrets.token_hex(4)}"
    env = cluster.env | {"FLODL_RELAY": cluster.relay_addresses[host], "GLOO_SOCKET_IFNAME": "lo"}
    members = []
    for rank in range(2):
        told = {"case": case, "store": store, "place": {"rank": rank, "world_size": 2}, **options}
        command = [sys.executable, *MEMBER, json.dumps(told)]
        members.append(Process(command, env | {"RANK": str(rank)}, TORCH))
    return members


@pytest.fixture
def pairs(tmp_path):
    started = []

    def start(cluster, case, **options):
        started.extend(start_pair(cluster, tmp_path, case, **options))
        return started[-2:]

    yield start
    for member in started:
        member.kill()


def results(folder, count):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]


def assert_in_step(first, second):
    assert first["rank"] == second["rank"]
    repeats = 0
    for (ours, rate), (theirs, their_rate) in zip(first["steps"], second["steps"], strict=True):
        assert (rate, len(ours)) == (their_rate, len(theirs))
        repeats += len(set(ours) & set(theirs))
    assert repeats <= EPOCHS


def test_two_ddp_pairs_train_together_under_torchrun(tmp_path):
    told = json.dumps({"case": "tally", "folder": str(tmp_path), "sharded": True})
    launch = ["torch.distributed.run", "--nproc-per-node=4", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch += ["--start-method=fork", "--run-path", ddp_member.__file__]  # no imports again
    with Process([sys.executable, "-m", *launch, told], {"GLOO_SOCKET_IFNAME": "lo"}, TORCH) as run:
        assert run.wait(150) == 0, "\n".join(run.lines)
    found = results(tmp_path, 4)
    assert all(each["sums"] == found[0]["sums"] for each in found)
    assert counted_once(found[0]["sums"]) == (list(range(SIZE * EPOCHS)), [])
    assert_in_step(*found[:2])
    assert_in_step(*found[2:])
    assert {found[0]["rank"], found[2]["rank"]} == {0, 1}
    assert min(len(each["steps"]) for each in found) > 0
    assert sum(each["is_leader"] for each in found) == 1
    assert [each["rate"] for each in found] == pytest.approx([0.5] * 4)


@pytest.mark.slow
def test_a_pair_that_loses_a_member_loses_no_sample(cluster, pairs, gate, tmp_path):
    daemons = cluster([1, 1])
    common = {"folder": str(tmp_path), "gate": str(gate.path), "policy": "async"}
    survivors = pairs(daemons, "tally", **common)
    primary, follower = pairs(daemons, "tally", host=1, draws=12_000.0, **common)
    follower.wait_for("under way")
    follower.kill()
    assert primary.wait() == 1
    gate.open()
    assert [member.wait() for member in survivors] == [0, 0]
    first, second = results(tmp_path, 2)
    assert first["sums"] == second["sums"]
    assert counted_once(first["sums"]) == (list(range(SIZE * EPOCHS)), [])
    assert_in_step(first, second)


@pytest.mark.slow
def test_a_signal_to_one_member_drains_the_pair_and_all_its_members_resume(
    cluster, pairs, tmp_path
):
    daemons = cluster([1], flags=["--state", tmp_path / "state"])
    first = pairs(daemons, "until_stopped")
    first[1].wait_for("under way")
    first[1].signal(signal.SIGTERM)
    assert [member.wait() for member in first] == [0, 0]

    second = pairs(daemons, "until_stopped")
    primary, follower = (member.wait_for("joined") for member in second)
    assert primary == follower
    assert primary["steps"] >= 30
    assert len(primary["moments"]) == 2
    assert [member.wait_for("under way")["behind"] for member in second] == [0, 0]
    assert "1 rank left" in flodl("stop", "--controller", daemons.address, env=daemons.env).stdout
    assert [member.wait() for member in second] == [0, 0]
    assert flodl("export", tmp_path / "state", tmp_path / "out.safetensors").returncode == 0
    assert set(load_file(tmp_path / "out.safetensors")) == {"weight", "bias"}


def test_every_member_fails_if_the_state_cannot_be_saved(cluster, pairs, tmp_path, monkeypatch):
    (tmp_path / "runs").write_text("in the way")
    monkeypatch.setenv("FLODL_RESCUE_DIR", str(tmp_path / "runs"))
    members = pairs(cluster([1]), "until_stopped")
    members[1].wait_for("under way")
    members[1].signal(signal.SIGTERM)
    assert [member.wait() for member in members] == [1, 1]


@pytest.mark.slow
def test_a_frozen_member_fails_its_group_after_the_groups_own_timeout(cluster, pairs):
    primary, _ = pairs(cluster([1]), "freeze")
    assert primary.wait() == 1
    primary.wait_for_text("A member of this inner_group is gone or frozen")


@pytest.mark.slow
def test_unequal_streams_end_together_and_every_member_hears_each_refusal(cluster, pairs):
    members = pairs(cluster([1]), "odd_cases")
    assert [member.wait() for member in members] == [0, 0], members[0].lines
    assert members[0].wait_for("streamed") == members[1].wait_for("streamed")
    for member in members:
        assert member.wait_for("streamed")["counts"] == [10, 10]
        assert "inner_group=model.process_group" in member.wait_for("unnamed")["why"]
        assert "one batch size, but have [1, 2]" in member.wait_for("unequal")["why"]
        assert "A run's name must" in member.wait_for("shared")["why"]


def test_what_is_no_group_is_refused():
    model = mlp()
    optimizer, loader = torch.optim.SGD(model.parameters()), DataLoader(range(4))
    with pytest.raises(flodl_py.ConfigError, match="inner_group must be"):
        flodl_py.join(model, optimizer, loader, inner_group=[0, 1])
