"""Runs the package under test as a user would. It owes nothing to the other tests' harness."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import flodl_py

SAMPLES = Path(__file__).parent / "samples"
SALT = "000102030405060708090a0b0c0d0e0f"
ANY_PORT = "127.0.0.1:0"
PATIENCE_S = 60


def environment(**variables):
    """Only what is given, so that no launcher's variable gets in. None leaves one out."""
    given = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": Path(flodl_py.__file__).parents[1],
        "CUDA_VISIBLE_DEVICES": "",
        "FLODL_SALT": SALT,
        "FLODL_LOG_FORMAT": "json",
        **variables,
    }
    return {name: str(value) for name, value in given.items() if value is not None}


def python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-P", *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        encoding="utf-8",
        timeout=2 * PATIENCE_S,
    )


def flodl(*arguments, **variables):
    return python("-m", "flodl_py", *arguments, **variables)


def output_of(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


class Daemon:
    def __init__(self, process, log):
        self._process = process
        self._log = log
        self.address = self.wait_for('"listening"')["address"]

    def wait_for(self, text):
        """The first line of its log that holds `text`."""
        give_up = time.monotonic() + PATIENCE_S
        while True:
            is_over = self._process.poll() is not None or time.monotonic() > give_up
            log = self._log.read_text()
            for line in log.split("\n")[:-1]:
                if line.startswith("{") and text in line:
                    return json.loads(line)
            assert not is_over, f"It never logged {text!r}:\n{log}"
            time.sleep(0.01)


@contextlib.contextmanager
def daemon(*arguments, **variables):
    command = [sys.executable, "-P", "-m", "flodl_py", *map(str, arguments)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=environment(**variables), stderr=log) as process,
    ):
        try:
            yield Daemon(process, Path(log.name))
        finally:
            process.kill()


def controller(*flags, **variables):
    """For runs of one rank."""
    fixed = ["--world-size", 1, "--listen", ANY_PORT, "--status", "off"]
    return daemon("controller", *fixed, *flags, **variables)


def relay(its_controller):
    return daemon("relay", FLODL_CONTROLLER=its_controller.address, FLODL_RELAY=ANY_PORT)


def as_a_rank_of(its_relay, monkeypatch, run):
    """Has `join` and `connect` in this process find that relay."""
    monkeypatch.setenv("FLODL_RELAY", its_relay.address)
    monkeypatch.setenv("FLODL_SALT", SALT)
    monkeypatch.setenv("FLODL_RUN", run)
