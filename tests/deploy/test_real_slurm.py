"""The batch file on a real Slurm: however a job ends, no rank loses more than a window."""

import time
from itertools import chain
from operator import itemgetter

import pytest

from tests.deploy.files import SBATCH
from tests.deploy.slurm import NODES, Slurm, slurm_works
from tests.harness.processes import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(500),
    pytest.mark.skipif(not slurm_works(), reason="needs root, Slurm and munge"),
]

# Each process notes its steps. A window has ended when the weights changed between two of them.
TRAIN = """
import os, secrets, time, torch, flodl_py
model = torch.nn.Linear(4, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
run = flodl_py.join(model, optimizer)
notes = open(f"steps-{os.environ['SLURMD_NODENAME']}-{secrets.token_hex(4)}", "w", buffering=1)
window, weights = 0, model.weight.tolist()
for step in run.steps(10**6):
    window += weights != model.weight.tolist()
    optimizer.zero_grad()
    (model(torch.randn(8, 4)) - torch.randn(8, 1)).square().mean().backward()
    optimizer.step()
    weights = model.weight.tolist()
    print(step, window, time.time_ns(), file=notes)
    time.sleep(0.02)
"""
START_S = 120
WINDOWS = 4  # more than may be lost


class Training:
    def __init__(self, slurm, folder):
        self.slurm, self._folder = slurm, folder
        (folder / "train.py").write_text(TRAIN)

    def submit(self, *flags):
        self.job = self.slurm.submit(*flags, SBATCH, "train.py")

    def notes(self):
        """{process: [(step, window, time)]}"""
        texts = {path.name: path.read_text() for path in self._folder.glob("steps-*")}
        lines = {name: text.split("\n")[:-1] for name, text in texts.items()}
        return {name: [tuple(map(int, x.split())) for x in lines[name]] for name in lines}

    def wait_for(self, condition, what):
        try:
            wait_until(lambda: time.sleep(0.2) or condition(), what, START_S)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.slurm.output(self.job)}") from None

    def wait_for_state(self, *states):
        self.wait_for(lambda: self.slurm.state(self.job) in states, f"the job is {states}")

    def wait_for_progress(self, ranks):
        """Until so many are some windows past every step so far."""
        last = max((step for notes in self.notes().values() for step, *_ in notes), default=0)

        def ahead():
            windows = [
                {w for step, w, _ in notes if step > last} for notes in self.notes().values()
            ]
            return sum(len(each) > WINDOWS for each in windows) >= ranks

        self.wait_for(ahead, "the training has gone on")

    def lose(self, node):
        self.slurm.lose(node)
        # What Slurm would conclude by itself after its SlurmdTimeout
        self.slurm.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=lost")

    def lost_windows(self, ranks):
        """For each node, how many windows a job that is starting, on so many ranks, takes again."""
        earlier = self.notes()
        self.wait_for_progress(ranks)
        in_order = sorted(chain(*self.notes().values()), key=itemgetter(2))
        last_taken = {step: at for step, _, at in in_order}
        lost = dict.fromkeys(NODES, 0)
        for name, notes in earlier.items():
            windows = {window for step, window, at in notes if at < last_taken[step]}
            lost[name.split("-")[1]] += len(windows)
        return lost


@pytest.fixture
def training(tmp_path):
    with Slurm(tmp_path) as slurm:
        yield Training(slurm, tmp_path)


def test_a_requeue_a_time_limit_and_a_cancel_lose_nothing_and_a_lost_node_its_window(training):
    """One training for all, since most of the time goes on starting jobs."""
    slurm = training.slurm
    training.submit()
    training.wait_for_progress(2)

    slurm.run("scontrol", "requeue", training.job)
    training.wait_for_state("PENDING")
    assert training.lost_windows(2) == {"n1": 0, "n2": 0}

    # Within two minutes, so Slurm sends its warning at its next look at the clock.
    slurm.run("scontrol", "update", f"JobId={training.job}", "EndTime=now+100")
    training.wait_for_state("COMPLETED")
    training.submit()
    assert training.lost_windows(2) == {"n1": 0, "n2": 0}

    slurm.run("scancel", training.job)
    training.wait_for_state("CANCELLED")
    training.submit()
    assert training.lost_windows(2) == {"n1": 0, "n2": 0}

    training.lose("n2")
    training.wait_for_progress(1)
    slurm.run("scancel", training.job)
    training.wait_for_state("CANCELLED")
    training.submit("--nodes=1")
    assert training.lost_windows(1) in ({"n1": 0, "n2": 0}, {"n1": 0, "n2": 1})


def test_the_loss_of_the_controllers_node_costs_a_window(training, tmp_path):
    training.submit()
    training.wait_for_progress(2)
    training.lose("n1")
    training.slurm.run("scancel", training.job)  # Slurm may leave it running, with no script
    training.wait_for_state("CANCELLED", "NODE_FAIL")
    assert list(tmp_path.glob("flodl-state/flodl-rescue-*"))
    training.submit("--nodes=1")
    assert max(training.lost_windows(1).values()) <= 1
    assert "[rank 0]" in training.slurm.output(training.job)


def test_the_tasks_of_a_plain_srun_find_each_other(training, monkeypatch):
    monkeypatch.setenv("FLODL_SALT", "5a" * 16)
    script = "import flodl_py\nwith flodl_py.connect() as group: print(group.members)"
    output = training.slurm.run("srun", "--nodes=2", "--ntasks-per-node=2", "python", "-c", script)
    assert output.splitlines() == ["(0, 1, 2, 3)"] * 4
