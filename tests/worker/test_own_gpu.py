"""torch's own lazy start of CUDA, over a stand-in for a driver with four GPUs."""

import threading

import pytest
import torch

from flodl_py.distributed._registration import register


@pytest.fixture
def selected(monkeypatch):
    """The devices that were made current, in order."""
    indices = []

    def set_device(index):
        torch.cuda._lazy_init()
        indices.append(index)

    driver = {"_cuda_init": list, "_cuda_getDeviceCount": lambda: 4, "_cuda_setDevice": set_device}
    for name, function in driver.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    state = {"_initialized": False, "_queued_calls": [], "_cudart": True, "device_count": lambda: 4}
    state |= {
        "_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)(),
        "_tls": threading.local(),
    }
    for name, value in state.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setenv("FLODL_RELAY", "127.0.0.1:1")
    monkeypatch.setenv("LOCAL_RANK", "2")
    return indices


@pytest.mark.parametrize(("local_rank", "index"), [("2", 2), ("5", 1)])
def test_a_rank_is_on_its_own_gpu_once_cuda_starts(selected, monkeypatch, local_rank, index):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    register()
    assert not selected and not torch.cuda.is_initialized()
    torch.cuda.init()
    assert selected == [index]


def test_a_script_s_own_choice_wins(selected):
    register()
    torch.cuda.set_device(3)
    register()
    assert selected == [2, 3]


@pytest.mark.parametrize("unset", ["FLODL_RELAY", "LOCAL_RANK"])
def test_other_processes_are_left_alone(selected, monkeypatch, unset):
    monkeypatch.delenv(unset)
    register()
    torch.cuda.init()
    assert not selected
