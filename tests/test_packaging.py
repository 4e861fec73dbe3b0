import os
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.harness.processes import ROOT

SCRIPT = """
import importlib.util, numpy as np, flodl_py
assert importlib.util.find_spec("torch") is None
assert "site-packages" in flodl_py.__file__
with flodl_py.connect() as group:
    values = np.full(1 << 20, 2.0 * group.rank)
    group.average([values])
print(set(values.tolist()))
"""


def run(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def assert_it_runs(folder):
    (folder / "script.py").write_text(SCRIPT)
    output = run(folder, "venv/bin/flodl", "run", "-n", "2", "script.py")
    assert sorted(output.splitlines()) == ["[rank 0] {1.0}", "[rank 1] {1.0}"]


def link_installed(requirements, target):
    """Gives the folder `target` these packages of our own environment, and all that they need."""
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            package = metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (target / top).exists():
                    (target / top).symlink_to(package.locate_file(top))
            link_installed(package.requires or (), target)


def test_a_wheel_runs_with_only_the_declared_dependencies_and_needs_no_index(tmp_path):
    run(tmp_path, sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", ROOT)
    run(tmp_path, sys.executable, "-m", "venv", "--without-pip", "venv")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    link_installed(project["dependencies"], *tmp_path.glob("venv/lib/*/site-packages"))
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", "venv/bin/python"]
    run(tmp_path, *pip, "install", "--no-index", *tmp_path.glob("dist/*.whl"))
    assert_it_runs(tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout_and_without_torch(tmp_path, source):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(tmp_path, sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (target,) = tmp_path.glob("dist/*.whl")
    run(tmp_path, sys.executable, "-m", "venv", "venv")
    run(tmp_path, "venv/bin/pip", "install", "--quiet", target)
    assert_it_runs(tmp_path)
