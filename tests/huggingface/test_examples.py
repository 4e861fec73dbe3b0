import re
import subprocess
import sys

import pytest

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
