"""The Dockerfile's steps, and then each file's own commands, as processes in namespaces."""

import contextlib
import json
import re
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy import files
from tests.deploy.builder import Builder
from tests.deploy.containers import Container, hosts_file
from tests.deploy.engines import compose_up, start_pod
from tests.harness.namespaces import Network, can_unshare, namespaces_work
from tests.harness.processes import PATIENCE_S, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(
        not (namespaces_work() and can_unshare("--pid", "--ipc", "--uts", "--fork")),
        reason="needs root, to make namespaces",
    ),
]
SALT = secrets.token_hex(16)
TRAINING_S = 400
GET = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], timeout=10)
connection.request("GET", sys.argv[2])
response = connection.getresponse()
print(response.read().decode())
sys.exit(response.status != 200)
"""


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    yield Builder(folder)
    shutil.rmtree(folder)


@pytest.fixture
def daemon_image(builder):
    return builder.build(files.default_stage())


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def get(host, address, path):
    command = [*host, sys.executable, "-c", GET, address, path]
    return subprocess.check_output(command, text=True, timeout=PATIENCE_S)


def status(controller):
    result = controller.execute("flodl", "status", "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def wait_for_training(controller, ranks):
    def has_trained():
        assert all(rank.popen.poll() is None for rank in ranks), [rank.lines for rank in ranks]
        trained = [rank["samples"] for rank in status(controller)["ranks"]]
        return len(trained) == len(ranks) and all(trained)

    controller.wait_for("listening")
    wait_until(has_trained, "every rank has a committed window", TRAINING_S)


def stop(containers):
    for container in containers:
        container.inside.terminate()
    for container in containers:
        container.assert_exits_0()


def test_the_default_image_has_no_torch_no_sources_and_is_not_root(daemon_image):
    script = (
        "import importlib.util, os, flodl_py\n"
        "print(os.getuid() > 0, importlib.util.find_spec('torch'), os.path.exists('/src'))"
    )
    with Container(daemon_image, ["python", "-c", script]) as container:
        container.assert_exits_0()
    assert container.lines == ["True None False"]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++, to lend to the image")
def test_a_rank_can_compile_in_its_read_only_container(builder, tmp_path):
    service = files.compose_services({"FLODL_SALT": SALT})["north-rank"]
    script = "import torch; print(torch.compile(lambda x: x * 2 + 1)(torch.ones(2)).tolist())"
    (volume := tmp_path / "volume").mkdir()
    volume.chmod(0o1777)
    binds = [(volume, each.split(":")[1], "rw") for each in service["volumes"]]
    confined = {"binds": binds, "read_only": service["read_only"]}
    with Container(builder.build("rank"), ["python", "-c", script], **confined) as container:
        container.assert_exits_0(TRAINING_S)
    assert container.lines[-1] == "[3.0, 3.0]"


def test_the_health_check_passes_only_while_the_daemon_answers(daemon_image, stack):
    network = stack.enter_context(Network(1))
    command = [*daemon_image.entrypoint, "controller", "--world-size", "1"]
    controller = stack.enter_context(Container(daemon_image, command, network=network.on(0)))
    controller.wait_for("listening")
    assert controller.check_health().returncode == 0

    controller.inside.send_signal(signal.SIGSTOP)
    frozen = controller.check_health()
    assert (frozen.returncode, "timed out" in frozen.stderr) == (1, True)

    controller.inside.send_signal(signal.SIGCONT)
    stop([controller])
    with Container(daemon_image, daemon_image.health_check, network=network.on(0)) as check:
        assert check.wait() == 1
        check.wait_for_text("refused")


def test_the_compose_file_trains_stops_and_resumes(builder, stack, tmp_path):
    services = files.compose_services({"FLODL_SALT": SALT, "EPOCHS": "1"})
    relay_of = {
        name: service["network_mode"].removeprefix("service:")
        for name, service in services.items()
        if "network_mode" in service
    }
    assert len(set(relay_of.values())) == 2
    network = stack.enter_context(Network(len(services) - len(relay_of)))

    up = compose_up(services, builder, network, tmp_path, stack)
    wait_for_training(up["controller"], [up[name] for name in relay_of])
    for rank, relay in ((up[rank], up[relay]) for rank, relay in relay_of.items()):
        kinds = ("net", "mnt", "pid", "ipc", "uts")
        assert [kind for kind in kinds if rank.namespace(kind) == relay.namespace(kind)] == ["net"]
        assert "/dev/shm/" in Path(f"/proc/{rank.inside.pid}/maps").read_text()
    stop([up[name] for name in relay_of])
    stop([up[name] for name in relay_of.values()])
    stop([up["controller"]])

    up = compose_up(services, builder, network, tmp_path, stack)
    results = set()
    for name in relay_of:
        up[name].assert_exits_0(TRAINING_S)
        results.add(re.search(r"-> (\S+), weights sha256 (\w+)", up[name].lines[-1]).groups())
    assert any(up[name].events("resumed from a checkpoint") for name in relay_of)
    ((loss, _),) = results
    assert float(loss) < 3  # it starts above 5.5
    for name in ("controller", *relay_of.values()):
        assert up[name].check_health().returncode == 0
    (published,) = [x for x in services["controller"]["ports"] if x.startswith("127.0.0.1:")]
    address = f"{network.addresses[0]}:{published.split(':')[-1]}"
    assert "<html" in get(network.on(1), address, "/")
    state = services["controller"]["command"][-1]
    exported = up["controller"].execute("flodl", "export", state, f"{state}/model.safetensors")
    assert exported.returncode == 0, exported.stderr


def test_the_pods_pass_their_probes_and_train_on_through_the_standby_until_evicted(
    builder, stack, tmp_path
):
    images = {"flodl": builder.build(files.default_stage()), "flodl-rank": builder.build("rank")}
    (secret,) = files.kustomization()["secretGenerator"]
    salts = {secret["name"]: dict.fromkeys(secret["files"], SALT)}
    count = files.manifests()["Job"]["spec"]["parallelism"]
    specs = [
        files.pod_of("Deployment"),
        files.pod_of("StatefulSet"),
        *[files.pod_of("Job")] * count,
    ]
    network = stack.enter_context(Network(len(specs)))
    service = files.manifests()["Service"]["metadata"]["name"]
    names = hosts_file(tmp_path, {service: network.addresses[0]})
    pods = [
        start_pod(spec, f"pod-{host}", images, salts, network.on(host), names, tmp_path, stack)
        for host, spec in enumerate(specs)
    ]
    controller, standby = pods[0]["controller"], pods[1]["standby"]
    ranks = [pod["rank"] for pod in pods[2:]]
    wait_for_training(controller, ranks)

    for host, spec in enumerate(specs):
        daemon = files.containers_of(spec)[0]
        for probe in (daemon[kind]["httpGet"] for kind in ("startupProbe", "livenessProbe")):
            address = f"{network.addresses[host]}:{probe['port']}"
            assert get(network.on(host - 1), address, probe["path"]).strip()
    assert {host["name"] for host in status(controller)["hosts"]} == {"pod-1", "pod-2", "pod-3"}

    controller.kill()
    standby.wait_for("taking over as the controller")
    standby.wait_for("checkpoint stored", seconds=TRAINING_S)
    earlier = len(standby.events("checkpoint stored"))
    for rank in ranks:
        rank.inside.terminate()
    assert [rank.wait() for rank in ranks] == [files.status_on_sigterm()] * count != [0] * count
    standby.wait_for("checkpoint stored", earlier + 1, finished=False)


def test_the_units_commands_run_with_the_sample_configs(daemon_image, stack, tmp_path):
    """The image has flodl where the units expect it, and a user who owns their state folder."""
    network = stack.enter_context(Network(len(files.ROLES)))
    names = hosts_file(tmp_path, {"node1": network.addresses[0]})
    (tmp_path / "salt").write_text(SALT)
    daemons = []
    for host, role in enumerate(files.ROLES):
        unit = files.unit_path(role)
        credential = files.unit_setting(role, "LoadCredential")[0].split(":")[0]
        container = Container(
            daemon_image,
            files.unit_setting(role, "ExecStart"),
            {"FLODL_STATUS": ""}
            | dict(each.split("=") for each in files.unit_setting(role, "Environment")),
            network=network.on(host),
            binds=[
                names,
                (unit.parent, "/etc/flodl", "ro"),
                (tmp_path / "salt", f"/run/credentials/{unit.name}/{credential}", "ro"),
            ],
            tmpfs=[f"/var/lib/{files.unit_setting(role, 'StateDirectory')[0]}"],
            read_only=True,
        )
        daemons.append(stack.enter_context(container))
    daemons[1].wait_for("controller connected")
    stop(daemons)
