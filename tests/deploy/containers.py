"""Containers without an engine: a folder as the root, and namespaces of their own. Needs root."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.harness.processes import PATIENCE_S, Process, wait_until

_UNSHARE = ["unshare", "--mount", "--pid", "--ipc", "--uts", "--kill-child"]


@dataclass
class Image:
    root: Path
    borrowed: dict[str, str]  # this machine's folders, by where the image shows them read-only
    env: dict[str, str]
    user: tuple[int, int] = (0, 0)
    workdir: str = "/"
    entrypoint: list[str] = field(default_factory=list)
    health_check: list[str] = field(default_factory=list)
    hidden: tuple[str, ...] = ()  # borrowed files that the image has not installed

    def path(self, inside):
        return self.root / inside.lstrip("/")


class Container(Process):
    def __init__(
        self, image, command, env=None, *, network=(), hostname="container", binds=(), tmpfs=(),
        read_only=False,
    ):  # fmt: skip
        """`network` is a prefix from `Network.on`. `binds` holds (source, target, "ro" or "rw")."""
        self._image = image
        self._env = image.env | {"FLODL_LOG_FORMAT": "json"} | (env or {})
        borrowed = [(source, target, "ro") for target, source in image.borrowed.items()]
        spec = {
            "root": image.root,
            "binds": [*borrowed, *binds],
            "hidden": image.hidden,
            "tmpfs": tmpfs,
            "read_only": read_only,
            "hostname": hostname,
            "workdir": image.workdir,
            "uid": image.user[0],
            "gid": image.user[1],
            "command": command,
            "env": self._env,
        }
        super().__init__(
            [*network, *_UNSHARE, sys.executable, "-m", "tests.deploy.enter"],
            {"CONTAINER": json.dumps(spec, default=str)},
        )

    @property
    def inside(self):
        """Its process 1."""
        return wait_until(psutil.Process(self.pid).children, "the container has started")[0]

    def namespace(self, kind):
        return Path(f"/proc/{self.inside.pid}/ns/{kind}").readlink()

    def execute(self, *command):
        """As `docker exec`."""
        uid, gid = self._image.user
        flags = f"--mount --pid --ipc --net --root --wd --setuid={uid} --setgid={gid}".split()
        return subprocess.run(
            [shutil.which("nsenter"), f"--target={self.inside.pid}", *flags, *command],
            env=self._env,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    def check_health(self):
        return self.execute(*self._image.health_check)

    def assert_exits_0(self, seconds=PATIENCE_S):
        assert self.wait(seconds) == 0, "\n".join(self.lines[-40:])


def hosts_file(folder, addresses):
    """A bind that makes these names resolve."""
    path = folder / "hosts"
    path.write_text("".join(f"{address} {name}\n" for name, address in addresses.items()))
    return path, "/etc/hosts", "ro"
