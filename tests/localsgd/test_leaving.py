"""When a drained rank may count on the others. The simulator meets some of these only rarely."""

import pytest

from flodl_py._base.deadlines import Deadlines
from flodl_py._localsgd.leaving import others_carry_on
from flodl_py._localsgd.local_state import Drain, LocalState, Phase
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.spec import TrainingOptions
from flodl_py._protocol.records import Outcome


def rank_1(drain, workers, members=(0, 1, 2), **last_round):
    state, profile = ReplicatedState.initial("lineage", 0, 100, ()), RankProfile(4)
    state.enrol("cadence", dict.fromkeys(workers, profile), (), workers)
    options = TrainingOptions("cadence", None, "f32", 1.0)
    local = LocalState(None, options, Deadlines(), profile, state)
    local.enter(Phase.TRAINING)
    local.rank, local.drain = 1, drain
    local.last_round = Outcome("run", 0, 1, members, **last_round)
    return local


@pytest.mark.parametrize(
    ("local", "expected"),
    [
        pytest.param(rank_1(Drain.COMMAND, (0, 1), drained=(1,)), True, id="the saver stays"),
        pytest.param(rank_1(Drain.COMMAND, (0, 1), drained=(0, 1)), False, id="it is drained too"),
        pytest.param(rank_1(Drain.COMMAND, (0, 1), (1,)), False, id="it was lost since"),
        pytest.param(rank_1(Drain.COMMAND, (1, 2), drained=(1,)), False, id="this is the saver"),
        pytest.param(rank_1(Drain.SIGNAL, (0, 1)), False, id="it may have a signal too"),
        pytest.param(rank_1(Drain.SIGNAL, (0,)), True, id="a window said who stays"),
        pytest.param(rank_1(Drain.SIGNAL, (0,), absent=(0,)), False, id="who then missed a round"),
    ],
)
def test_it_counts_only_on_a_rank_that_a_round_has_shown_to_go_on(local, expected):
    assert others_carry_on(local) is expected
