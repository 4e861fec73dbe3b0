"""Frozen tensors are sent and stored once, and every checkpoint still gives the whole model."""

import hashlib
import shutil

import pytest
import safetensors.torch
import torch

import flodl_py
from flodl_py._controller.checkpoints import CheckpointStore, Draft
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol.records import BASE_FILE, Manifest
from tests.checkpoints.kit import BASE_BYTES, Script, assert_same, based, describe
from tests.harness.cluster import in_background
from tests.harness.processes import flodl, wait_until
from tests.training.kit import fit


@pytest.fixture
def bases_moved(monkeypatch):
    """Gives how many times a base's bytes went up or down since it was last called."""
    moved, ask, fetch = [], ControlClient.ask, ControlClient.fetch_piece

    def counted_ask(self, request, kind, payload=None):
        moved.append(0 if payload is None else len(payload))
        return ask(self, request, kind, payload)

    def counted_fetch(self, name, offset):
        moved.append(len(piece := fetch(self, name, offset)))
        return piece

    def count():
        total = sum(size // BASE_BYTES for size in moved)
        moved.clear()
        return total

    monkeypatch.setattr(ControlClient, "ask", counted_ask)
    monkeypatch.setattr(ControlClient, "fetch_piece", counted_fetch)
    return count


def bases(folder):
    return sorted(folder.glob("base-*"))


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Training:
    """A rank that stores a checkpoint whenever the test asks, and otherwise stands still."""

    def __init__(self, runs):
        self._runs, self._script = runs, Script(based()).join()
        self.model = self._script.model
        self._steps = self._train()

    def _train(self):
        for _ in self._script.run.epochs(10**6):
            for batch in self._script.run.loader:
                fit(self.model, self._script.optimizer, batch)
                yield

    def checkpoint(self):
        asked = in_background(flodl, "checkpoint", "--controller", self._runs.daemons.address)
        wait_until(lambda: next(self._steps) or asked.done(), "the checkpoint is stored")
        assert asked.result().returncode == 0

    def close(self):
        self._steps.close()


@pytest.fixture
def training(runs):
    yield (started := Training(runs))
    started.close()


def test_the_base_is_sent_and_stored_once(runs, training, bases_moved):
    for sent in (1, 0, 0):
        training.checkpoint()
        assert bases_moved() == sent
    training.close()
    assert BASE_BYTES < bytes_in(runs.folder()) < 1.2 * BASE_BYTES
    assert torch.equal(runs.export()["table"], training.model.table)
    assert runs.export("--trainable").keys() == {"2.weight", "2.bias"}


@pytest.mark.parametrize("change", ["written", "thawed"])
def test_a_frozen_tensor_that_changes_leaves_the_base(runs, training, bases_moved, change):
    training.checkpoint()
    (old,) = bases(runs.folder())
    bias = training.model[0].bias.requires_grad_(change == "thawed")
    values = [runs.export()["0.bias"]]
    for stored in (2, 1):  # the old one stays for as long as the checkpoint before needs it
        if change == "written":
            bias.data += 1
        training.checkpoint()
        assert len(bases(runs.folder())) == stored
        values.append(runs.export()["0.bias"])
        assert not torch.equal(*values[-2:])
        assert change == "thawed" or torch.equal(values[-1], bias)
    assert not old.exists()
    assert bases_moved() == 2
    assert torch.equal(runs.export()["table"], training.model.table)


@pytest.mark.parametrize("harm", ["changed", "removed"])
def test_a_base_that_is_damaged_in_mid_run_is_stored_again(runs, training, harm):
    training.checkpoint()
    (base,) = bases(runs.folder())
    sound = base.read_bytes()
    base.unlink() if harm == "removed" else base.write_bytes(sound[:-1] + b"x")
    training.checkpoint()
    assert base.read_bytes() == sound


def test_a_resume_reads_the_base_only_if_the_script_has_another(runs, bases_moved):
    last = Script(based()).train(4, stop_at=1)
    assert bases_moved() == 1
    for seed, stop_at, read in [(0, 2, 0), (1, 3, 1)]:
        runs.next("first")
        resumed = Script(based(seed)).join()
        assert_same(resumed.model, last.model)
        last = resumed.train(4, stop_at)
        assert bases_moved() == read


def test_a_resume_keeps_a_frozen_tensor_that_is_written_out_of_the_base(
    runs, training, bases_moved
):
    for _ in range(2):
        training.model[0].bias.data += 1
        training.checkpoint()
    training.close()
    runs.next("first")
    bases_moved()
    resumed = Training(runs)
    assert torch.equal(resumed.model[0].bias, training.model[0].bias)
    resumed.checkpoint()
    resumed.close()
    assert bases_moved() == 0


def test_a_damaged_base_is_named_and_a_script_that_has_it_mends_it(runs):
    first = Script(based()).train(stop_at=1)
    (base,) = bases(runs.folder())
    base.write_bytes(base.read_bytes()[:-1] + b"x")
    assert f"{base} is damaged" in runs.refusal()
    assert torch.equal(runs.export("--trainable")["2.bias"], first.model[2].bias)
    runs.next("first")
    with pytest.raises(flodl_py.ConfigError, match=f"{base.name} is damaged.*the same values"):
        Script(based(seed=1)).join()
    runs.next("first")
    resumed = Script(based()).train()
    assert resumed.epochs == [1]
    assert_same(runs.export(), resumed.model)


def test_a_run_shares_the_base_of_its_origin_and_outlives_it(runs, bases_moved):
    Script(based(seed=7)).train()
    runs.next("second", origin="first")
    assert bases_moved() == 1
    second = Script(based(seed=7)).train()
    assert bases_moved() == 0
    assert bases(runs.folder("second"))[0].samefile(*bases(runs.folder("first")))
    shutil.rmtree(runs.folder("first"))
    assert_same(runs.export(), second.model)


def test_a_rescue_folder_holds_the_base_that_the_controller_had(runs, tmp_path, monkeypatch):
    Script(based()).train(stop_at=1)
    runs.next("first")
    monkeypatch.setenv("FLODL_RESCUE_DIR", str(tmp_path / "own"))
    resumed = Script(based()).join()
    shutil.rmtree(runs.folder())
    runs.folder().write_text("in the way")
    resumed.train()
    runs.folder().unlink()
    (folder,) = (tmp_path / "own").iterdir()
    assert flodl("export", folder, tmp_path / "out").returncode == 0
    assert_same(safetensors.torch.load_file(tmp_path / "out"), resumed.model)


def test_a_base_outlasts_the_checkpoints_for_a_draft_that_counts_on_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_CHECKPOINT_BUDGET", "0")
    store = CheckpointStore(tmp_path)

    def draft(step, base):
        made = Draft(store, Manifest("run", "x", step, False, {BASE_FILE: describe(base)}))
        if made.wanted:
            made.write(memoryview(base))
        return made

    draft(1, b"old").commit()
    slow = draft(9, b"old")
    for step in (2, 3):
        draft(step, b"new").commit()
    slow.commit()
    with store.newest("run").open(BASE_FILE) as file:
        assert file.read() == b"old"
    for step in (10, 11):
        draft(step, b"new").commit()
    (left,) = bases(store.folder("run"))
    assert left.name == f"base-{hashlib.sha256(b'new').hexdigest()[:16]}.safetensors"
