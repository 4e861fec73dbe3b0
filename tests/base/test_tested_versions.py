import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from flodl_py._base.tested import TESTED, warn_if_untested
from tests.harness.processes import ROOT


@pytest.mark.parametrize("name", TESTED)
def test_an_extra_installs_only_the_release_that_the_tests_run_with(name, capsys):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = (
        line
        for extra in ("accelerate", "huggingface", "trl", "lightning")
        for line in extras[extra]
    )
    (bound,) = (each.specifier for each in map(Requirement, listed) if each.name == name)
    major, minor = map(int, TESTED[name].split("."))
    assert [f"{major}.{minor + step}.9" in bound for step in (-1, 0, 1)] == [False, True, False]
    warn_if_untested(name, metadata.version(name))
    assert not capsys.readouterr().err


def test_another_release_is_named_once(capsys):
    for _ in range(2):
        warn_if_untested("transformers", "5.270.0")
    (line,) = capsys.readouterr().err.splitlines()
    assert "5.270.0" in line
    assert f"transformers=={TESTED['transformers']}.*" in line
