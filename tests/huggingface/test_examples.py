import re
import signal
import subprocess
import sys

import pytest
import torch

from tests.harness.processes import FLODL, ROOT, Process, wait_until

EXAMPLE = ROOT / "examples" / "finetune_huggingface.py"
RESULT = re.compile(r"validation loss (\S+) -> (\S+), weights sha256 (\w+)")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LONG_S = 900


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        [*FLODL, "run", "-n", "2"],
        [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"],
    ],
    ids=["flodl", "torchrun"],
)
def test_the_example_in_the_manual_runs_under_a_launcher(script, launcher):
    # With use_cpu, accelerate would start DDP on a machine without a GPU too.
    script.write_text(script.read_text().replace('"output",', '"output", use_cpu=True,'))
    result = subprocess.run([*launcher, script], cwd=script.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (script.parent / "output" / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.timeout(2 * LONG_S)
def test_distilgpt2_fine_tunes_on_two_ranks_through_a_kill(cluster, tmp_path):
    hosts = cluster([1, 1])

    def start(rank):
        options = ["--samples", 144, "--output", tmp_path / str(rank)]
        env = {"FLODL_RELAY": hosts.relay_of(rank), "RANK": str(rank), "WORLD_SIZE": "2"}
        env |= {"LOCAL_RANK": "0", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        # To a file, since the Trainer prints dicts that would be read as JSON.
        shell = ["sh", "-c", 'exec "$@" > "$0"', tmp_path / f"{rank}.out"]
        return hosts.own(Process([*shell, sys.executable, EXAMPLE, *options], hosts.env | env))

    (tmp_path / "0.out").touch()
    killed, steady = start(0), start(1)
    wait_until(lambda: "'loss'" in (tmp_path / "0.out").read_text(), "it has trained", LONG_S)
    killed.kill()
    restarted = start(0)
    restarted.wait_for("caught up", seconds=LONG_S)
    for rank in (restarted, steady):
        assert rank.wait(LONG_S) == 0, "\n".join(rank.lines[-40:])
    results = {RESULT.search((tmp_path / f"{rank}.out").read_text()).groups() for rank in (0, 1)}
    ((first_loss, last_loss, digest),) = results
    print(*steady.events("metrics"), *restarted.events("caught up"), sep="\n")
    print(f"validation loss {first_loss} -> {last_loss}, weights {digest}")
    assert float(last_loss) < float(first_loss) - 0.1
    assert len(list(tmp_path.glob("*/model.safetensors"))) == 1


@pytest.fixture
def base_model(start, tmp_path):
    start(f"adapted().save_base_model({str(tmp_path / 'base')!r})").result()
    return str(tmp_path / "base")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"padding_free": True, "max_length": None}])
def test_exact_gives_sft_trainer_the_adapter_of_one_process(pair, start, base_model, options):
    code = f"adapted().fine_tune({base_model!r}, [('exact', [5, 3])], **{options})"
    (leader, other), alone = (rank.result() for rank in pair(code)), start(code).result()
    assert torch.equal(leader["adapter"], other["adapter"])
    torch.testing.assert_close(leader["adapter"], alone["adapter"], rtol=0, atol=1e-4)
    assert leader["entropies"] == pytest.approx(alone["entropies"], rel=1e-4)


def losses_through_a_kill_and_a_resume(cluster, start, folder, arguments, steps):
    """Alone, and on those of two ranks that print one."""
    hosts = cluster([2], flags=["--state", folder / "state"])
    code = f"adapted().run_example(*{list(map(str, arguments))}, steps_between_faults={steps})"
    ranks = [start(code, hosts, rank) for rank in range(2)]
    assert sorted(rank.wait(150) for rank in ranks) == [-signal.SIGKILL, 0]
    assert [end["error"] for rank in ranks for end in rank.events("ended")] == ["SystemExit: 0"]
    hosts.controller.wait_for("run ended")
    code = f"adapted().run_example(*{list(map(str, arguments))})"
    ranks = [start(code, hosts, rank) for rank in range(2)]
    assert [rank.wait(150) for rank in ranks] == [0, 0]
    assert any(rank.events("resumed from a checkpoint") for rank in ranks)
    lines = [start(code).result(), *filter(None, (rank.result() for rank in ranks))]
    print("alone, and on two ranks:", *lines, sep="\n")
    return [float(line.split()[2]) for line in lines]


@pytest.mark.slow
def test_the_accelerate_loop_reaches_its_loss_through_a_kill_and_a_resume(cluster, start, tmp_path):
    arguments = [ROOT / "examples/train_accelerate.py"]
    alone, leader = losses_through_a_kill_and_a_resume(cluster, start, tmp_path, arguments, 300)
    assert leader < 1.02 * alone


@pytest.mark.slow
def test_lora_on_a_stream_stops_early_at_its_loss_through_a_kill_and_a_resume(
    cluster, start, tmp_path, base_model
):
    arguments = [ROOT / "examples/finetune_lora.py", "--model", base_model]
    alone, *ranks = losses_through_a_kill_and_a_resume(cluster, start, tmp_path, arguments, 30)
    assert ranks[0] == ranks[1] == pytest.approx(alone, rel=0.005)  # it falls by over 3%
    assert not (tmp_path / "adapter/checkpoint-1000").exists()
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
