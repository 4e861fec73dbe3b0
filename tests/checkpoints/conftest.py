import contextlib

import pytest

from tests.checkpoints.kit import Runs
from tests.harness.cluster import Cluster
from tests.training.conftest import host, one_thread  # noqa: F401


@pytest.fixture(scope="module")
def _daemons_with_a_state(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    daemons = Cluster([1], flags=["--state", state, "--checkpoint-every", 3600])
    with contextlib.closing(daemons):
        yield daemons.start(), state
    daemons.assert_no_internal_errors()


@pytest.fixture
def runs(_daemons_with_a_state, monkeypatch, capsys):
    return Runs(*_daemons_with_a_state, monkeypatch, capsys)
