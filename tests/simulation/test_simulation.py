import pytest

from flodl_py import ProtocolError
from flodl_py._controller.hosts import Hosts
from flodl_py._controller.repeats import Repeats
from flodl_py._controller.rounds import Rounds
from flodl_py._reduce.error_feedback import Feedback
from flodl_py._relay.buffers import Buffer
from flodl_py._relay.direct_messages import DirectMessages
from flodl_py._relay.host_group import HostGroup
from tests.simulation.campaign import run_seeds
from tests.simulation.world import World

RARE = (3695,)  # a rank quits a subgroup of which a restarted controller has not heard


def test_hundreds_of_seeds_stay_correct_and_reach_every_recovery_path():
    counts = run_seeds([*range(500), *RARE])
    assert [path for path, count in counts.items() if not count] == []


@pytest.mark.slow
def test_256_hosts_run_on_the_mesh_through_faults():
    reached = World(0, hosts=256).run()
    assert {name for name, _ in reached} >= {"a detour attempt", "retrying the round"}


def test_a_seed_repeats_exactly():
    first, second = World(7), World(7)
    assert first.run() == second.run()
    assert first.clock.now == second.clock.now


def test_it_catches_a_controller_that_forgets_held_results(monkeypatch):
    resume = Rounds.resume
    monkeypatch.setattr(Rounds, "resume", lambda self, host, held: resume(self, host, None))
    with pytest.raises(AssertionError, match="different results"):
        run_seeds(range(1000))


def test_it_catches_a_controller_that_drops_every_host_with_one(monkeypatch):
    overdue = Hosts.overdue
    monkeypatch.setattr(
        Hosts, "overdue", lambda self, now: overdue(self, now) and [*self.by_id.values()]
    )
    with pytest.raises(AssertionError, match="a bystander was lost"):
        run_seeds(range(1000))


def test_it_catches_a_relay_that_reuses_a_buffer_under_a_reader(monkeypatch):
    take = Buffer.take

    def take_regardless(self, nbytes, *, shared):
        self.readers.clear()
        self.writers.clear()
        return take(self, nbytes, shared=shared)

    monkeypatch.setattr(Buffer, "take", take_regardless)
    with pytest.raises(AssertionError, match=r"different results|was reused|wrong"):
        run_seeds(sorted(range(1000), key=lambda seed: seed != 187))  # few seeds find it


def test_it_catches_errors_that_advance_without_a_commit(monkeypatch):
    residual = Feedback.residual

    def carry_and_commit(self, key, chunks):
        self.commit(made := residual(self, key, chunks))
        return made

    monkeypatch.setattr(Feedback, "residual", carry_and_commit)
    with pytest.raises(AssertionError, match="errors were lost"):
        run_seeds(range(1000))


def test_it_catches_a_controller_that_ignores_a_lost_link_between_relays(monkeypatch):
    monkeypatch.setattr(Rounds, "unlink", lambda *_: None)
    with pytest.raises(AssertionError, match="progress did not resume"):
        run_seeds(range(1000))


def test_it_catches_a_relay_that_decides_a_round_which_it_has_reported(monkeypatch):
    may_decide = HostGroup._may_decide

    def forget_the_reports(self, call):
        for session in self.sessions.values():
            session.pending.reported = False
        return may_decide(self, call)

    monkeypatch.setattr(HostGroup, "_may_decide", forget_the_reports)
    with pytest.raises((AssertionError, ProtocolError), match=r"different|host's word|resume"):
        run_seeds(seed for seed in range(5000) if len(World(seed).hosts) == 1)


def test_it_catches_a_repeat_that_is_confirmed_after_a_disturbance(monkeypatch):
    monkeypatch.setattr(Repeats, "disturb", lambda _: None)
    with pytest.raises((AssertionError, ProtocolError), match=r"did not resume|not expected"):
        run_seeds([147, *range(1000)])


def test_it_catches_a_direct_message_that_is_never_sent_again(monkeypatch):
    monkeypatch.setattr(DirectMessages, "beat", lambda *_: None)
    with pytest.raises(AssertionError, match="progress did not resume"):
        run_seeds(range(1000))
