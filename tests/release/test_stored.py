"""The checkpoints and controller states that the release stored still open whole."""

import hashlib
import json
import shutil

import pytest
import safetensors.torch
import torch

from flodl_py.placement import Checkpoint
from tests.release.learners import STOP, Learner, WeightedLearner
from tests.release.processes import SAMPLES, as_a_rank_of, controller, flodl, output_of, relay

# A folder's is of its files, joined in the order of their names.
SHA256 = """
    29ea20bbab0589947d1c3b52daab769f03572caa9aa7f2751ee4497dd4474163  checkpoint_version_1
    d9cf6141f6240b441df6286aa3a16c4a5214cc7bce8cbd63092924afbbe7bcf0  checkpoint_version_1_weighted
    5fefeef9f96e160f194250e4b1d629b97ccbc5d1012457efac08b138c7930f19  pickles.json
    8747ed1c6a126be18c9121c098d20a86dd04c65d560ca4b2f140a22313bf2b43  state_version_1.json
    89f4155f635c8293fbef62f107336cf493efb22769607ac67df03a75ec6aed3b  state_version_1_subgroup.json
    10d1263ced04de7b56796c059c383a73a5dc0430eec35e8f17cabf425ae368f2  surface.json
"""
# By the name of the run that each is of.
CHECKPOINTS = {"default": "checkpoint_version_1", "weighted": "checkpoint_version_1_weighted"}


@pytest.mark.parametrize("line", SHA256.strip().splitlines(), ids=lambda line: line.split()[1])
def test_a_sample_is_as_it_was_stored(line):
    digest, name = line.split()
    path = SAMPLES / name
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    assert hashlib.sha256(b"".join(f.read_bytes() for f in files)).hexdigest() == digest


def state_with_checkpoints(folder):
    for run, sample in CHECKPOINTS.items():
        shutil.copytree(SAMPLES / sample, folder / "runs" / run / "checkpoint-000001")
    return folder


def test_a_checkpoint_is_exported(tmp_path):
    run, file = "default", tmp_path / "out.safetensors"
    output_of(flodl("export", state_with_checkpoints(tmp_path / "state"), file, "--run", run))
    stored = safetensors.torch.load_file(SAMPLES / CHECKPOINTS[run] / "model.safetensors")
    expected = stored | {"3.weight": stored["1.weight"]}
    torch.testing.assert_close(safetensors.torch.load_file(file), expected, rtol=0, atol=0)
    assert (Checkpoint(file).path, set(Checkpoint(file))) == (file, set(expected))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    state = state_with_checkpoints(tmp_path_factory.mktemp("state"))
    with controller("--state", state) as center, relay(center) as started:
        yield started


def resume_beside_a_whole_run(kind, run, host, monkeypatch):
    as_a_rank_of(host, monkeypatch, run)
    resumed = kind(seed=1).train()
    as_a_rank_of(host, monkeypatch, f"whole {run}")
    whole = kind().train()
    assert resumed.seen == whole.seen[STOP:]
    assert resumed.scheduler.get_last_lr() == pytest.approx(
        whole.scheduler.get_last_lr(), abs=1e-12
    )
    # Adam turns rounding noise in a gradient that should be 0 into steps, so those are left out.
    for name in ("0.weight", "1.weight", "3.bias", "5.weight", "narrow", "2.num_batches_tracked"):
        got, expected = (one.model.state_dict()[name] for one in (resumed, whole))
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)
    return resumed.extra, whole.extra


def test_a_checkpoint_of_version_1_resumes(host, monkeypatch):
    resumed, whole = resume_beside_a_whole_run(Learner, "default", host, monkeypatch)
    assert resumed == whole


def test_a_checkpoint_with_a_weighted_sampler_resumes(host, monkeypatch):
    resumed, whole = resume_beside_a_whole_run(WeightedLearner, "weighted", host, monkeypatch)
    torch.testing.assert_close(resumed["noise"], whole["noise"])
    torch.testing.assert_close(resumed["head"].state_dict(), whole["head"].state_dict())


@pytest.mark.parametrize(
    ("sample", "number", "hosts", "gone"),
    [
        (
            "state_version_1.json",
            17,
            {"north": [0], "süd": [2]},
            (1, "", "lost", "its connection closed"),
        ),
        ("state_version_1_subgroup.json", 1, {"north": [0, 1]}, (2, "north", "left", "it left")),
    ],
)
def test_a_controller_takes_up_a_stored_run(tmp_path, sample, number, hosts, gone):
    shutil.copy(SAMPLES / sample, tmp_path / "controller.json")
    # With long deadlines, since the hosts that it waits for never come.
    with controller("--state", tmp_path, FLODL_NET_TIMEOUT_SCALE=100) as center:
        status = json.loads(output_of(flodl("status", "--json", "--controller", center.address)))
    assert (status["state"], status["round"]) == ("running", number)
    assert {host["name"]: host["ranks"] for host in status["hosts"]} == hosts
    assert gone in [(r["rank"], r["host"], r["state"], r["why"]) for r in status["ranks"]]
