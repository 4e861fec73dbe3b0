"""Stored checkpoints of each version still open. tests/release holds more of version 1."""

import shutil

import pytest
import safetensors.torch
import torch

from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._protocol.records import CHECKPOINT_VERSION
from tests.checkpoints.kit import assert_same
from tests.checkpoints.sample import BasedLearner, sample
from tests.harness.processes import flodl
from tests.release.learners import STOP, Learner
from tests.release.processes import SAMPLES


def export(state, *flags):
    done = flodl("export", state, state / "out", *flags)
    assert done.returncode == 0, done.stderr
    return safetensors.torch.load((state / "out").read_bytes())


@pytest.mark.parametrize("version", range(2, CHECKPOINT_VERSION + 1))
def test_a_checkpoint_is_exported(tmp_path, version):
    shutil.copytree(sample(version), tmp_path / "runs" / "default")
    whole, keys = export(tmp_path), Learner().model.state_dict().keys()
    assert whole.keys() == keys | {"table"}
    assert torch.equal(whole["table"], torch.full((128, 128), 0.5))
    assert_same(export(tmp_path, "--trainable"), {key: whole[key] for key in keys - {"0.bias"}})
    assert export(tmp_path, "--part", "ema").keys() == {"weight", "bias"}


@pytest.mark.parametrize("version", range(2, CHECKPOINT_VERSION + 1))
def test_a_checkpoint_resumes(runs, version):
    whole = BasedLearner().train()
    runs.next("default")
    shutil.copytree(sample(version), runs.folder("default"))
    resumed = BasedLearner(seed=1).train()
    assert runs.warnings() == {}
    stored = CheckpointStore(runs.state)
    assert stored.newest("default").manifest.samples == stored.newest("first").manifest.samples
    assert not list(runs.folder("default").glob("displaced-*"))
    assert resumed.seen == whole.seen[STOP:]
    assert resumed.scheduler.get_last_lr() == pytest.approx(whole.scheduler.get_last_lr())
    assert resumed.extra["steps"] == whole.extra["steps"]
    torch.testing.assert_close(resumed.extra["ema"].weight, whole.extra["ema"].weight)
    # Adam turns rounding noise in a gradient that should be 0 into steps, so those are left out.
    for name in ("table", "0.weight", "0.bias", "3.weight", "5.weight", "narrow"):
        got, expected = (one.model.state_dict()[name] for one in (resumed, whole))
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)


def test_parts_of_a_checkpoint_of_version_1_are_exported(tmp_path):
    folder = tmp_path / "runs" / "weighted" / "checkpoint-000001"
    shutil.copytree(SAMPLES / "checkpoint_version_1_weighted", folder)
    assert export(tmp_path).keys() - export(tmp_path, "--trainable").keys() == {"0.bias"}
    stored = safetensors.torch.load_file(folder / "training.safetensors")
    head = {key: stored[f"extra_state/head/{key}"] for key in ("weight", "bias")}
    assert_same(export(tmp_path, "--part", "head"), head)
