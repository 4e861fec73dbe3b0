"""Each file passes its engine's validator, and a broken copy of it does not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy import files
from tests.harness.namespaces import can_unshare
from tests.harness.processes import PATIENCE_S, ROOT

SALT = "0123456789abcdef" * 2


def run(*command, env=None):
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_S,
    )


def program(name):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


def edited(path, folder, old, new):
    text = path.read_text()
    assert old in text
    (folder / path.name).write_text(text.replace(old, new))
    return folder / path.name


def assert_passes(result):
    assert result.returncode == 0, result.stdout


def assert_refused(result, reason):
    assert result.returncode != 0
    assert reason in result.stdout


def test_the_compose_file_is_valid_and_needs_a_salt(tmp_path):
    has_plugin = shutil.which("docker") and not run("docker", "compose", "version").returncode
    compose = ["docker", "compose"] if has_plugin else [program("docker-compose")]

    def validate(path, salt):
        return run(*compose, "--file", path, "config", "--quiet", env={"FLODL_SALT": salt})

    assert_passes(validate(files.COMPOSE, SALT))
    assert_refused(validate(files.COMPOSE, ""), "FLODL_SALT")
    assert_refused(validate(edited(files.COMPOSE, tmp_path, "shm_size", "shm"), SALT), "shm")
    both = ["--file", files.COMPOSE, "--file", files.COMPOSE.with_name("compose.gpu.yaml")]
    services = yaml.safe_load(run(*compose, *both, "config", env={"FLODL_SALT": SALT}).stdout)
    reserved = [
        (device["capabilities"], device["device_ids"])
        for name, service in services["services"].items()
        if name.endswith("-rank")
        for device in service["deploy"]["resources"]["reservations"]["devices"]
    ]
    assert reserved == [(["gpu"], ["0"]), (["gpu"], ["1"])]


@pytest.mark.parametrize("name", files.kustomization()["resources"])
def test_the_manifests_are_valid_for_the_oldest_kubernetes_with_sidecars(tmp_path, name):
    validator = [program("kubernetes-validate"), "--strict", "--kubernetes-version", "1.29"]
    result = run(*validator, files.KUBERNETES / name)
    assert_passes(result)
    assert "WARN" not in result.stdout  # which is all that an unknown kind gets
    broken = edited(files.KUBERNETES / name, tmp_path, "livenessProbe", "lifeProbe")
    assert_refused(run(*validator, broken), "lifeProbe")


def test_kustomize_needs_a_salt_and_makes_the_secret_that_the_pods_mount(tmp_path):
    # Some builds of kubectl ask a cluster for its version before they do anything.
    offline = ["unshare", "--net"] * can_unshare("--net")
    for path in files.KUBERNETES.glob("*.yaml"):
        shutil.copy(path, tmp_path)

    def kustomize():
        return run(
            *offline, program("kubectl"), "kustomize", tmp_path, env={"KUBECONFIG": os.devnull}
        )

    assert_refused(kustomize(), "salt: no such file")
    (tmp_path / "salt").write_text(SALT)
    assert_passes(result := kustomize())
    made = {each["kind"]: each for each in yaml.safe_load_all(result.stdout)}
    for kind in ("Deployment", "StatefulSet", "Job"):
        pod = made[kind]["spec"]["template"]["spec"]
        mounted = [each["secret"]["secretName"] for each in pod["volumes"] if "secret" in each]
        assert mounted == [made["Secret"]["metadata"]["name"]]
        assert all("/" in container["image"] for container in files.containers_of(pod))


def test_the_manifests_agree_with_each_other():
    made = files.manifests()
    service, job = made["Service"]["spec"], made["Job"]["spec"]
    template = made["Deployment"]["spec"]["template"]
    (controller,) = template["spec"]["containers"]
    (relay,) = job["template"]["spec"]["initContainers"]
    (port,) = service["ports"]
    assert service["selector"] == template["metadata"]["labels"]
    assert {"name": port["targetPort"], "containerPort": port["port"]} in controller["ports"]
    assert f"{made['Service']['metadata']['name']}:{port['port']}" in relay["args"]
    assert relay["restartPolicy"] == "Always"  # or the rank would wait for it to exit
    world_size = controller["args"][controller["args"].index("--world-size") + 1]
    assert int(world_size) == job["parallelism"]
    claim = {"claimName": made["PersistentVolumeClaim"]["metadata"]["name"]}
    assert claim in [volume.get("persistentVolumeClaim") for volume in template["spec"]["volumes"]]


@pytest.mark.parametrize("role", files.ROLES)
def test_the_units_are_valid(tmp_path, role):
    verify = [program("systemd-analyze"), "verify", "--recursive-errors=no"]
    # It checks that the program exists.
    installed = files.unit_setting(role, "ExecStart")[0]
    unit = edited(files.unit_path(role), tmp_path, installed, sys.executable)
    result = run(*verify, unit)
    assert (result.returncode, result.stdout) == (0, "")
    assert "ProtectHouse" in run(*verify, edited(unit, tmp_path, "Home", "House")).stdout


@pytest.mark.parametrize("role", files.ROLES)
def test_the_units_are_confined(tmp_path, role):
    security = [program("systemd-analyze"), "security", "--offline=true", "--threshold=20"]
    assert_passes(run(*security, files.unit_path(role)))
    as_root = edited(files.unit_path(role), tmp_path, "DynamicUser=yes", "")
    assert_refused(run(*security, as_root), "Overall exposure")


@pytest.mark.parametrize("script", [files.SBATCH, ROOT / ".ci" / "run"], ids=lambda x: x.name)
def test_the_shell_scripts_pass_shellcheck(tmp_path, script):
    assert_passes(run(program("shellcheck"), script))
    assert_refused(run(program("shellcheck"), edited(script, tmp_path, '"', "")), "SC")
