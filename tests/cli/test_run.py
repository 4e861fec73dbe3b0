import os
import re
import signal
import subprocess
import textwrap
import threading
import time
from importlib.util import find_spec

import psutil
import pytest

from flodl_py._cli import devices
from flodl_py._cli.output import forward
from tests.harness.forkserver import NO_TORCH
from tests.harness.processes import FLODL, ROOT, Process, flodl, is_gone, wait_until

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")

# Runs until all of WORLD_SIZE ranks are in and one of them has been restarted.
UNTIL_REJOINED = """
    with flodl_py.connect() as group:
        print("in")
        while True:
            restarts = np.array(int(os.environ["FLODL_RESTARTS"]))
            ranks = group.all_reduce([restarts]).ranks
            if restarts and len(ranks) == int(os.environ["WORLD_SIZE"]):
                break
            if len(ranks) < int(os.environ["WORLD_SIZE"]):
                group.admit()
        print("whole again", group.members)
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "script.py"
        path.write_text(
            "import os, sys, time\nimport numpy as np, flodl_py\n" + textwrap.dedent(body)
        )
        return path

    return write


@pytest.fixture
def launch():
    started = []
    yield (
        lambda *flags, env=None: (
            started.append(Process([*FLODL, "run", *flags], env, NO_TORCH)) or started[-1]
        )
    )
    for process in started:
        process.kill()


def test_ranks_get_their_variables_and_arguments_and_their_output_is_prefixed(script):
    path = script("""
        with flodl_py.connect() as group:
            names = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
            print(*(os.environ[name] for name in names), group.members, sys.argv[1:])
            sys.stderr.write("no newline")
    """)
    result = flodl("run", "-n", 2, path, "-n", "--help", "a b")
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == [
        f"[rank {rank}] {rank} {rank} 2 (0, 1) ['-n', '--help', 'a b']" for rank in range(2)
    ]
    assert "[rank 1] no newline\n" in result.stderr


@pytest.mark.parametrize("when", ["before connecting", "in the run"])
def test_one_ranks_crash_spares_the_others_and_shows_in_the_exit_status(script, when):
    path = script("""
        def crash(when):
            if os.environ["RANK"] == "1" and when == sys.argv[1]:
                os._exit(7)
        crash("before connecting")
        group = flodl_py.connect()
        crash("in the run")
        print(group.average([np.ones(1)]).ranks)
    """)
    result = flodl("run", "-n", 3, path, when)
    assert result.returncode == 7
    assert sorted(result.stdout.splitlines()) == ["[rank 0] (0, 2)", "[rank 2] (0, 2)"]


def test_max_restarts_starts_a_killed_rank_again(script, launch):
    launcher = launch("-n", 2, "--max-restarts", 1, script(UNTIL_REJOINED))
    launcher.wait_for_text("] in", count=2)
    children = psutil.Process(launcher.pid).children()
    next(child for child in children if child.environ().get("RANK") == "1").kill()
    assert launcher.wait() == 0
    assert sum("whole again (0, 1)" in line for line in launcher.lines) == 2


def test_a_restarted_rank_does_not_wait_for_a_run_that_has_finished(script):
    path = script("""
        with flodl_py.connect() as group:
            assert group.rank == 0
            group.barrier()
    """)
    result = flodl("run", "-n", 2, "--max-restarts", 1, path)
    assert result.returncode == 1
    assert "the run finished before it was admitted again" in result.stderr


def test_a_rank_that_fails_after_a_finished_run_does_not_run_it_again_alone(script):
    path = script("""
        with flodl_py.connect() as group:
            print("ran with", group.members)
        sys.exit(group.rank)
    """)
    result = flodl("run", "-n", 2, "--max-restarts", 1, path)
    assert result.returncode == 1
    assert sorted(result.stdout.splitlines()) == [f"[rank {r}] ran with (0, 1)" for r in range(2)]


def test_a_silent_hosts_rank_numbers_go_to_its_replacement(script, launch, cluster):
    started = cluster([2], scale=0.4)
    path = script("print('leased', os.environ['RANK']); g = flodl_py.connect(); time.sleep(120)")
    first = launch("--controller", started.address, path, env=started.env)
    first.wait_for_text("leased 0")
    started.connect(1)
    family = [psutil.Process(first.pid)]
    family += family[0].children()
    try:
        for process in family:
            process.suspend()
        started.controller.wait_for("rank lost", rank=0)
        second = launch("--controller", started.address, path, env=started.env)
        assert second.wait_for_text("leased").endswith("leased 0")
    finally:
        for process in family:
            process.resume()


def test_two_launchers_lease_ranks_and_a_killed_relay_is_started_again(script, launch, cluster):
    started = cluster([3])
    flags = ["--controller", started.address, "--max-restarts", 1, script(UNTIL_REJOINED)]
    launchers = [launch("-n", count, *flags, env=started.env) for count in (1, 2)]
    launchers[1].wait_for_text("] in", count=2)
    children = psutil.Process(launchers[1].pid).children()
    next(child for child in children if "relay" in child.cmdline()).kill()
    assert [launcher.wait() for launcher in launchers] == [0, 0]
    lines = [line for launcher in launchers for line in launcher.lines]
    assert sorted(line for line in lines if "whole again" in line) == [
        f"[rank {rank}] whole again (0, 1, 2)" for rank in range(3)
    ]
    assert any("ConnectionLostError" in line for line in launchers[1].lines)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_launcher(script, launch, cluster, number):
    started = cluster([2])
    path = script("""
        import signal
        group = flodl_py.connect()
        if group.rank:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork():
            group.average([np.ones(1 << 20)])
            print("ready")
        time.sleep(120)
    """)
    launcher = launch("-n", 2, "--controller", started.address, path, env=started.env)
    launcher.wait_for_text("ready", count=2)
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) == 6  # a reaper, a relay, two ranks and their children
    launcher.signal(number)
    wait_until(lambda: all(map(is_gone, family)), "all are gone")
    assert launcher.wait() in (128 + number, -number)
    started.controller.wait_for("run ended")


def test_a_slow_reader_still_gets_every_line(script):
    path = script("print('line\\n' * 9000, end='')")  # more than our stdout holds, once prefixed
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*FLODL, "run", path], bufsize=8192, **pipes) as launcher:
        first = launcher.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(2.5)
        assert [first, *launcher.stdout] == [b"[rank 0] line\n"] * 9000


def test_two_runs_on_one_host_never_mix(script, launch):
    path = script("""
        x = np.array(float(sys.argv[1]))
        with flodl_py.connect() as group:
            group.all_reduce([x])
        print("sum", x)
    """)
    for launcher, total in [(launch("-n", 2, path, value), 2.0 * value) for value in (1, 10)]:
        assert launcher.wait() == 0
        assert sum(line.endswith(f"sum {total}") for line in launcher.lines) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["missing.py"], "no script at missing.py"),
        (["-n", 0, __file__], "-n must be from 1"),
        (["--controller", "127.0.0.1:9", __file__], "No salt is set"),
    ],
)
def test_a_bad_command_line_is_one_line(flags, cause):
    result = flodl("run", *flags)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, cause in line) == (2, True)


@needs_torch
def test_the_example_learns_from_a_named_file_and_the_ranks_end_identical(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 100)
    flags = ["--text", tmp_path / "text", "--epochs", 8, "--batch-size", 8, "--compare"]
    result = flodl("run", "-n", 2, ROOT / "examples/train_lm.py", *flags)
    assert result.returncode == 0, result.stderr
    first, last = re.search(r"validation loss (\S+) -> (\S+),", result.stdout).groups()
    assert float(last) < float(first) / 3
    one, other = re.findall(r"weights sha256 (\w+)", result.stdout)
    assert one == other
    ((together, alone),) = re.findall(r"loss (\S+) together, and (\S+) alone", result.stdout)
    assert together == last
    assert float(alone) < float(first) / 3


def test_a_progress_bar_redraws_on_a_terminal_and_gives_lines_in_a_file(tmp_path):
    (tmp_path / "in").write_bytes(b"\r1%\r2%\r\ndone\n\nbad \xff")
    with (tmp_path / "out").open("wb") as out:
        forward((tmp_path / "in").open("rb"), out.fileno(), b"> ", threading.Event())
    assert (tmp_path / "out").read_bytes() == b"> 1%\n> 2%\n> done\n> \n> bad \xff\n"
    screen, terminal = os.openpty()
    forward((tmp_path / "in").open("rb"), terminal, b"> ", threading.Event())
    assert os.read(screen, 1000).startswith(b"> 1%\x1b[K\r> 2%\x1b[K\r\n")
    os.close(screen)
    os.close(terminal)


@needs_torch
def test_ranks_are_placed_only_on_the_gpus_that_the_worker_can_use(monkeypatch):
    monkeypatch.setattr(devices, "_DRIVER_NODES", ["/dev/null"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.usable_gpus() == []  # the real report
    monkeypatch.setattr(devices, "_REPORT", "print([0, 2])")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 5, GPU-6f")
    assert devices.usable_gpus() == ["4", "GPU-6f"]


def test_ranks_get_the_grace_that_is_asked_for_and_the_relay_its_flags(cluster, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: time.sleep(3.3) or sys.exit(0))\n"
        "print('ready')\n"
        "signal.pause()\n"
    )
    hosts = cluster([1])
    flags = ["--controller", hosts.address, "--stop-grace", 30, "--peer-listen", "127.0.0.2:0"]
    with Process([*FLODL, "run", *flags, tmp_path / "slow.py"], hosts.env, NO_TORCH) as launcher:
        assert launcher.wait_for("listening for relays")["address"].startswith("127.0.0.2:")
        launcher.wait_for_text("ready")
        launcher.signal(signal.SIGTERM)
        assert launcher.wait() == 0


def test_ranks_keep_their_relay_when_every_process_is_signalled_and_twice(script, launch):
    path = script("""
        import signal
        heard = []  # a mask would not cover the threads that numpy has started
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        with flodl_py.connect() as group:
            print("ready")
            while not (heard and os.path.exists(sys.argv[1])):
                group.barrier()
            print("a last round on", group.average([np.ones(1)]).ranks)
    """)
    signalled = path.with_name("signalled")
    launcher = launch("--stop-grace", 30, path, signalled)
    launcher.wait_for_text("ready")
    family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()]
    for _ in range(2):
        for process in family:
            process.terminate()
        time.sleep(0.1)  # or the kernel would merge the two
    signalled.touch()
    assert launcher.wait() == 0, launcher.lines
    assert "[rank 0] a last round on (0,)" in launcher.lines
    assert launcher.events("stopped", component="relay")
