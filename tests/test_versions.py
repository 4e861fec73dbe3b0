"""A part of the suite, on the oldest releases that are allowed and on the newest Python.

The environments stay in pytest's cache, since the oldest torch is a download of 3 GB.
"""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.harness.processes import ROOT, flodl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_TOOLS = ["hypothesis", "playwright", "pytest", "pytest-asyncio", "pytest-timeout"]
# Between them, these use every dependency.
_WITHOUT_TORCH = [
    "cli/test_invite.py",
    "cli/test_run.py",
    "client/test_average.py",
    "protocol/test_handshake.py",
    "status/test_server.py",
]
_WITH_TORCH = [
    "checkpoints/test_versions.py",
    "distributed/test_lifetime.py",
    "distributed/test_models.py",
    "gpu/test_checks.py",
    "reduce/test_wires.py",
    "training/test_tensors.py",
]


def _run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def _install_and_test(python, requirements, files):
    _run(python, "-m", "pip", "install", "--editable", ".", *requirements, *_TOOLS)
    tests = [f"tests/{name}" for name in files]
    _run(python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests)


def _floor(text):
    requirement = Requirement(text)
    (version,) = (each.version for each in requirement.specifier if each.operator == ">=")
    return f"{requirement.name}=={version}"


def test_the_oldest_releases_that_are_allowed_work(cache):
    if f">={sys.version_info.major}.{sys.version_info.minor}" != _PROJECT["requires-python"]:
        pytest.skip("the oldest releases have wheels for the oldest Python")
    folder = cache.mkdir("oldest")
    if not (python := folder / "bin/python").exists():
        _run(sys.executable, "-m", "venv", folder)
    allowed = _PROJECT["dependencies"] + _PROJECT["optional-dependencies"]["torch"]
    _install_and_test(python, map(_floor, allowed), _WITHOUT_TORCH + _WITH_TORCH)


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba to get a Python")
@pytest.mark.parametrize(
    ("packages", "files"),
    [([], [*_WITHOUT_TORCH, "localsgd"]), (["pytorch-cpu"], _WITH_TORCH)],
    ids=["of_all", "with_torch"],
)
def test_the_newest_python_works(cache, request, packages, files):
    """torch comes to a new Python months late. `localsgd` is the training's core, without it."""
    prefix = cache.mkdir("newest") / request.node.callspec.id
    verb = "update" if prefix.exists() else "create"
    wanted = ["--channel", "conda-forge", "python", "pip", *packages]
    _run("micromamba", verb, "--yes", "--prefix", prefix, *wanted)
    _install_and_test(prefix / "bin/python", ["--upgrade"], files)


def test_data_workers_need_not_be_forked():
    done = flodl(
        "run", "-n", 1, ROOT / "tests/start_method_script.py", env={"PYTHONPATH": str(ROOT)}
    )
    assert done.stdout.count("each sample twice: True") == 2, done.stdout + done.stderr
