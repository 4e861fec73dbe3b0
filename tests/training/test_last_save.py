"""No rank reports success while the model is on no disk."""

import subprocess
import sys

import psutil
import pytest
import safetensors.torch
import torch

import flodl_py
from flodl_py._base.deadlines import Deadlines
from flodl_py._training.spool import Spool
from tests.harness.cluster import each, errors_of, in_background
from tests.harness.forkserver import TORCH
from tests.harness.processes import flodl
from tests.harness.remote import Remote, RemoteError, everywhere
from tests.training.kit import Tallying, counted_once

TERMINATE = "lambda r: len(r.batches) == 7 and signal.raise_signal(signal.SIGTERM)"


@pytest.fixture
def own_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_RESCUE_DIR", str(tmp_path / "own"))
    return tmp_path / "own"


def fill_the_disk_of(daemons):
    unlimited = psutil.RLIM_INFINITY
    psutil.Process(daemons.controller.pid).rlimit(psutil.RLIMIT_FSIZE, (2000, unlimited))


def terminated_ranks(daemons, count):
    """Each sends itself SIGTERM after a few batches."""
    ranks = [daemons.own(Remote({}, server=TORCH)) for _ in range(count)]
    everywhere(ranks, "from tests.training.kit import *")
    for rank in ranks:
        rank.begin(f"r = Tallying(4000, policy='sync'); r.train({TERMINATE})")
    return ranks


def test_a_finished_model_that_the_controller_cannot_take_goes_to_a_ranks_disk(
    host, own_disk, tmp_path, capsys
):
    fill_the_disk_of(host(2, flags=["--state", tmp_path / "state"]))
    first, _ = each([Tallying(400), Tallying(400)], Tallying.train)
    (folder,) = own_disk.iterdir()
    assert str(folder) in capsys.readouterr().err
    assert "finished run" in flodl("export", folder, tmp_path / "out").stdout
    assert torch.equal(safetensors.torch.load_file(tmp_path / "out")["sums"], first.model.sums)


def test_a_finished_model_that_no_disk_takes_is_an_error_on_every_rank(host, own_disk, tmp_path):
    fill_the_disk_of(host(2, flags=["--state", tmp_path / "state"]))
    own_disk.write_text("in the way")
    ranks = [Tallying(400), Tallying(400)]
    for rank, error in zip(ranks, errors_of(ranks, Tallying.train), strict=True):
        assert isinstance(error, flodl_py.FlodlError)
        assert "could take its last checkpoint" in str(error)
        rank.assert_each_counted_once()


def test_a_script_that_ends_with_no_state_folder_leaves_no_files(world, own_disk):
    world(1)
    Tallying(40).train()
    assert not own_disk.exists()


@pytest.mark.parametrize("has_state", [True, False], ids=["full disk", "no state folder"])
def test_the_last_ranks_to_get_sigterm_leave_a_folder_that_resumes(
    host, own_disk, tmp_path, has_state
):
    daemons = host(2, flags=["--state", tmp_path / "state"] * has_state)
    fill_the_disk_of(daemons)
    for rank in terminated_ranks(daemons, 2):
        with pytest.raises(RemoteError, match="SystemExit: 0"):
            rank.finish()
    (folder,) = own_disk.iterdir()
    host(1, flags=["--state", folder])
    resumed = Tallying(4000, batch=100).train()
    resumed.assert_each_counted_once()
    assert sum(map(len, resumed.batches)) == 4000 - 2 * 7 * 4


def test_the_last_ranks_to_get_sigterm_all_fail_if_no_disk_takes_the_model(
    host, own_disk, tmp_path
):
    daemons = host(2, flags=["--state", tmp_path / "state"])
    fill_the_disk_of(daemons)
    own_disk.write_text("in the way")
    for rank in terminated_ranks(daemons, 2):
        with pytest.raises(RemoteError, match="SystemExit: 1"):
            rank.finish()
        rank.wait_for_text("FLODL_RESCUE_DIR")


@pytest.mark.parametrize(
    "signals",
    [
        "[signal.raise_signal(signal.SIGTERM) for _ in range(2)]",  # as from a launcher too
        "signal.raise_signal(signal.SIGTERM)",
    ],
    ids=["two signals at once", "the script's own handler exits"],
)
def test_an_awkward_sigterm_still_leaves_a_folder(host, own_disk, signals):
    rank = host(1).own(Remote({}, server=TORCH))
    rank.do("from tests.training.kit import *")
    if "range" not in signals:
        rank.do("signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))")
    with pytest.raises(RemoteError, match="SystemExit: 0"):
        rank.do(f"Tallying(4000, policy='sync').train(lambda r: len(r.batches) == 7 and {signals})")
    rank.wait_for_text("saved the state on this rank's own disk")
    assert len(list(own_disk.iterdir())) == 1


def test_a_rank_whose_relay_stays_away_saves_before_it_fails(host, own_disk, tmp_path, monkeypatch):
    daemons = host(1)
    impatient = Deadlines(connect_s=0.1, redial_s=0.1, patience_s=1.0)
    monkeypatch.setattr(Deadlines, "from_environment", lambda: impatient)
    rank = Tallying(4000, policy="sync")
    with pytest.raises(flodl_py.DeadlineError):
        rank.train(lambda _: len(rank.batches) == 7 and daemons.relays[0].kill())
    (folder,) = own_disk.iterdir()
    assert flodl("export", folder, tmp_path / "out").returncode == 0
    once, more = counted_once(safetensors.torch.load_file(tmp_path / "out")["sums"])
    assert (once, more) == (sorted(index for batch in rank.batches[:6] for index in batch), [])


def test_a_checkpoint_that_runs_out_of_memory_does_not_end_the_rank(
    host, tmp_path, gate, monkeypatch
):
    host(1, flags=["--state", tmp_path, "--checkpoint-every", 0.05])
    save, tries = Spool.append, []

    def fail_once(*arguments):
        tries.append(gate.open())
        if len(tries) == 1:
            raise MemoryError
        return save(*arguments)

    monkeypatch.setattr(Spool, "append", fail_once)
    in_background(Tallying(2000).train, gate).result(60)
    assert flodl("export", tmp_path, tmp_path / "out").returncode == 0
    sums = safetensors.torch.load_file(tmp_path / "out")["sums"]
    assert counted_once(sums) == (list(range(2000)), [])


HOLDS_ITS_LOOP = """
from tests.training.kit import *
rank = Tallying(4000)
run = flodl_py.join(rank.model, rank.optimizer, rank.loader, policy="sync", outer="average")
progress_bar = run.epochs(1)
for _ in progress_bar:
    for step, indices in enumerate(run.loader):
        rank.model(indices).backward()
        rank.optimizer.step()
        rank.optimizer.zero_grad()
        assert step < 5
"""


def test_a_script_that_keeps_a_name_for_its_loop_saves_as_it_fails(host, tmp_path):
    host(1, flags=["--state", tmp_path])
    assert subprocess.run([sys.executable, "-c", HOLDS_ITS_LOOP], timeout=60).returncode == 1
    assert flodl("export", tmp_path, tmp_path / "out").returncode == 0
    once, more = counted_once(safetensors.torch.load_file(tmp_path / "out")["sums"])
    assert (len(once), more) == (20, [])
