import signal

import psutil
import pytest

from tests.harness.namespaces import can_unshare
from tests.harness.processes import flodl, wait_until
from tests.harness.remote import RemoteError, everywhere

AVERAGE = """
x = np.full(6_000_000, 10.0 * g.rank, np.float32)
done = g.average([x])
done.number, done.ranks, np.unique(x)
"""
# Sends this process a signal when it has given its relay a third of the payload.
IN_MID_PAYLOAD = """
from flodl_py._reduce.packing import Packed
pieces = Packed.pieces
def interrupted(self, start, stop):
    if start >= self.layout.nbytes // 3:
        Packed.pieces = pieces
        os.kill(os.getpid(), signal.{name})
    return pieces(self, start, stop)
Packed.pieces = interrupted
"""
QUICK = 0.4  # deadlines short enough to wait for, and long enough for a busy machine


@pytest.mark.parametrize("transport", ["auto", "socket"])
@pytest.mark.parametrize("ranks_on", [[3], [1, 2]], ids=["one host", "two hosts"])
def test_a_rank_killed_in_mid_payload_leaves_no_trace_in_the_result(cluster, ranks_on, transport):
    started = cluster(ranks_on)
    *survivors, victim = started.remotes({"FLODL_TRANSPORT": transport})
    victim.begin(IN_MID_PAYLOAD.format(name="SIGKILL") + AVERAGE)
    assert everywhere(survivors, AVERAGE) == [[1, [0, 1], [5]]] * 2
    if len(ranks_on) > 1:  # else the controller never heard of the first attempt
        started.controller.wait_for("retrying the round", why="rank 2 is gone")


def test_a_rank_stopped_in_mid_payload_is_evicted_cannot_spoil_a_round_and_rejoins(cluster):
    started = cluster([3], scale=QUICK)
    *survivors, victim = ranks = started.remotes()
    victim.begin(IN_MID_PAYLOAD.format(name="SIGSTOP") + AVERAGE)
    assert everywhere(survivors, AVERAGE) == [[1, [0, 1], [5]]] * 2
    victim.signal(signal.SIGCONT)  # it goes on writing, into memory that nobody reads any more
    assert everywhere(survivors, AVERAGE) == [[2, [0, 1], [5]]] * 2
    with pytest.raises(RemoteError, match=r"EvictedError: .*was stopped"):
        victim.finish()
    assert victim.do("np.unique(x)") == [20]
    victim.begin("g = flodl_py.connect()")
    started.controller.wait_for("rank waits for admit()")
    everywhere(survivors, "g.admit().ranks")
    victim.finish()
    assert everywhere(ranks, AVERAGE) == [[4, [0, 1, 2], [10]]] * 3


def test_ctrl_c_in_mid_round_takes_the_rank_out_with_its_tensors_intact(cluster):
    survivor, victim = cluster([2]).remotes()
    victim.do("signal.signal(signal.SIGINT, signal.default_int_handler)")
    victim.begin(IN_MID_PAYLOAD.format(name="SIGINT") + AVERAGE)
    assert survivor.do(AVERAGE) == [1, [0], [0]]
    with pytest.raises(RemoteError, match="KeyboardInterrupt"):
        victim.finish()
    assert victim.do("np.unique(x)") == [10]
    with pytest.raises(RemoteError, match="ConnectionLostError"):
        victim.do("g.barrier()")


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_relay_killed_in_mid_round_costs_only_its_own_ranks(cluster, direction):
    started = cluster([2, 1], proxied=True)
    *survivors, orphan = ranks = started.remotes()
    link = getattr(started.proxies[1], direction)
    link.hold_after(5_000_000)
    for rank in ranks:
        rank.begin(AVERAGE)
    assert link.tripped.wait(60)
    started.relays[1].kill()
    link.release()
    assert [rank.finish() for rank in survivors] == [[1, [0, 1], [5]]] * 2
    with pytest.raises(RemoteError, match="ConnectionLostError"):
        orphan.finish()
    assert orphan.do("np.unique(x)") == [20]


def test_a_frozen_host_is_dropped_and_its_stale_round_is_refused_when_it_wakes(cluster):
    started = cluster([2, 1], scale=QUICK)
    *survivors, frozen = started.remotes()
    frozen.begin(IN_MID_PAYLOAD.format(name="SIGSTOP") + AVERAGE)
    for rank in survivors:
        rank.begin(AVERAGE)
    wait_until(lambda: psutil.Process(frozen.pid).status() == "stopped", "it is in mid-payload")
    started.relays[1].signal(signal.SIGSTOP)
    assert [rank.finish() for rank in survivors] == [[1, [0, 1], [5]]] * 2
    for process in (started.relays[1], frozen):
        process.signal(signal.SIGCONT)
    with pytest.raises(RemoteError, match="EvictedError"):
        frozen.finish()
    assert everywhere(survivors, AVERAGE) == [[2, [0, 1], [5]]] * 2


HOLD_THE_GIL = "import ctypes; ctypes.PyDLL(None).read({}, ctypes.create_string_buffer(1), 1)"
UNSEEN = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; :', "sh"]
needs_unshare = pytest.mark.skipif(not can_unshare("--pid"), reason="needs a pid namespace")


def connect_pair(started, prefix):
    ranks = [started.remote(0), started.remote(1, prefix=prefix)]
    everywhere(ranks, "g = flodl_py.connect()")
    return ranks


@pytest.mark.parametrize(
    "prefix", [(), pytest.param(UNSEEN, marks=needs_unshare)], ids=["seen", "unseen"]
)
def test_a_rank_that_holds_the_gil_past_every_deadline_is_late_and_not_dead(cluster, prefix):
    started = cluster([2], scale=QUICK)
    prompt, busy = connect_pair(started, prefix)
    busy.do("None")
    busy.begin("print('busy', flush=True)\n" + HOLD_THE_GIL.format(0) + AVERAGE)
    busy.wait_for_text("busy")
    prompt.begin(AVERAGE)
    started.controller.wait_for("waiting for late ranks", ranks=[1])  # twice the silence deadline
    busy.stdin.write("x")
    busy.stdin.flush()
    assert [prompt.finish(), busy.finish()] == [[1, [0, 1], [5]]] * 2


@needs_unshare
def test_a_stopped_rank_that_the_relay_cannot_see_is_evicted_on_its_proxys_silence(cluster):
    started = cluster([2], scale=QUICK)
    survivor, unseen = connect_pair(started, UNSEEN)
    unseen.begin("os.kill(os.getpid(), signal.SIGSTOP)")
    assert survivor.do(AVERAGE) == [1, [0], [0]]
    assert "was stopped" in started.controller.wait_for("rank lost", rank=1)["why"]


def test_max_wait_evicts_a_live_rank_that_is_too_late(cluster):
    prompt, late = cluster([1, 1], flags=["--max-wait", 0.5]).remotes()
    assert prompt.do("g.average([]).ranks") == [0]
    with pytest.raises(RemoteError, match=r"EvictedError: .*--max-wait"):
        late.do("g.barrier()")


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"], ids=["python", "c"])
def test_a_forked_child_neither_signs_a_rank_off_nor_keeps_it_alive(cluster, fork):
    started = cluster([2])
    survivor, parent = ranks = started.remotes()
    parent.do(f"""
import ctypes, time
if not (closer := {fork}()):
    g.close()
    os._exit(0)
os.waitpid(closer, 0)
if not (sleeper := {fork}()):
    time.sleep(120)
    os._exit(0)
""")
    sleeper = psutil.Process(parent.do("sleeper"))
    try:
        assert everywhere(ranks, AVERAGE) == [[1, [0, 1], [5]]] * 2
        parent.kill()
        assert survivor.do(AVERAGE) == [2, [0], [0]]
        assert sleeper.is_running()
    finally:
        sleeper.kill()


@pytest.mark.parametrize("has_offered", [False, True])
def test_a_round_with_a_grace_goes_on_without_a_stopped_rank_which_keeps_its_place(
    cluster, has_offered
):
    started = cluster([1, 1])
    worker, stopped = ranks = started.remotes()
    everywhere(ranks, "x = np.full(3_000_000, g.rank + 1.0)")
    average = "g._average([x], 1, 'f32', grace_s=600).ranks, np.unique(x)"
    if has_offered:  # so the relay has the rank's offer, and not its payload
        stopped.begin(average)
        wait_until(lambda: '"syncing"' in status_of(started), "it has offered")
    stopped.signal(signal.SIGSTOP)
    assert worker.do(average) == [[0], [1]]
    stopped.signal(signal.SIGCONT)
    with pytest.raises(RemoteError, match="MissedRoundsError"):
        stopped.finish() if has_offered else stopped.do(average)
    assert stopped.do("np.unique(x)") == [2]
    assert not started.controller.events("rank lost")


def status_of(started):
    return flodl("status", "--json", "--controller", started.address, env=started.env).stdout
