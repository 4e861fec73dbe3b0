"""Checkpoints: when they are taken, resuming from them, and what a bad disk does to them."""

import contextlib
import json
import shutil
import signal

import psutil
import pytest
import safetensors.torch
import torch

import flodl_py
from flodl_py.placement import Omit, PlacementPlan, Shard, load
from tests.harness.cluster import each, in_background
from tests.harness.processes import FLODL, Process, flodl, wait_until
from tests.release.learners import STOP, Learner
from tests.release.processes import SAMPLES
from tests.training.kit import Tallying, counted_once

VERSION_1 = SAMPLES / "checkpoint_version_1"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def checkpoints(state, run="default"):
    return sorted((state / "runs" / run).iterdir())


def test_a_resumed_training_ends_as_if_it_had_never_stopped(host, state, monkeypatch, capsys):
    host(1, flags=["--state", state])
    whole = Learner().train()
    monkeypatch.setenv("FLODL_RUN", "second try")
    first = Learner().train(stop_after=STOP)
    second = Learner(seed=1).train()
    assert "resumed from a checkpoint" in capsys.readouterr().err
    assert first.seen + second.seen == whole.seen
    torch.testing.assert_close(second.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert second.model[3].weight is second.model[1].weight
    assert second.extra == whole.extra


def test_export_writes_what_load_state_dict_and_placement_take(host, state, tmp_path):
    host(1, flags=["--state", state])
    trained, file = Learner().train().model, tmp_path / "out.safetensors"
    done = flodl("export", state, file)
    assert (done.returncode, done.stderr) == (0, "")
    assert "finished run 'default'" in done.stdout
    fresh = Learner(seed=5).model
    fresh.load_state_dict(safetensors.torch.load_file(file))
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)
    plan = PlacementPlan(rank=1, world_size=2, default=Omit())
    plan.add("3.weight", Shard(axis=1, index=1, parts=2))
    assert (load(file, plan)["3.weight"] == trained[3].weight.detach().numpy()[:, 4:]).all()

    for arguments, words in [
        ([tmp_path / "nowhere", file], "holds no checkpoint"),
        ([state, file, "--run", "other"], "It holds 'default'"),
        ([state, file, "--run", "../x"], "A run's name must"),
        ([state, tmp_path / "no" / "out"], "Cannot write"),
        ([state, checkpoints(state)[-1] / "model.safetensors"], "among the run's own"),
    ]:
        refused = flodl("export", *arguments)
        assert refused.returncode == 2
        assert words in refused.stderr


def test_a_finished_run_is_refused_at_once_and_never_overwritten(host, state, monkeypatch):
    host(2, flags=["--state", state])
    each([Tallying(40), Tallying(40)], Tallying.train)
    before = checkpoints(state)
    with pytest.raises(flodl_py.ConfigError, match=r"'default' has finished.*--run"):
        Tallying(40).train()  # alone, so no run forms
    assert checkpoints(state) == before
    monkeypatch.setenv("FLODL_RUN", "next")
    each([Tallying(40), Tallying(40)], Tallying.train)[0].assert_each_counted_once()


@pytest.mark.parametrize(
    ("name", "harm", "words"),
    [
        ("model.safetensors", lambda data: data[:-1], "is damaged: it has"),
        ("training.safetensors", lambda data: data[:-1] + b"x", "checksum does not match"),
        ("training.json", None, "cannot be read"),
        ("manifest.json", lambda data: data.replace(b"false", b"true "), "checksum does not match"),
        ("manifest.json", lambda data: data.replace(b'"version":1', b'"version":9'), "version 9"),
        ("manifest.json", None, "has lost its manifest.json"),
    ],
)
def test_a_damaged_file_is_named_and_the_checkpoint_before_it_is_kept(
    host, state, name, harm, words
):
    folder = state / "runs" / "default"
    good, bad = (shutil.copytree(VERSION_1, folder / f"checkpoint-00000{n}") for n in (1, 2))
    if harm:
        (bad / name).write_bytes(harm((bad / name).read_bytes()))
    else:
        (bad / name).unlink()
    host(1, flags=["--state", state])
    with pytest.raises(flodl_py.ConfigError, match=f"{words}.*go back to {good.name}"):
        Learner().train()
    assert checkpoints(state) == [good, bad]
    shutil.rmtree(bad)
    assert len(Learner().train().seen) == 48 - STOP


def test_a_checkpoint_of_another_model_is_refused_by_tensor_name(host, state):
    shutil.copytree(VERSION_1, state / "runs" / "default" / "checkpoint-000001")
    host(1, flags=["--state", state])
    with pytest.raises(
        flodl_py.SchemaMismatchError, match=r"'narrow' is missing.*checkpoint-000001"
    ):
        Tallying(96).train()


def test_checkpoints_come_on_request_and_a_full_disk_leaves_the_last_good_one(host, state, gate):
    hosts = host(1, flags=["--state", state, "--checkpoint-every", 3600])

    def ask():
        return flodl("checkpoint", "--controller", hosts.address, env=hosts.env)

    assert "No training is running" in ask().stderr
    rank = Tallying(16_000, batch=16)
    training = in_background(rank.train, gate)
    hosts.controller.wait_for("run formed")
    stored = ask()
    assert stored.stdout.splitlines() == list(map(str, checkpoints(state)))

    controller, unlimited = psutil.Process(hosts.controller.pid), psutil.RLIM_INFINITY
    controller.rlimit(psutil.RLIMIT_FSIZE, (100_000, unlimited))  # writes fail as on a full disk
    refused = ask()
    assert refused.returncode == 2
    assert "File too large. The last good one is untouched" in refused.stderr
    wait_until(lambda: stored.stdout.splitlines() == list(map(str, checkpoints(state))), "tidy")
    controller.rlimit(psutil.RLIMIT_FSIZE, (unlimited, unlimited))
    assert ask().returncode == 0
    gate.open()
    training.result(60).assert_each_counted_once()
    assert [path.name for path in checkpoints(state)] == ["checkpoint-000002", "checkpoint-000003"]


def test_a_controller_without_a_state_folder_says_so(host):
    hosts = host(1)
    refused = flodl("checkpoint", "--controller", hosts.address, env=hosts.env)
    assert refused.returncode == 2
    assert "Start it with --state" in refused.stderr


SCRIPT = """
import sys
from tests.training.kit import *
torch.set_num_threads(1)
rank = Tallying(4000, loader={"num_workers": 1}).train(report_windows(Gate(sys.argv[1])))
print("batches", len(rank.batches))
"""


@pytest.mark.slow
def test_the_same_command_resumes_after_every_process_is_killed_or_drained(state, gate, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)

    def launch(ranks, every_s):
        flags = ["-n", ranks, "--state", state, "--checkpoint-every", every_s, "--stop-grace", 60]
        return stack.enter_context(Process([*FLODL, "run", *flags, script, gate.path]))

    def samples_stored():
        header = json.loads((checkpoints(state)[-1] / "training.json").read_text())["header"]
        return header["progress"]["ledger"]["done"]

    with contextlib.ExitStack() as stack:
        first = launch(2, 0.2)
        first.wait_for("checkpoint stored", 3)
        everyone = psutil.Process(first.pid).children(recursive=True)
        first.kill()
        for process in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

        second = launch(3, 3600)
        second.wait_for_text("resumed from a checkpoint")
        before = samples_stored()
        second.wait_for_text('"window"')
        second.signal(signal.SIGTERM)
        assert second.wait() == 0
        assert samples_stored() > before > 0

        gate.open()
        left, third = 4000 - samples_stored(), launch(1, 3600)
        assert third.wait() == 0
        assert f"[rank 0] batches {left // 4}" in third.lines

        again = launch(1, 3600)
        assert again.wait() == 2
        assert "has finished" in again.lines[-1]
    assert flodl("export", state, tmp_path / "out").returncode == 0
    sums = safetensors.torch.load_file(tmp_path / "out")["sums"]
    assert counted_once(sums) == (list(range(4000)), [])
