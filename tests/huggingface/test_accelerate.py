"""Accelerate loops in real processes, against the same script alone."""

import sys

import pytest
import torch

from tests.harness.processes import FLODL, Process
from tests.test_manual import blocks
from tests.training.kit import counted_once
from tests.training.plans import every_strategy


@pytest.mark.parametrize("steps", [None, 4])
def test_exact_gives_one_process_s_weights_rates_and_losses(pair, start, steps):
    code = f"accelerated.fit('exact', [('exact', [5, 3])], {steps})"
    results, alone = [rank.result() for rank in pair(code)], start(code).result()
    for result in results:
        torch.testing.assert_close(result["move"], alone["move"], rtol=1e-3, atol=1e-5)
        for name in ("rates", "losses"):  # one rank takes the first of `run.steps`
            assert result[name][-3:] == pytest.approx(alone[name][-3:], rel=1e-4)
    assert [result["is_main"] for result in (*results, alone)] == [True, False, True]


def test_whole_batches_in_mixed_precision_follow_the_schedule_to_its_end(pair):
    first, second = (r.result() for r in pair("accelerated.fit('sync', mixed_precision='bf16')"))
    assert torch.equal(first["move"], second["move"])
    assert first["dtypes"] == ["torch.bfloat16"]
    assert first["position"] == second["position"] == 15


@pytest.mark.parametrize(
    ("policy", "plan"),
    [("cadence", ()), pytest.param("auto", every_strategy(4), marks=pytest.mark.slow)],
)
def test_no_sample_is_left_in_an_unfinished_accumulation(pair, policy, plan):
    for rank in pair(f"accelerated.count(403, {policy!r}, {plan})"):
        assert counted_once(rank.result()) == (list(range(3 * 403)), [])


@pytest.mark.slow
def test_a_prepared_stream_is_shared_out(pair):
    for rank in pair("accelerated.count_a_stream(403)"):
        assert counted_once(rank.result()) == (list(range(403)), [])


def test_batches_go_to_the_loader_s_device(pair):
    assert set.union(*(r.result() for r in pair("accelerated.devices_of_batches()"))) == {"meta"}


def test_a_rank_takes_the_gpu_of_its_local_rank_and_starts_no_ddp(_daemons, start):
    chosen = start("accelerated.device_among(4)", _daemons, LOCAL_RANK="6").result()
    assert chosen == ("cuda:2", ["cuda:2"], 1, "6")


def test_a_stream_that_skips_batches_is_refused(start):
    assert "skip_first_batches" in start("accelerated.join_after_skipping()").error()


def example(folder, *, imports_late=False):
    """With cpu=True, accelerate would start DDP on a machine without a GPU too."""
    (text,) = blocks("docs/accelerate.md", "python")
    text = text.replace("Accelerator(", "Accelerator(cpu=True, ")
    if imports_late:
        text = text.replace("import flodl_py\n", "").replace("run =", "import flodl_py\nrun =")
    (folder / "train.py").write_text(text)
    return folder / "train.py"


@pytest.mark.parametrize("imports_late", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_example_in_the_manual_runs_under_the_launcher(tmp_path, imports_late):
    with Process([*FLODL, "run", "-n", 2, example(tmp_path, imports_late=imports_late)]) as run:
        assert run.wait(150) == 0, "\n".join(run.lines)


@pytest.mark.slow
def test_under_torchrun_accelerate_keeps_its_ddp_and_join_says_what_to_do(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with Process([*launch, example(tmp_path)], {"GLOO_SOCKET_IFNAME": "lo"}) as run:
        assert run.wait(150) != 0
        run.wait_for_text("accelerate has started DDP among 2 processes")
