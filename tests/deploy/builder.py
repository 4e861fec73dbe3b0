"""Runs the Dockerfile's steps in folders. This machine's /usr and Python are its base image."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from fnmatch import fnmatch
from pathlib import Path

from tests.deploy.containers import Container, Image
from tests.deploy.files import expand, stages
from tests.harness.processes import ROOT

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64")
# For the linker, and for pip to reach the index that it reaches outside.
_SETTINGS = ("ld.so.cache", "hosts", "resolv.conf", "ssl/certs", "pip.conf", "xdg/pip")
_BUILD_S = 600


class Builder:
    def __init__(self, folder):
        self._folder = folder
        self._built = {}

    def build(self, stage):
        """With the Dockerfile's own default for each ARG."""
        if stage not in self._built:
            parent, steps = stages()[stage]
            root = self._folder / stage
            image = _copy(self.build(parent), root) if parent in stages() else _base(parent, root)
            arguments = {}
            for instruction, rest in steps:
                self._step(image, arguments, instruction, rest)
            self._built[stage] = image
        return self._built[stage]

    def _step(self, image, arguments, instruction, rest):
        match instruction:
            case "RUN" if rest.startswith("apt-get"):  # /usr is borrowed, so it has them already
                _, packages = re.search(r"apt-get install( --\S+)* ([^&]*)", rest).groups()
                assert packages.split() == ["g++"], f"{packages} is not imitated"
                image.hidden = ()
            case "RUN":
                _run(image, rest, arguments)
            case "COPY":
                *sources, target = rest.split()
                context = ROOT
                if sources[0].startswith("--from="):
                    context = self.build(sources.pop(0).removeprefix("--from=")).root
                for source in sources:
                    _add(context, source.lstrip("/"), image.path(target))
            case "ENV":
                image.env |= dict(x.split("=", 1) for x in shlex.split(expand(rest, image.env)))
            case "ARG":
                name, default = rest.split("=", 1)
                arguments[name] = default
                if name == "TORCH":
                    _lend_torch(image)
            case "USER":
                image.user = tuple(map(int, rest.split(":")))
            case "WORKDIR":
                image.workdir = rest
                image.path(rest).mkdir(parents=True, exist_ok=True)
            case "ENTRYPOINT":
                image.entrypoint = json.loads(rest)
            case "HEALTHCHECK":
                image.health_check = json.loads(rest.partition(" CMD ")[2])
            case _:
                assert instruction in ("CMD", "EXPOSE"), f"{instruction} is not imitated"


def _base(name, root):
    assert name.startswith("python:")
    image = Image(root, {}, {"PATH": "/base:/usr/sbin:/usr/bin:/sbin:/bin"})
    compilers = filter(None, (shutil.which(name, path="/usr/bin") for name in ("gcc", "g++")))
    image.hidden = tuple(map(os.path.realpath, compilers))  # a slim image has none
    for folder in ("/base", "/etc", "/home", "/root", "/tmp"):
        image.path(folder).mkdir(parents=True)
    image.path("/tmp").chmod(0o1777)
    for folder in map(Path, (*_SYSTEM, sys.base_prefix)):
        if folder.is_symlink() and str(folder) in _SYSTEM:
            image.path(str(folder)).symlink_to(folder.readlink())
        elif folder.exists():
            image.borrowed[str(folder.resolve())] = str(folder)
    image.path("/base/python").symlink_to(Path(sys.executable).resolve())
    image.path("/etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    image.path("/etc/group").write_text("root:x:0:\n")
    for setting in _SETTINGS:
        if Path("/etc", setting).exists():
            subprocess.run(["cp", "-RL", "--parents", f"/etc/{setting}", root], check=True)
    return image


def _copy(image, root):
    subprocess.run(["cp", "--archive", image.root, root], check=True)
    return dataclasses.replace(image, root=root, borrowed=dict(image.borrowed), env=dict(image.env))


def _lend_torch(image):
    """pip then finds it installed, which saves a download of gigabytes."""
    (site_packages,) = image.root.glob("opt/*/lib/*/site-packages")
    (site_packages / "lent.pth").write_text("/lent\n")
    image.borrowed["/lent"] = sysconfig.get_path("purelib")


def _run(image, command, arguments):
    outside = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("PIP_") or name.lower().endswith("_proxy")
    }
    with Container(image, ["/bin/sh", "-c", command], outside | arguments) as step:
        step.assert_exits_0(_BUILD_S)


def _add(context, source, target):
    def ignored(folder, names):
        paths = {name: Path(folder, name).relative_to(context) for name in names}
        return [name for name, path in paths.items() if context == ROOT and _is_ignored(path)]

    assert not ignored(context, [source]), f".dockerignore leaves out {source}"
    if (context / source).is_dir():
        shutil.copytree(context / source, target, symlinks=True, ignore=ignored)
    else:
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(context / source, target)


def _is_ignored(path):
    """The last line of .dockerignore that matches the path, or a folder above it, decides."""
    for line in reversed((ROOT / ".dockerignore").read_text().splitlines()):
        if any(fnmatch(str(each), line.removeprefix("!")) for each in (path, *path.parents)):
            return not line.startswith("!")
    return False
