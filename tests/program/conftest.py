import pytest

from tests.harness.cluster import Cluster

RANKS_ON = {1: [1], 2: [2], 4: [2, 2]}


@pytest.fixture(scope="module")
def world_of():
    """Real groups by size. Tests share them, so each also shows that the last left them usable."""
    worlds, clusters = {}, []

    def connect(size):
        if size not in worlds:
            clusters.append(Cluster(RANKS_ON[size], scale=4))
            worlds[size] = clusters[-1].start().connect_all()
        return worlds[size]

    yield connect
    for cluster in clusters:
        cluster.close()
    for cluster in clusters:
        cluster.assert_no_internal_errors()


@pytest.fixture(params=RANKS_ON, ids="{} ranks".format)
def groups(request, world_of):
    return world_of(request.param)
