"""The manifests on a real API server and its controllers. There is no node, so no pod runs."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.deploy import files
from tests.harness.namespaces import Network, namespaces_work
from tests.harness.processes import PATIENCE_S, Process, wait_until

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
CONTROLLERS = "deployment,replicaset,statefulset,job,serviceaccount"
SERVER = "https://127.0.0.1:6443"  # in a namespace of the test's own

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (all(map(shutil.which, PROGRAMS)) and namespaces_work()),
        reason="needs root, etcd and Kubernetes' servers",
    ),
]


def write_credentials(folder):
    key, token = ec.generate_private_key(ec.SECP256R1()), secrets.token_hex(16)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    (folder / "key").write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    cluster = {"server": SERVER, "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": {"token": token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    (folder / "config").write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """For a cluster that has been given the manifests."""
    folder = tmp_path_factory.mktemp("kubernetes")
    write_credentials(folder)
    with Network(1) as network, contextlib.ExitStack() as stack:

        def serve(*command):
            stack.enter_context(Process([*network.on(0), *command], cwd=folder))

        def run(*arguments, check=True):
            result = subprocess.run(
                [*network.on(0), "kubectl", "--warnings-as-errors", *map(str, arguments)],
                env=os.environ | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)},
                capture_output=True,
                text=True,
                timeout=PATIENCE_S,
            )
            assert not (check and result.returncode), result.stderr
            return result

        serve("etcd", "--data-dir=etcd")
        serve(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={network.addresses[0]}",
            "--service-cluster-ip-range=10.213.9.0/24",
            f"--cert-dir={folder}",
            "--token-auth-file=tokens",
            f"--service-account-issuer={SERVER}",
            "--service-account-key-file=key",
            "--service-account-signing-key-file=key",
        )
        wait_until(
            lambda: not run("get", "namespace", "default", check=False).returncode, "it is up", 120
        )
        serve(
            "kube-controller-manager",
            "--kubeconfig=config",
            f"--controllers={CONTROLLERS}",
            "--leader-elect=false",
            "--secure-port=0",
            "--flex-volume-plugin-dir=plugins",
        )
        run("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        manifests = shutil.copytree(files.KUBERNETES, folder / "manifests")
        (manifests / "salt").write_text(secrets.token_hex(16))
        run("apply", "--validate=strict", "--kustomize", manifests)
        yield run


def pods(kubectl, app):
    found = kubectl("get", "pods", f"--selector=app.kubernetes.io/name={app}", "--output=json")
    return [pod["metadata"]["name"] for pod in json.loads(found.stdout)["items"]]


def test_the_manifests_give_pods_that_the_strictest_policy_admits(kubectl):
    for app, count in (("flodl-controller", 1), ("flodl-standby", 1), ("flodl-ranks", 2)):
        wait_until(lambda app=app, count=count: len(pods(kubectl, app)) == count, f"{app} has pods")


def test_a_rank_that_ends_on_sigterm_is_replaced_and_one_that_exits_0_is_not(kubectl):
    def end(pod, code):
        """As a kubelet would report it."""
        ended = {"terminated": {"exitCode": code}}
        container = {"name": "rank", "state": ended, "image": "", "imageID": "", "ready": False}
        status = {"phase": "Failed" if code else "Succeeded"}
        status["containerStatuses"] = [container | {"restartCount": 0}]
        patch = json.dumps({"status": status})
        kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "--patch", patch)

    def job():
        return json.loads(kubectl("get", "job", "flodl-ranks", "--output=json").stdout)["status"]

    wait_until(lambda: len(pods(kubectl, "flodl-ranks")) == 2, "the ranks have pods")
    first, second = pods(kubectl, "flodl-ranks")
    end(first, files.status_on_sigterm())
    wait_until(lambda: len(pods(kubectl, "flodl-ranks")) == 3, "it is replaced", 30)
    end(second, 0)
    status = wait_until(lambda: (found := job()).get("succeeded") and found, "it counts as done")
    assert (status["active"], status.get("failed", 0)) == (1, 0)
