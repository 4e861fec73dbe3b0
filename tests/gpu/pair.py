"""Two ranks on one device. Each has a relay of its own, so that their changes cross the wire."""

import contextlib

from tests.harness.cluster import Cluster
from tests.harness.forkserver import FRESH, TORCH
from tests.harness.remote import Remote, everywhere

_PATIENCE_S = 240  # for a first compilation


class Pair:
    def __init__(self, device, scripts="tests.gpu.scripts"):
        """`device` is "cuda", or "cpu" for a stand-in. `scripts` is the module that ranks call."""
        self.device = device
        with contextlib.ExitStack() as stack:
            self._hosts = hosts = stack.enter_context(contextlib.closing(Cluster([1, 1])))
            hosts.start()
            self.ranks = [hosts.own(self._start(rank)) for rank in range(2)]
            everywhere(self.ranks, f"import {scripts} as scripts")
            everywhere(self.ranks, "from tests.gpu.devices import open_device")
            everywhere(self.ranks, f"device = open_device({device!r})")
            self.close = stack.pop_all().close

    def _start(self, rank):
        own = {"FLODL_RELAY": self._hosts.relay_of(rank), "RANK": str(rank), "WORLD_SIZE": "2"}
        server = TORCH if self.device == "cpu" else FRESH  # CUDA does not survive a fork
        process = Remote(self._hosts.env | own, server=server)
        process.patience_s = _PATIENCE_S
        return process

    def run(self, function, **options):
        """Each rank's result of `scripts.function(device, **options)`."""
        results = everywhere(self.ranks, f"scripts.{function}(device, **{options!r})")
        controller = self._hosts.controller
        if runs := len(controller.events("run formed")):
            controller.wait_for("run ended", runs)
        return results

    def logged(self, event):
        return [record for rank in self.ranks for record in rank.events(event)]
