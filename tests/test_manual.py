"""The manual's examples run. Those of the other pages are with their subjects' tests."""

import contextlib
import inspect
import os
import re
import sys
from pathlib import Path

import pytest

import flodl_py
from flodl_py._cli.settings import controller_settings, relay_settings
from tests.harness.forkserver import TORCH
from tests.harness.namespaces import Network, namespaces_work
from tests.harness.processes import ROOT, Process, wait_until


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/training.md", "docs/data.md", "docs/api.md", "docs/failures.md"]
)
def test_the_python_examples_run_on_two_ranks(cluster, tmp_path, page):
    """As under `flodl run`, whose ranks would each spend seconds on importing torch."""
    examples = blocks(page, "python")
    assert examples
    for script in examples if "training" in page else ["\n".join(examples)]:  # each is a whole run
        (path := tmp_path / "example.py").write_text(script)
        hosts = cluster([2])
        env = hosts.env | {"FLODL_RELAY": hosts.relay_of(0), "WORLD_SIZE": "2"}
        command = [sys.executable, path]
        ranks = [hosts.own(Process(command, env | {"RANK": rank}, TORCH)) for rank in "01"]
        assert [rank.wait() for rank in ranks] == [0, 0], [rank.lines for rank in ranks]


def test_the_sample_configs_load_with_every_option_switched_on(tmp_path):
    for role in ("controller", "relay"):
        text = (ROOT / "services" / role / f"{role}.toml").read_text()
        (tmp_path / role).write_text(re.sub(r"^# (\w+ = )", r"\1", text, flags=re.M))
    controller = controller_settings(tmp_path / "controller")
    relay = relay_settings(tmp_path / "relay")
    assert (controller.world_size, controller.max_wait_s, relay.name) == (4, 600, "north")
    assert controller.salt_file == relay.salt_file


def test_every_link_leads_somewhere():
    links = 0
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")):
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target, links = page.parent / file if file else page, links + 1
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                heads = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", head).replace(" ", "-") for head in heads]
                assert anchor in slugs, f"{page.name} links to {file}#{anchor}"
    assert links > 50


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1], ids=["DDP", "FSDP2"])
def test_the_example_of_an_inner_group_runs_under_torchrun(tmp_path, index):
    example = blocks("docs/launchers.md", "python")[index]
    (tmp_path / "example.py").write_text(example)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with Process([*launch, tmp_path / "example.py"], {"GLOO_SOCKET_IFNAME": "lo"}) as run:
        assert run.wait(150) == 0, "\n".join(run.lines)


# The example on a short text. It would end before anyone saw it, so it waits for the file `seen`.
BRIEFLY = f"""
import os, runpy, sys, time, flodl_py
def join(*arguments, real=flodl_py.join, **options):
    run = real(*arguments, **options)
    while not os.path.exists("seen"):
        time.sleep(0.05)
    return run
flodl_py.join = join
sys.argv += ["--epochs", "1", "--text", {str(ROOT / "README.md")!r}]
runpy.run_path({str(ROOT / "examples/train_lm.py")!r}, run_name="__main__")
"""


@pytest.mark.timeout(600)
@pytest.mark.skipif(not namespaces_work(), reason="needs network namespaces")
@pytest.mark.parametrize("length", ["briefly", pytest.param("in full", marks=pytest.mark.slow)])
def test_the_readmes_commands_train_on_two_machines(tmp_path, length):
    (block,) = (block for block in blocks("README.md", "sh") if "flodl doctor" in block)
    serve, invite, doctor, train, status, export = block.splitlines()
    if length == "briefly":
        (tmp_path / "examples").mkdir()
        (tmp_path / "examples/train_lm.py").write_text(BRIEFLY)
    else:
        (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    with Network(2) as network, contextlib.ExitStack() as stack:

        def start(host, line):
            line = line.replace("node1:", f"{network.addresses[0]}:")
            shell = ["bash", "-ec", f'cd "$0"\nexec {line}', tmp_path]
            config = {"XDG_CONFIG_HOME": str(tmp_path / f"config-{host}")}
            return stack.enter_context(Process([*network.on(host), *shell], env | config))

        def output(host, line):
            process = start(host, line)
            assert process.wait() == 0, process.lines
            return "\n".join(process.lines)

        controller = start(0, serve)
        controller.wait_for("run this on each machine")
        output(1, output(0, invite))
        assert "sync time" in output(1, doctor)
        launchers = [start(host, train) for host in range(2)]
        controller.wait_for("run formed", seconds=300)
        wait_until(lambda: "2 ranks on 2 hosts" in output(1, status), "the run has formed")
        (tmp_path / "seen").touch()
        assert [launcher.wait(500) for launcher in launchers] == [0, 0]
        assert len({each.wait_for_text("sha256").split()[-1] for each in launchers}) == 1
        output(0, export)
    assert (tmp_path / "model.safetensors").stat().st_size > 10**6


def test_the_table_of_collectives_names_their_parameters():
    section = (ROOT / "docs/api.md").read_text().split("## Collectives")[1].split("\n#")[0]
    rows = re.findall(r"^\| `(\w+)\((.*?)\)` \|", section, re.M)
    assert len(rows) > 5
    for name, listed in rows:
        _, *parameters = inspect.signature(getattr(flodl_py.Group, name)).parameters
        assert re.findall(r"(?:^|, )(\w+)", listed) == parameters
