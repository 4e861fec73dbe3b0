import os
import subprocess
import sys

import pytest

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


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout_and_without_torch(tmp_path, source):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (target,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", target)
    (tmp_path / "script.py").write_text(SCRIPT)
    output = run("venv/bin/flodl", "run", "-n", "2", "script.py")
    assert sorted(output.splitlines()) == ["[rank 0] {1.0}", "[rank 1] {1.0}"]
