import pytest

from tests.distributed.ranks import Ranks, start


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    """Three ranks whose default group is flodl's, on daemons that it started itself."""
    ranks = Ranks(3)
    ranks.run(start, store=tmp_path_factory.mktemp("world") / "store")
    yield ranks
    ranks.close()


@pytest.fixture
def ranks():
    """Call it for fresh `Ranks`, which are killed with the test."""
    started = []

    def make(*arguments, **options):
        started.append(Ranks(*arguments, **options))
        return started[-1]

    yield make
    for each in started:
        each.close()
