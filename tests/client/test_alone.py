import subprocess
import sys

import numpy as np
import pytest
import torch

import flodl_py
from flodl_py import ConfigError, ConnectionLostError, Round


def test_with_no_relay_every_collective_works_in_a_world_of_one():
    values = np.array([1.0, 2.0])
    with flodl_py.connect() as group:
        assert (group.rank, group.members) == (0, (0,))
        assert group.average([values], weight=3) == Round(1, 3.0, (0,), ())
        assert group.average([np.array([np.inf])]) == Round(2, 0.0, (), (0,))
        assert group.all_reduce(values, "prod").ranks == group.broadcast([values]).ranks == (0,)
        gathered = group.all_gather(values)
        group.barrier()
        assert group.admit().number == 7
    gathered[0] += 1
    assert (values.tolist(), gathered[0].tolist()) == ([1, 2], [2, 3])
    with pytest.raises(ConnectionLostError, match="closed"):
        group.barrier()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda g: g.average([np.zeros(1), np.zeros(2, "i4")]), r"tensor 1 is int32\[2\]"),
        (lambda g: g.all_reduce([np.zeros(1)], "xor"), "integer or boolean"),
        (lambda g: g.all_reduce([np.zeros(1, "c8")], "min"), "real"),
        (lambda g: g.all_reduce([], "average"), "op must be one of"),
        (lambda g: g.average([], wire="f16"), "wire must be one of"),
        (lambda g: g.average([], weight=-1), "weight must be"),
        (lambda g: g.average([], weight=float("nan")), "weight must be"),
        (lambda g: g.average([], weight="2"), "weight must be"),
        (lambda g: g.broadcast([], root=-1), "root must be"),
        (lambda g: g.broadcast([], root=1), "root must be"),
        (lambda g: g.average(None), "list of tensors"),
        (lambda g: g.average({"w": np.zeros(1)}), "Pass its .values"),
        (lambda g: g.average([np.float32(1)]), "read-only"),
        (lambda g: g.average([[1.0]]), "Tensor 0 must be a numpy array"),
        (lambda g: g.all_gather(np.array(["a"])), "cannot carry"),
        (lambda g: g.average([np.broadcast_to(1.0, 3)]), "read-only"),
        (lambda g: g.average([torch.zeros(1).expand(3)]), "expanded"),
        (lambda g: g.average([torch.eye(2).to_sparse()]), "dense"),
        (lambda g: g.average([torch.zeros(1, device="meta")]), "hold data"),
        (lambda g: g.all_gather(np.broadcast_to(1.0, 2**34)), "at most 64 GiB"),
    ],
)
def test_a_bad_argument_is_named_before_any_round(call, cause):
    with flodl_py.connect() as group:
        with pytest.raises(ConfigError, match=cause):
            call(group)
        assert group.admit().number == 1


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE is 2, but no relay"),
        ({"SLURM_NTASKS": "4"}, "SLURM_NTASKS is 4"),
        ({"RANK": "one"}, "RANK must be a whole number"),
        ({"FLODL_RELAY": "127.0.0.1:9"}, "No salt is set"),
        ({"FLODL_RELAY": "127.0.0.1:9", "FLODL_TRANSPORT": "shm"}, "FLODL_TRANSPORT"),
        ({"FLODL_RELAY": "127.0.0.1:9", "FLODL_SALT_FILE": "missing"}, "salt file missing"),
    ],
)
def test_a_bad_environment_is_named(monkeypatch, environment, cause):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=cause):
        flodl_py.connect()


def test_the_package_and_the_daemons_load_without_torch():
    code = (
        "import sys; from flodl_py import *; import flodl_py._cli.commands, flodl_py._cli.daemons, "
        "flodl_py._cli.launcher, flodl_py.placement; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
