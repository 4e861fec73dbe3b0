import pytest

from tests.harness.namespaces import Network
from tests.rendezvous.kit import Launch


@pytest.fixture
def launch(tmp_path):
    started = Launch(tmp_path)
    yield started
    started.close()


@pytest.fixture
def network(launch):
    with Network(2) as hosts:
        yield hosts
        launch.close()  # while its hosts can still reach each other
