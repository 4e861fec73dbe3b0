import re
from pathlib import Path

import typer
from typer.testing import CliRunner

from flodl_py._cli.commands import inspect

MANUAL = (Path(__file__).parents[2] / "docs" / "placement.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def test_the_examples_run_and_print_what_the_manual_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("plan.toml").write_text(blocks("toml")[0])
    source = "".join(blocks("python"))
    exec(source, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", source)

    command, _, shown = blocks("console")[0].partition("\n")
    app = typer.Typer()
    app.command()(inspect)
    assert CliRunner().invoke(app, command.removeprefix("$ flodl inspect ")).stdout == shown
