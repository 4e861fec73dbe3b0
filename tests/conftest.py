import gc
import multiprocessing
import os
import sys
import uuid

import hypothesis
import pytest
import uvloop

from tests.harness.cluster import Cluster
from tests.harness.forkserver import ForkServer

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

_LAUNCHER_PREFIXES = ("FLODL_", "SLURM_", "OMPI_")
_LAUNCHER_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
for name in list(os.environ):
    if name.startswith(_LAUNCHER_PREFIXES) or name in _LAUNCHER_NAMES:
        del os.environ[name]

# The tests start hundreds of processes, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
ForkServer.enable()


def pytest_collection_finish():
    gc.freeze()  # a pass over all that was imported would stall the ranks and proxies in here


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True, scope="session")
def _files_stay_out_of_the_tree_and_the_home(tmp_path_factory):
    os.environ["FLODL_RESCUE_DIR"] = str(tmp_path_factory.mktemp("rescues"))
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))  # for stored salts


@pytest.fixture(autouse=True)
def _no_test_finds_what_anothers_rank_saved(monkeypatch):
    monkeypatch.setenv("FLODL_RESCUE_DIR", f"{os.environ['FLODL_RESCUE_DIR']}/{uuid.uuid4()}")


@pytest.fixture(autouse=True)
def _models_start_from_the_same_weights_every_time():
    """From some, a tiny batch's step is so unlike another's that the guard has it done again."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_data_worker_outlives_its_test():
    """The collector would end it in some later test's rank, and wait 5 s for it there."""
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.fixture
def cluster():
    """Call it for a `Cluster` that is torn down with the test."""
    started = []

    def start(*arguments, **options):
        started.append(Cluster(*arguments, **options))
        return started[-1].start()

    yield start
    for each in started:
        each.close()
    for each in started:
        each.assert_no_internal_errors()
