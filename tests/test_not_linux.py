"""The suite's main cases, with the fallbacks that macOS would take. None of it runs on macOS."""

import subprocess
import sys

import pytest

from tests.harness.forkserver import NOT_LINUX, ROOT
from tests.harness.processes import Process

CASES = {
    "client/test_average": ["the_weighted_mean_is_the_same_to_the_bit_on_every_rank"],
    "cli/test_run": [
        "ranks_get_their_variables_and_arguments_and_their_output_is_prefixed",
        "ranks_keep_their_relay_when_every_process_is_signalled_and_twice",
    ],
    "cli/test_doctor": ["each_fault_is_named_and_nothing_else_is_blamed"],
    "cli/test_invite": ["one_pasted_line_lets_commands_in_and_shows_no_secret_on_the_wire"],
    "failures/test_lost_processes": [
        "a_frozen_host_is_dropped_and_its_stale_round_is_refused_when_it_wakes",
        "a_forked_child_neither_signs_a_rank_off_nor_keeps_it_alive",
    ],
    "rendezvous/test_torchrun": ["numpy_ranks_connect_twice_on_one_node"],
    "rendezvous/test_controller": [
        "two_steps_share_a_host_daemon_and_replace_it_when_it_is_killed"
    ],
    "training/test_loop": ["every_sample_counts_once_at_unequal_speeds_and_batch_sizes"],
    "training/test_stopping": ["a_stop_loses_no_batch_and_the_resume_repeats_none"],
}
WITH_WORKERS = """
import os, signal, torch, flodl_py
if __name__ == "__main__":
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.ones(64, 4), 4, num_workers=1)
    run = flodl_py.join(model, optimizer, loader, policy="auto")
    for epoch in run.epochs(10**6):
        for inputs in run.loader:
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if epoch == 1:
            os.kill(os.getpid(), signal.SIGTERM)
"""
ENV = {"PYTHONPATH": f"{ROOT}:{NOT_LINUX}"}

pytestmark = pytest.mark.slow


@pytest.mark.timeout(400)
def test_the_main_cases_pass(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENV["PYTHONPATH"])
    cases = [f"tests/{file}.py::test_{name}" for file, names in CASES.items() for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "", *cases]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_a_rank_with_spawned_data_workers_trains_and_saves_at_sigterm(tmp_path):
    (tmp_path / "train.py").write_text(WITH_WORKERS)
    command = [sys.executable, "-m", "flodl_py", "run", "--state", tmp_path, tmp_path / "train.py"]
    with Process(command, ENV) as launcher:
        assert launcher.wait(150) == 0, launcher.lines
    assert launcher.events("checkpoint stored")
    assert not [line for line in launcher.lines if "Traceback" in line]
