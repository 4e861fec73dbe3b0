"""Older checkpoints are listed, exported and started from."""

import pytest

import flodl_py
from flodl_py._controller.checkpoints import CheckpointStore
from tests.checkpoints.kit import Script, assert_same, copy_of
from tests.checkpoints.test_store import put
from tests.harness.processes import flodl


def test_an_older_checkpoint_is_listed_exported_and_started_from(runs):
    models = {}
    for number, stop_at in enumerate((1, 2, 3, None), 1):
        runs.next("first")
        models[number] = copy_of(Script().train(4, stop_at).model)
    heads, *rows = map(str.split, flodl("checkpoints", runs.state).stdout.splitlines())
    assert heads == ["CHECKPOINT", "STORED", "EPOCH", "SAMPLES", "MB"]
    facts = [(row[0], *row[3:5], *row[6:]) for row in rows]
    assert facts == [
        ("first:2", "2.00", "64"),
        ("first:3", "3.00", "96"),
        ("first:4", "4.00", "128", "finished"),
    ]
    assert_same(runs.export("--checkpoint", 2), models[2])
    assert "has no checkpoint 1. It has 2, 3, 4" in runs.refusal("--checkpoint", 1)

    runs.next("second", origin="first:9")
    with pytest.raises(flodl_py.ConfigError, match="has no checkpoint 9"):
        Script().join()
    runs.next("second", origin="first:2")
    second = Script().join()
    assert_same(second.model, models[2])
    second.train(stop_at=1)
    runs.next("second", origin="first:2")
    assert Script().train().epochs == [1]
    only = flodl("checkpoints", runs.state, "--run", "second").stdout
    assert "second:2" in only and "first" not in only


def test_an_export_names_a_later_history_that_has_lost_to_the_one_that_it_writes(runs, tmp_path):
    Script().train()
    export = "export", runs.state, tmp_path / "out", "--run", "first"
    assert "--checkpoint" not in flodl(*export).stdout
    put(CheckpointStore(runs.state), 5, lineage="other", finished=True, run="first")
    assert "add --checkpoint 2." in flodl(*export).stdout


def test_a_list_names_a_damaged_manifest_and_an_empty_folder(runs, tmp_path):
    Script().train()
    (runs.folder() / "checkpoint-000001" / "manifest.json").write_text("{")
    assert "its manifest cannot be read" in flodl("checkpoints", runs.state).stdout
    for arguments, words in [
        ([tmp_path], "given to --state"),
        ([runs.state, "--run=x"], "'first'"),
    ]:
        refused = flodl("checkpoints", *arguments)
        assert refused.returncode == 2
        assert words in refused.stderr
