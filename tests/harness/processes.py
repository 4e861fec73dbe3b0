"""Real processes, and waiting on what they say."""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time

import psutil

from tests.harness.forkserver import FRESH, NO_TORCH, PYTHONPATH
from tests.harness.forkserver import ROOT as ROOT

FLODL = [sys.executable, "-m", "flodl_py"]
PATIENCE_S = 60  # only a failing test waits this long


def wait_until(condition, what, seconds=PATIENCE_S):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"gave up waiting until {what}"
        time.sleep(0.01)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def flodl(*arguments, env=None, cwd=None):
    """Run the command to its end."""
    command = [*FLODL, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        env = os.environ | (env or {})
        process = NO_TORCH.popen(command, env, 0, out.fileno(), err.fileno(), cwd)
        try:
            status = process.wait(2 * PATIENCE_S)
        finally:
            process.kill()
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(command, status, out.read(), err.read())


def pasted(line):
    """What runs a line as a user's shell would, with this Python's `flodl` on its PATH."""
    path = os.pathsep.join((sysconfig.get_path("scripts"), os.environ["PATH"]))
    return ["env", f"PATH={path}", "sh", "-c", f"exec {line}"]


class Process:
    """A process whose output, stdout and stderr together, can be waited on."""

    def __init__(self, command, env=None, server=FRESH, cwd=None):
        env = os.environ | {"FLODL_LOG_FORMAT": "json", "PYTHONPATH": PYTHONPATH} | (env or {})
        (its_input, to_it), (from_it, its_output) = os.pipe(), os.pipe()
        self.stdin, self._output = os.fdopen(to_it, "w"), os.fdopen(from_it)
        try:
            streams = its_input, its_output, its_output
            self.popen = server.popen(list(map(str, command)), env, *streams, cwd)
        finally:
            os.close(its_input)
            os.close(its_output)
        self.pid = self.popen.pid
        self.lines = []
        self.records = []  # the lines that are JSON objects
        self._ended = False
        self._changed = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def _read(self):
        with self._output as output:
            for line in output:
                with self._changed:
                    self.lines.append(line.rstrip("\n"))
                    if line.startswith("{") and line.endswith("}\n"):
                        self.records.append(json.loads(line))
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _wait(self, find, what, seconds=PATIENCE_S):
        with self._changed:
            self._changed.wait_for(lambda: find() or self._ended, seconds)
            found = find()
            assert found, f"no {what} in:\n" + "\n".join(self.lines[-40:])
            return found

    def events(self, event, **fields):
        wanted = {"event": event, **fields}.items()
        return [record for record in self.records if wanted <= record.items()]

    def wait_for(self, event, count=1, seconds=PATIENCE_S, **fields):
        """The `count`th log record of this event that has these fields."""
        return self._wait(lambda: self.events(event, **fields)[count - 1 :], event, seconds)[0]

    def wait_for_text(self, text, count=1):
        return self._wait(lambda: [x for x in self.lines if text in x][count - 1 :], text)[0]

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self, seconds=PATIENCE_S):
        status = self.popen.wait(seconds)
        with self._changed:
            self._changed.wait_for(lambda: self._ended, 5)
        return status

    def kill(self):
        self.popen.kill()
        self.popen.wait()
        with contextlib.suppress(BrokenPipeError):  # it died with a command unread
            self.stdin.close()
