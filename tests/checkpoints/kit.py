"""A script with settings to change, and daemons whose state folder a module's tests share."""

import contextlib
import hashlib
import json
import shutil

import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._protocol.records import StoredFile
from tests.harness.processes import flodl
from tests.training.kit import fit, mlp, regression

BASE_BYTES = 4 * 256 * 256


def based(seed=0):
    """A small model with a large frozen tensor, and a frozen layer."""
    torch.manual_seed(seed)
    model = mlp()
    model.table = nn.Parameter(torch.randn(256, 256), requires_grad=False)
    model[0].requires_grad_(False)
    return model


def describe(data):
    return StoredFile(len(data), hashlib.sha256(data).hexdigest())


def copy_of(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


def assert_same(one, other):
    one, other = (x.state_dict() if isinstance(x, nn.Module) else x for x in (one, other))
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


class Script:
    def __init__(self, model=None, *, optimizer=None, scheduler=None, size=32, batch=8, **options):
        self.model = mlp() if model is None else model
        self.optimizer = (optimizer or torch.optim.Adam)(self.model.parameters())
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.loader = DataLoader(regression(size), batch, shuffle=True)
        self.options = {"policy": "sync"} | options
        self.epochs, self.rates, self.seen = [], [], []

    def join(self):
        self.run = flodl_py.join(
            self.model, self.optimizer, self.loader, self.scheduler, **self.options
        )
        return self

    def train(self, epochs=2, stop_at=None, each_epoch=lambda epoch: None):
        """It leaves the run unfinished as the epoch `stop_at` begins."""
        run = getattr(self, "run", None) or self.join().run
        with contextlib.closing(run.epochs(epochs)) as loop:
            for epoch in loop:
                if epoch == stop_at:
                    break
                self.epochs.append(epoch)
                each_epoch(epoch)
                for batch in run.loader:
                    self.rates.append(self.optimizer.param_groups[0]["lr"])
                    self.seen += batch[2].tolist()
                    fit(self.model, self.optimizer, batch)
                    if self.scheduler:
                        self.scheduler.step()
        return self

    def count(self, steps, stop_at=None):
        """The same in steps, on batches that it draws itself."""
        run = flodl_py.join(self.model, self.optimizer, None, self.scheduler, **self.options)
        with contextlib.closing(run.steps(steps)) as loop:
            for step in loop:
                if step == stop_at:
                    break
                self.rates.append(self.optimizer.param_groups[0]["lr"])
                self.seen.append(indices := torch.randint(32, (8,)).tolist())
                fit(self.model, self.optimizer, self.loader.dataset[indices])
                self.scheduler.step()
        return self


class Runs:
    """Has `join` in this process find the daemons, with no run in their state folder."""

    def __init__(self, daemons, state, monkeypatch, capsys):
        self.daemons, self.state = daemons, state
        self._monkeypatch, self._capsys = monkeypatch, capsys
        relay = {"FLODL_RELAY": daemons.relay_addresses[0], "FLODL_LOG_FORMAT": "json"}
        for name, value in (daemons.env | relay).items():
            monkeypatch.setenv(name, value)
        self.next("first")
        shutil.rmtree(state / "runs", ignore_errors=True)

    def next(self, run, origin=""):
        """For the ranks that start next, once the last have left."""
        controller = self.daemons.controller
        if formed := len(controller.events("run formed")):
            controller.wait_for("run ended", formed)
        self._monkeypatch.setenv("FLODL_RUN", run)
        self._monkeypatch.setenv("FLODL_FROM", origin)
        self.warnings()

    def folder(self, run="first"):
        return self.state / "runs" / run

    def export(self, *flags):
        """Of the run that was named last."""
        file = self.state / "export.safetensors"
        done = flodl("export", self.state, file, *flags)
        assert (done.returncode, done.stderr) == (0, "")
        return safetensors.torch.load(file.read_bytes())

    def refusal(self, *flags):
        done = flodl("export", self.state, self.state / "refused", *flags)
        assert done.returncode == 2
        return done.stderr

    def warnings(self):
        """The fields of those since the last call, by event."""
        found = {}
        for line in self._capsys.readouterr().err.splitlines():
            if line.startswith("{") and (record := json.loads(line)).pop("level") != "info":
                del record["component"], record["timestamp"]
                found.setdefault(record.pop("event"), {}).update(record)
        return found
