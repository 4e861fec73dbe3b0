import contextlib

import pytest

from tests.harness.cluster import Cluster

TOPOLOGIES = {
    "one host": ([3], "auto"),
    "one host, socket": ([3], "socket"),
    "two hosts": ([2, 1], "auto"),
    "two hosts, socket": ([1, 2], "socket"),
}


@pytest.fixture(scope="module", params=TOPOLOGIES)
def groups(request):
    """Three ranks for a whole module, so each test also shows that the last left them usable."""
    ranks_on, transport = TOPOLOGIES[request.param]
    with contextlib.closing(Cluster(ranks_on, scale=4)) as cluster:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FLODL_TRANSPORT", transport)
            connected = cluster.start().connect_all()
        yield connected
    cluster.assert_no_internal_errors()
