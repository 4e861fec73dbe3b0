"""The deployment files, read as their engines read them."""

import json
import re
import shlex

import yaml

from tests.harness.processes import ROOT

COMPOSE = ROOT / "deploy" / "compose.yaml"
KUBERNETES = ROOT / "deploy" / "kubernetes"
SBATCH = ROOT / "deploy" / "train.sbatch"
ROLES = ("controller", "relay")


def expand(text, variables):
    """$NAME, ${NAME}, ${NAME:-default} and ${NAME:?complaint}."""

    def value(match):
        found = variables.get(match["name"] or match["bare"])
        assert found or match["kind"] == "-", f"{match[0]} has no value"
        return found or match["rest"]

    form = r"\$(?:(?P<bare>\w+)|\{(?P<name>\w+)(?::(?P<kind>[-?])(?P<rest>[^}]*))?\})"
    return re.sub(form, value, text)


def stages():
    """The Dockerfile as {stage: (its parent, [(instruction, the rest of the line)])}, in order."""
    text = re.sub(r"^\s*#.*\n", "", (ROOT / "Dockerfile").read_text(), flags=re.M)
    found = {}
    for line in filter(None, text.replace("\\\n", "").splitlines()):
        instruction, rest = line.split(None, 1)
        if instruction == "FROM":
            parent, _, name = rest.split()
            found[name] = (parent, steps := [])
        else:
            steps.append((instruction, rest))
    return found


def default_stage():
    return list(stages())[-1]


def entrypoint():
    _, steps = stages()[default_stage()]
    return json.loads(dict(steps)["ENTRYPOINT"])


def compose_services(variables):
    return yaml.safe_load(expand(COMPOSE.read_text(), variables))["services"]


def kustomization():
    return yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())


def manifests():
    """By kind, of which there is one each."""
    texts = [(KUBERNETES / name).read_text() for name in kustomization()["resources"]]
    return {each["kind"]: each for text in texts for each in yaml.safe_load_all(text)}


def pod_of(kind):
    """With a volume for each of a StatefulSet's claims."""
    spec = manifests()[kind]["spec"]
    for claim in spec.get("volumeClaimTemplates", []):
        volume = {"name": claim["metadata"]["name"], "persistentVolumeClaim": {}}
        spec["template"]["spec"]["volumes"].append(volume)
    return spec["template"]["spec"]


def status_on_sigterm():
    (rank,) = pod_of("Job")["containers"]
    return int({each["name"]: each["value"] for each in rank["env"]}.get("FLODL_SIGTERM_STATUS", 0))


def containers_of(pod):
    return [*pod.get("initContainers", []), *pod["containers"]]


def unit_path(role):
    return ROOT / "services" / role / f"flodl-{role}.service"


def unit_setting(role, key):
    (value,) = re.findall(rf"^{key}=(.*)", unit_path(role).read_text(), re.M)
    return shlex.split(value.replace("%n", unit_path(role).name))
