"""Two hosts have no majority without each other, and losing either costs at most a window."""

import contextlib
import json
import secrets

import pytest
from safetensors.torch import load_file

from tests.failures.three_hosts import said
from tests.harness.namespaces import Network, namespaces_work
from tests.harness.processes import FLODL, Process, flodl, pasted, wait_until
from tests.training.kit import counted_once

SIZE = 4000
SCRIPT = f"""
import sys
from tests.training.kit import *
torch.set_num_threads(1)
gate, told = Gate(sys.argv[1]), [0]
def after_batch(rank):
    if (done := rank.progress.ledger.samples) > told[-1]:
        told.append(done)
        say("committed", samples=done, ranks=len(rank.progress.ledger.workers))
    gate()
Tallying({SIZE}).train(after_batch)
"""


def committed(launcher, ranks):
    return [each["samples"] for each in said(launcher, "committed") if each["ranks"] == ranks]


def assert_exports_each_sample_once(state):
    done = flodl("export", state, state / "out")
    assert done.returncode == 0, done.stderr
    assert counted_once(load_file(state / "out")["sums"]) == (list(range(SIZE)), [])


@pytest.mark.slow
@pytest.mark.skipif(not namespaces_work(), reason="needs network namespaces")
@pytest.mark.parametrize(("lost", "stands_by"), [(0, False), (0, True), (1, True)])
def test_the_run_is_finished_on_whichever_host_is_left(tmp_path, lost, stands_by):
    (script := tmp_path / "my train.py").write_text(SCRIPT)
    gate, state, own_disk = tmp_path / "gate", tmp_path / "state", tmp_path / "own disk"
    with Network(2) as network, contextlib.ExitStack() as stack:
        shell = {"FLODL_SALT": secrets.token_hex(16), "FLODL_NET_TIMEOUT_SCALE": "0.25"}
        shell["FLODL_CONTROLLER"] = f"{network.addresses[0]}:1337"

        def start(host, command, **more):
            own = {"XDG_STATE_HOME": f"{tmp_path}/{host}", "FLODL_RESCUE_DIR": f"{own_disk}{host}"}
            return stack.enter_context(Process([*network.on(host), *command], shell | own | more))

        flags = ["--world-size", 2, "--state", state, "--checkpoint-every", 3600]
        start(0, [*FLODL, "controller", *flags])
        standby = ["--state", tmp_path / "copy"] * stands_by
        launchers = [
            start(host, [*FLODL, "run", "-n", 1, f"--name=h{host}", *standby * host, script, gate])
            for host in range(2)
        ]
        gone, left = launchers[lost], launchers[1 - lost]
        wait_until(lambda: len(committed(left, 2)) > 2, "both train", 120)
        network.plug(lost, False)
        if lost == 1:
            wait_until(lambda: committed(left, 1), "the controller's host trains on")
            assert committed(left, 1)[0] > max(committed(gone, 2))
            gate.touch()
            assert left.wait() == 0
            assert_exports_each_sample_once(state)
            return
        assert left.wait(120) == 1
        saved = json.loads(left.wait_for_text("saved the state on this").partition("] ")[2])
        # Only the window in which the cut came can have been committed unseen by this host.
        assert saved["samples"] >= max(committed(left, 2)[-1], committed(gone, 2)[-2])
        gate.touch()
        again = start(1, pasted(saved["command"]), FLODL_NET_TIMEOUT_SCALE="1")
        assert again.wait(120) == 0, again.lines
        assert f'"samples": {saved["samples"]},' in again.wait_for_text("resumed from a checkpoint")
        assert_exports_each_sample_once(tmp_path / saved["folder"])
