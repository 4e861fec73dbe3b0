"""A training on three hosts in namespaces. The first has the controller. The others stand by."""

import contextlib
import json
import secrets
import time

import psutil

from tests.harness.forkserver import ROOT
from tests.harness.namespaces import Network
from tests.harness.processes import FLODL, Process, wait_until

TRAINEE = ROOT / "tests" / "soak" / "trainee.py"


def said(launcher, event):
    """By its rank."""
    texts = (line.partition("] ")[2] for line in list(launcher.lines) if line.startswith("[rank"))
    records = (json.loads(text) for text in texts if text.startswith("{"))
    return [record for record in records if record["event"] == event]


class ThreeHosts:
    def __init__(self, folder):
        self.folder, self.gate = folder, folder / "gate"
        self._env = {"FLODL_SALT": secrets.token_hex(16), "OMP_NUM_THREADS": "1"}
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self.network = self._stack.enter_context(Network(3))
            self.address = f"{self.network.addresses[0]}:1337"
            flags = ["--world-size", 3, "--state", self.state(0), "--checkpoint-every", 1]
            self.controller = self.start(0, "controller", *flags)
            self.launchers = [self.launch(host) for host in range(3)]
            for standby in self.launchers[1:]:
                standby.wait_for("checkpoint copied", seconds=120)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def state(self, host):
        return self.folder / f"state{host}"

    def start(self, host, *arguments):
        env = self._env | {"XDG_STATE_HOME": str(self.folder / f"home{host}")}
        return self._stack.enter_context(Process([*self.network.on(host), *FLODL, *arguments], env))

    def launch(self, host):
        flags = ["--controller", self.address, "-n", 1, "--name", f"h{host}"]
        flags += ["--state", self.state(host)] if host else []
        return self.start(host, "run", *flags, TRAINEE, "exact", 0, self.gate)

    def seconds_to_leave_out(self, host):
        """From stopping its rank until another has ended a window without it."""
        family = psutil.Process(self.launchers[host].pid).children()
        rank = next(child for child in family if str(TRAINEE) in child.cmdline())
        struck = time.monotonic()
        rank.suspend()

        def windows():
            later = (w for w in said(self.launchers[0], "window") if w["at"] > struck)
            return [w["at"] for w in later if w["ranks"] < 3]

        seconds = min(wait_until(windows, "the training goes on")) - struck
        rank.resume()
        return seconds

    def seconds_to_train_on(self, strike):
        """Until a survivor has ended a window under the new controller."""
        struck, survivors = time.monotonic(), self.launchers[1:]
        strike()
        wait_until(lambda: survivors[0].events("controller connected")[1:], "there is another")
        connected = time.monotonic()

        def windows():
            return [w["at"] for s in survivors for w in said(s, "window") if w["at"] > connected]

        return min(wait_until(windows, "the training goes on")) - struck
