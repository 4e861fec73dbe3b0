"""The real command takes every flodl command line in the deployment files and the manual.

Those of the Slurm script are run in test_slurm.py.
"""

import re
import shlex

import pytest
import typer.main

from flodl_py._cli.commands import app
from tests.deploy import files
from tests.harness.processes import ROOT, flodl
from tests.test_manual import blocks


def in_compose():
    services = files.compose_services({"FLODL_SALT": "unused"}).values()
    return [files.entrypoint() + x["command"] for x in services if "target" not in x["build"]]


def in_kubernetes():
    pods = map(files.pod_of, ("Deployment", "StatefulSet", "Job"))
    containers = [container for pod in pods for container in files.containers_of(pod)]
    return [files.entrypoint() + x["args"] for x in containers if "command" not in x]


def in_units():
    return [files.unit_setting(role, "ExecStart") for role in files.ROLES]


def in_the_manual():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
    shell = "".join(block for page in pages for block in blocks(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"(?<![\w-])(?<!--tag )flodl +[a-z].*", shell)
    return [shlex.split(line, comments=True) for line in lines]


def parse(line):
    program, name, *arguments = line
    assert program.endswith("flodl")
    typer.main.get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.parametrize("source", [in_compose, in_kubernetes, in_units, in_the_manual])
def test_the_command_lines_are_accepted(source):
    lines = source()
    assert len(lines) >= 2
    for line in lines:
        parse(line)
        with pytest.raises(Exception, match="No such option"):
            parse([*line[:2], "--misspelt", *line[2:]])


@pytest.mark.parametrize("role", files.ROLES)
def test_a_unit_is_not_restarted_for_the_status_of_a_bad_config(tmp_path, role):
    _, *arguments, _ = files.unit_setting(role, "ExecStart")
    (tmp_path / "bad.toml").write_text("colour = 1")
    result = flodl(*arguments, tmp_path / "bad.toml")
    assert "colour" in result.stderr
    assert str(result.returncode) in files.unit_setting(role, "RestartPreventExitStatus")
