"""What a launcher's variables are taken to mean. No daemon starts."""

import pytest

import flodl_py
from flodl_py import ConfigError
from flodl_py._client.connecting import (
    find_destination,
    find_replica_destination,
    find_training_destination,
)
from flodl_py._rendezvous import detect
from flodl_py._rendezvous.slurm import controller_port, hosts_in
from tests.rendezvous.kit import task

SALT = {"FLODL_SALT": "0" * 32}
CONTROLLER = SALT | {"FLODL_CONTROLLER": "127.0.0.1:9"}
RELAY = SALT | {"FLODL_RELAY": "127.0.0.1:9"}
STORE = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "9"}
TORCHRUN = STORE | {"TORCHELASTIC_RUN_ID": "none"}
ONE_OF_TORCHRUN = TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}
STEP = task(7, 2, 4)


@pytest.fixture(autouse=True)
def _set(monkeypatch, request):
    monkeypatch.setattr("flodl_py._rendezvous.finding._managed", {})
    for name, value in request.node.callspec.params.get("env", {}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("node1", "node1"),
        ("a,b-2.lab,10.0.0.5", "a b-2.lab 10.0.0.5"),
        ("n[08-10,3],login", "n08 n09 n10 n3 login"),
        ("n[9-10]", "n9 n10"),
        ("r[1-2]n[01-02]-ib", "r1n01-ib r1n02-ib r2n01-ib r2n02-ib"),
    ],
)
def test_a_host_list_is_read_in_order(text, hosts):
    assert list(hosts_in(text)) == hosts.split()


@pytest.mark.parametrize("text", ["", "n[1", "n]", "n[]", "n[a-b]", "a,,b", "a b", "n[3-1]"])
def test_a_bad_host_list_is_named(text):
    with pytest.raises(ConfigError, match="SLURM_STEP_NODELIST"):
        list(hosts_in(text))


@pytest.mark.parametrize("job", [1, 67_108_863])
def test_neighbouring_steps_have_their_own_ports(job):
    ports = {controller_port(job + j, step) for j in range(20) for step in range(20)}
    assert len(ports) == 400 and min(ports) >= 20_000 and max(ports) < 29_000


@pytest.mark.parametrize(
    ("env", "rank", "flexible", "flexible_in_training"),
    [
        (CONTROLLER | STEP, 2, True, True),
        (RELAY | STEP, 2, True, True),
        (CONTROLLER | STEP | MPIRUN, 3, True, True),
        (CONTROLLER | STEP | TORCHRUN, 1, False, True),
        (CONTROLLER | ONE_OF_TORCHRUN, 0, False, True),
        (CONTROLLER | task(7, 0, 1), None, False, False),
        (CONTROLLER | {"SLURM_JOB_ID": "7"}, None, False, False),
        (RELAY | STEP | STORE, 1, False, False),  # `flodl run` has leased that number
    ],
)
def test_the_innermost_launcher_gives_the_rank(env, rank, flexible, flexible_in_training):
    request = find_destination().request
    assert (request.rank, request.flexible, request.trains) == (rank, flexible, False)
    request = find_training_destination().request
    assert (request.rank, request.flexible, request.trains) == (rank, flexible_in_training, True)
    request = find_destination(rank=5).request
    assert (request.rank, request.flexible) == (5, False)


@pytest.mark.parametrize("env", [CONTROLLER, CONTROLLER | TORCHRUN, RELAY | STORE])
def test_a_replica_requests_no_number_and_only_its_primary_connects(env):
    request = find_replica_destination(connects=True).request
    assert (request.rank, request.trains) == (None, True)
    assert find_replica_destination(connects=False) is None


@pytest.mark.parametrize(
    "env",
    [
        CONTROLLER,
        ONE_OF_TORCHRUN,
        task(7, 0, 1) | {"SLURM_NTASKS": "4"},
        STEP | {"WORLD_SIZE": "1"},
        {"FLODL_STATE": "unused"},
        ONE_OF_TORCHRUN | {"FLODL_STATUS": " Off ", "FLODL_RELAY": " "},
    ],
)
def test_a_process_by_itself_is_a_world_of_one(env):
    assert find_destination() is None and not detect().is_rank


@pytest.mark.parametrize(
    "env",
    [
        RELAY,
        STEP,
        CONTROLLER | ONE_OF_TORCHRUN,
        ONE_OF_TORCHRUN | {"FLODL_STATE": "unused"},
        task(7, 0, 1) | {"FLODL_STATUS": "127.0.0.1:0"},
    ],
)
def test_a_relay_or_a_launcher_with_a_use_for_a_controller_makes_a_rank(env):
    assert detect().is_rank


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (STEP, r"export FLODL_SALT=\$\(openssl"),
        (SALT | STEP | {"SLURM_STEP_NODELIST": ""}, "SLURM_STEP_NODELIST must be"),
        (SALT | STEP | {"SLURM_JOB_ID": ""}, "SLURM_JOB_ID or SLURM_STEP_ID"),
        (SALT | {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, "job's own process.*`srun`"),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_ID": "4294967290"}, "job's own process"),
        (SALT | MPIRUN, "OMPI_COMM_WORLD_SIZE is 4, but no relay"),
        (STORE | {"MASTER_ADDR": ""}, "WORLD_SIZE is 2, but no relay"),
        (STORE | {"RANK": "2"}, "RANK must be from 0 to 1"),
        (STORE | {"MASTER_PORT": "70000"}, "MASTER_PORT must be"),
        (TORCHRUN | {"FLODL_STATUS": "8080"}, "FLODL_STATUS must be HOST:PORT"),
        (TORCHRUN | {"FLODL_CONTROLLER": "127.0.0.1:9"}, "No salt is set"),
    ],
)
def test_an_unclear_launch_is_refused_with_the_way_out(env, cause):
    with pytest.raises(ConfigError, match=cause):
        flodl_py.connect()
