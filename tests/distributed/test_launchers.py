"""An unchanged DDP script under real launchers, beside gloo."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.harness.namespaces import Network
from tests.harness.processes import FLODL, Process, flodl, wait_until
from tests.rendezvous.kit import LONGEST_S, TORCHRUN, needs_namespaces, processes_of
from tests.test_manual import blocks

SCRIPT = Path(__file__).with_name("ddp_script.py")


def launch(commands, backend, folder, script=SCRIPT, **env):
    env |= {"LAUNCHED_FOR": str(folder), "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(Process([*command, script, backend, folder], env))
            for command in commands
        ]
        for node in nodes:
            stack.callback(node.wait)
            stack.callback(node.popen.terminate)  # which, unlike a kill, ends its ranks too
        for node in nodes:
            assert node.wait(LONGEST_S) == 0, "\n".join(node.lines)
    wait_until(lambda: not processes_of(folder), "nothing is left of the launch", seconds=10)
    return nodes


def assert_same_weights(folder, size):
    for rank in range(size):
        ours, gloos = (torch.load(folder / f"{name}-{rank}.pt") for name in ("flodl", "gloo"))
        torch.testing.assert_close(ours, gloos, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.timeout(600)
@needs_namespaces  # torchrun's store listens on every interface
def test_torchrun_on_one_node_gives_gloos_weights(tmp_path):
    with Network(1) as network:
        command = [*network.on(0), *TORCHRUN, "--nproc-per-node", 3]
        for backend in ("flodl", "gloo"):
            launch([command], backend, tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert_same_weights(tmp_path, 3)


@pytest.mark.slow
@pytest.mark.timeout(600)
@needs_namespaces
def test_torchrun_on_two_nodes_gives_gloos_weights(tmp_path):
    with Network(2) as network:
        flags = ["--nnodes", 2, "--nproc-per-node", 2, "--master-addr", network.addresses[0]]
        commands = [[*network.on(n), *TORCHRUN, *flags, "--node-rank", n] for n in range(2)]
        nodes = launch(commands, "flodl", tmp_path, FLODL_LOG_LEVEL="info")
        launch(commands, "gloo", tmp_path, GLOO_SOCKET_IFNAME="eth0")
    assert_same_weights(tmp_path, 4)
    for node, address in zip(nodes, network.addresses, strict=True):
        (relay,) = node.events("listening for relays")
        assert relay["address"].startswith(address)


@pytest.mark.slow
def test_flodl_run_needs_no_change_to_the_script(tmp_path):
    launch([[*FLODL, "run", "-n", 2]], "flodl", tmp_path)
    first, second = (torch.load(tmp_path / f"flodl-{rank}.pt") for rank in range(2))
    assert torch.equal(first["0.weight"], second["0.weight"])


@pytest.mark.parametrize(("imports", "autoload"), [("flodl_py.distributed", "0"), ("torch", "1")])
def test_either_import_registers_the_name_and_loads_little(imports, autoload):
    code = (
        f"import sys, {imports}, torch.distributed as dist\n"
        "assert dist.is_backend_available('flodl') and 'flodl_py._client' not in sys.modules"
    )
    env = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


@pytest.mark.slow
def test_the_manuals_example_runs_and_may_leave_out_its_last_line(tmp_path):
    (example,) = blocks("docs/distributed.md", "python")
    for text in (example, example.removesuffix("dist.destroy_process_group()\n")):
        (tmp_path / "example.py").write_text(text)
        result = flodl("run", "-n", 2, tmp_path / "example.py")
        assert result.returncode == 0 and "rank lost" not in result.stderr, result.stderr


CRASHES_ONCE = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group(sys.argv[1])
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
    os._exit(1)
dist.all_reduce(count := torch.ones(1))
os.write(1, b"counted %d\\n" % count)
"""


@pytest.mark.slow
@needs_namespaces
def test_torchrun_can_restart_its_ranks(tmp_path):
    (script := tmp_path / "crashes_once.py").write_text(CRASHES_ONCE)
    with Network(1) as network:
        command = [*network.on(0), *TORCHRUN, "--nproc-per-node", 2, "--max-restarts", 1]
        (node,) = launch([command], "flodl", tmp_path, script)
    assert node.lines.count("counted 2") == 2
