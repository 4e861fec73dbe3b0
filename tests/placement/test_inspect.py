import json
import os

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from flodl_py import FlodlError
from flodl_py._cli.commands import inspect
from flodl_py.placement import load, read_plan

PLAN = """
[[rule]]
match = "h.*"
placement = "shard"
axis = 1

[[rule]]
match = "wte.weight"
placement = "indices"
axis = 0
indices = [7, 5, 3, 1, 0]

[[rule]]
match = "ln.bias"
placement = "on_rank"
rank = 1
"""


def run(*arguments):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "plan.toml").write_text(PLAN)
    return tmp_path / "plan.toml"


def test_without_a_plan_it_lists_the_tensors(model):
    assert run(model).splitlines() == [
        "  tensor          dtype  shape   bytes",
        "  h.0.mlp.weight  F16    [4, 6]     48",
        "  h.1.mlp.weight  F16    [4, 6]     48",
        "  ln.bias         I64    [6]        48",
        "  wte.weight      F32    [8, 6]    192",
        "",
        f"{model}: 4 tensors, 336 bytes",
    ]


def test_with_a_plan_it_shows_each_ranks_share_without_reading_it(model, plan, reads):
    assert run(model, "--plan", plan, "--world-size", 2).splitlines()[6:] == [
        "rank 1",
        "  tensor          dtype  shape   bytes  part",
        "  h.0.mlp.weight  F16    [4, 3]     24  3:6 of 6 on axis 1",
        "  h.1.mlp.weight  F16    [4, 3]     24  3:6 of 6 on axis 1",
        "  ln.bias         I64    [6]        48  whole",
        "  wte.weight      F32    [5, 6]    120  [7, 5, 3, 1, ...] of 8 on axis 0",
        "",
        f"{model}: 4 tensors, 336 bytes",
        "rank 0: 3 tensors, 168 bytes, 50.0%",
        "rank 1: 4 tensors, 216 bytes, 64.3%",
    ]
    assert reads == []


def test_the_json_agrees_with_what_load_returns(indexed, plan):
    report = json.loads(run(indexed, "--plan", plan, "--world-size", 3, "--json"))
    assert [share["rank"] for share in report["ranks"]] == [0, 1, 2]
    for share in report["ranks"]:
        arrays = load(indexed, read_plan(plan, share["rank"], 3))
        assert share["bytes"] == sum(array.nbytes for array in arrays.values())
        shapes = {row["name"]: tuple(row["shape"]) for row in share["tensors"]}
        assert shapes == {name: array.shape for name, array in arrays.items()}


def test_layers_are_listed_by_number_and_large_totals_get_a_unit(save):
    output = run(save({"h.10.w": np.zeros(128), "h.2.w": np.zeros(64)}))
    assert output.index("h.2.w") < output.index("h.10.w")
    assert "1,536 bytes (1.5 KiB)" in output


def test_an_empty_checkpoint_is_shown(save, plan):
    plan.write_text("")
    assert "rank 0: 0 tensors, 0 bytes\n" in run(save({}), "--plan", plan, "--world-size", 1)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_names_are_plain_text(save, flags):
    output = run(save({"[bold]w[/]": np.zeros(1), "a\x1b[2J\n\x9b\u202eb": np.zeros(1)}), *flags)
    assert "[bold]w[/]" in output
    assert r"[2J\n" in output
    assert output.replace("\n", "").isprintable()


def test_bad_arguments_raise_the_packages_errors(model, plan):
    for arguments, message in [
        ([model, "--plan", plan], "go together"),
        ([model, "--world-size", 2], "go together"),
        ([model, "--plan", plan, "--world-size", 0], "at least 1"),
        ([model, "--plan", plan, "--world-size", 4], r"model.safetensors: tensor 'h.0.mlp.weight'"),
        ([model, "--plan", model, "--world-size", 2], r"model.safetensors: .*not"),
        ([plan], "not a safetensors file"),
        ([model.with_name("absent")], "No such file"),
    ]:
        with pytest.raises(FlodlError, match=message):
            run(*arguments)


def test_a_plan_from_a_pipe_serves_every_rank(model, plan):
    reading, writing = os.pipe()
    with os.fdopen(reading):
        with os.fdopen(writing, "w") as pipe:
            pipe.write(PLAN)
        piped = run(model, "--plan", f"/dev/fd/{reading}", "--world-size", 2)
    assert piped == run(model, "--plan", plan, "--world-size", 2)
