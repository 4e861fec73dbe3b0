"""Process 1 of a stand-in container: mounts its files, gives up root, and becomes its command."""

import ctypes
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def main():
    spec = json.loads(os.environ["CONTAINER"])
    root = Path(spec["root"])

    def mount(target, *arguments):
        subprocess.run(["mount", "--no-mtab", *arguments, f"{root}{target}"], check=True)

    def make_folder(target):
        Path(f"{root}{target}").mkdir(parents=True, exist_ok=True)

    mount("/", "--bind", root)
    make_folder("/proc")
    mount("/proc", "--types", "proc", "proc")
    for each in ("/dev", "/dev/shm", *spec["tmpfs"]):
        target, _, options = each.partition(":")
        make_folder(target)
        mount(target, "--types", "tmpfs", "--options", options or "noexec", "tmpfs")  # as Docker
    devices = [(device, device, "rw") for device in ("/dev/null", "/dev/urandom")]
    for source, target, mode in [*devices, *spec["binds"]]:
        if Path(source).is_dir():
            make_folder(target)
        else:
            make_folder(Path(target).parent)
            Path(f"{root}{target}").touch()
        mount(target, "--bind", "--options", mode, source)
    for target in spec["hidden"]:
        mount(target, "--bind", "/dev/null")
    if spec["read_only"]:
        mount("/", "--options", "remount,bind,ro")

    socket.sethostname(spec["hostname"])
    os.chroot(root)
    os.chdir(spec["workdir"])
    os.setgroups([])
    os.setgid(spec["gid"])
    os.setuid(spec["uid"])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # setuid cleared that of unshare
    os.execvpe(spec["command"][0], spec["command"], spec["env"])


if __name__ == "__main__":
    main()
