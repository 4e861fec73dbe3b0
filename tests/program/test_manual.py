import re

import flodl_py.program
from tests.harness.processes import ROOT, flodl

MANUAL = (ROOT / "docs" / "programs.md").read_text("utf-8")
(EXAMPLE,) = re.findall(r"^```python\n(.*?)^```", MANUAL, re.S | re.M)


def test_the_example_runs_alone():
    exec(EXAMPLE, scope := {})
    assert scope["losses"].tolist() == [0.5]


def test_the_example_runs_under_the_launcher(tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLE + "print(grads.tolist())\n")
    result = flodl("run", "-n", 2, tmp_path / "example.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("[2.0, 2.0, 2.0, 2.0]") == 2


def test_the_manual_covers_every_public_name():
    assert not [name for name in flodl_py.program.__all__ if not re.search(rf"`{name}\b", MANUAL)]
