"""What Compose and a kubelet would start, given their files."""

import subprocess

from tests.deploy.containers import Container, hosts_file
from tests.deploy.files import containers_of, default_stage

_IMITATED = {"build", "command", "environment", "network_mode", "read_only", "volumes"}
_LEFT_OUT = {"cap_drop", "depends_on", "init", "ports", "restart", "security_opt", "shm_size"}
_LEFT_OUT |= {"stop_grace_period"}


def compose_up(services, builder, network, folder, stack):
    """{service: Container}. Volumes are kept in `folder`, for the next call."""
    hosts = [name for name, service in services.items() if "network_mode" not in service]
    names = hosts_file(folder, dict(zip(hosts, network.addresses, strict=True)))
    containers = {}
    for name, service in services.items():
        assert set(service) <= _IMITATED | _LEFT_OUT
        build = service["build"]
        image = builder.build(build["target"] if "target" in build else default_stage())
        binds = [names]
        for volume, target in (each.split(":") for each in service.get("volumes", [])):
            if not (folder / volume).exists():
                subprocess.run(["cp", "--archive", image.path(target), folder / volume], check=True)
            binds.append((folder / volume, target, "rw"))
        host = service.get("network_mode", name).removeprefix("service:")
        container = Container(
            image,
            [*image.entrypoint, *service["command"]],
            service["environment"],
            network=network.on(hosts.index(host)),
            binds=binds,
            read_only=service["read_only"],
        )
        containers[name] = stack.enter_context(container)
    return containers


def start_pod(pod, name, images, secrets, network, names, folder, stack):
    """{container's name: Container}. `secrets` holds the files of each Secret."""
    security = pod["securityContext"]
    for volume in pod["volumes"]:
        path = folder / name / volume["name"]
        path.mkdir(parents=True)
        if "secret" in volume:
            for key, value in secrets[volume["secret"]["secretName"]].items():
                (path / key).write_text(value)
        if "persistentVolumeClaim" in volume:
            (path / "lost+found").mkdir(mode=0o700)  # as on a new disk
        subprocess.run(["chgrp", "-R", str(security["fsGroup"]), path], check=True)
        path.chmod(0o2775)
    containers = {}
    for spec in containers_of(pod):
        image = images[spec["image"]]
        assert image.user == (security["runAsUser"], security["runAsGroup"])
        mounts = [
            (folder / name / each["name"], each["mountPath"], "ro" if "readOnly" in each else "rw")
            for each in spec["volumeMounts"]
        ]
        container = Container(
            image,
            [*spec.get("command", image.entrypoint), *spec.get("args", [])],
            {variable["name"]: variable["value"] for variable in spec["env"]},
            network=network,
            hostname=name,
            binds=[names, *mounts],
            read_only=spec["securityContext"]["readOnlyRootFilesystem"],
        )
        containers[spec["name"]] = stack.enter_context(container)
    return containers
