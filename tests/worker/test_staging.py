from types import SimpleNamespace
from weakref import WeakValueDictionary

import numpy as np
import pytest
import torch

from flodl_py.worker import _staging
from flodl_py.worker._capabilities import default_index
from flodl_py.worker._gradients import GradientBuffer
from flodl_py.worker._staging import Staging, pinning_is_affordable
from tests.harness.cluster import each

MIB = 1 << 20


@pytest.fixture
def pins(monkeypatch):
    """A stand-in for CUDA's pinned allocator, which records what it is asked for."""
    asked, empty = [], torch.empty

    def allocate(nbytes, pin_memory=False, **options):
        if pin_memory:
            asked.append(nbytes)
            if nbytes == 16:
                raise RuntimeError("out of locked memory\nframe #0: c10::Error")
        return empty(nbytes, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(_staging, "_pinned", WeakValueDictionary())
    return asked


def test_the_gate_wants_six_copies_for_every_local_rank():
    assert not pinning_is_affordable(727 * MIB, 2, 7_300 * MIB)
    assert pinning_is_affordable(727 * MIB, 1, 7_300 * MIB)
    assert not pinning_is_affordable(10, 0, 60)
    assert pinning_is_affordable(10, 0, 61)


def test_staging_is_pinned_until_the_host_cannot_afford_it(pins, monkeypatch, capfd):
    monkeypatch.setattr(_staging, "available_bytes", lambda: 2000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    staging = Staging()
    assert [len(staging.slot(key, 100)) for key in "aabc"] == [100] * 4
    assert pins == [128]
    assert capfd.readouterr().err.count("pageable") == 1


@pytest.mark.parametrize(
    ("nbytes", "taken"), [(0, 0), (1, 1), (64, 64), (65, 128), (MIB + 1, 2 * MIB)]
)
def test_a_pinned_buffer_takes_a_power_of_two(nbytes, taken):
    assert _staging.pinned_bytes(nbytes) == taken


def test_the_gate_counts_what_torch_rounds_up_and_all_of_a_process_s_staging(pins, monkeypatch):
    monkeypatch.setattr(_staging, "available_bytes", lambda: 6 * 200)
    Staging().slot("a", 129)
    assert pins == []
    first, second = Staging(), Staging()
    first.slot("a", 65), second.slot("a", 65)
    assert pins == [128]
    assert first.slot("a", 128).data_ptr() == first.slot("a", 65).data_ptr()
    del first
    second.slot("b", 65)
    assert pins == [128, 128]


def test_it_counts_the_buffers_of_gradients_too(pins):
    weight = SimpleNamespace(is_cuda=True, dtype=torch.float32, shape=(256,), numel=lambda: 256)
    _buffer = GradientBuffer([weight])
    assert _staging._pinned_so_far() == sum(pins) == 1024


class OnMps(torch.Tensor):
    """A stand-in, whose non-blocking copies happen only when the device is waited for."""

    is_cpu, is_mps, queue = False, True, ()

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        def call():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options or {})

        if function is torch.Tensor.copy_ and options:
            cls.queue += (call,)
            return arguments[0]
        return call()


def test_mps_tensors_are_staged_with_one_wait_each_way_and_no_notice(monkeypatch, capfd):
    waits = []

    def synchronize():
        waits.append(len([call() for call in OnMps.queue]))
        OnMps.queue = ()

    monkeypatch.setattr(torch.mps, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    plain = [torch.ones(3), torch.full((2,), 2), torch.full((2, 2), 3.0).T]
    staging, tensors = Staging(), [each.as_subclass(OnMps) for each in plain]
    for array in staging.arrays(tensors, fetch=True):
        array *= 2
    assert plain[0].tolist() == [1, 1, 1]
    staging.write_back(tensors)
    assert [each.unique().item() for each in plain] == [2, 4, 6]
    assert waits == [2, 2]
    assert not capfd.readouterr().err


def test_a_failure_to_pin_is_one_short_notice(pins, capfd):
    staging = Staging()
    assert [len(staging.slot(key, 13)) for key in "ab"] == [13, 13]
    (notice,) = capfd.readouterr().err.splitlines()
    assert "out of locked memory" in notice
    assert "c10" not in notice


def test_cpu_tensors_are_viewed_and_others_go_through_one_reused_buffer():
    staging = Staging()
    plain, lazy = torch.zeros(3), torch.tensor([1 + 2j]).conj()
    with torch.inference_mode():
        first = staging.arrays([plain, lazy], fetch=True)
    arrays = staging.arrays([plain, lazy], fetch=True)
    assert np.shares_memory(arrays[0], plain.numpy())
    assert np.shares_memory(arrays[1], first[1])
    assert arrays[1].item() == 1 - 2j
    arrays[1][0] = 5j
    assert lazy.item() == 1 - 2j
    staging.write_back([plain, lazy])
    assert lazy.item() == 5j


@pytest.mark.parametrize(("local_rank", "index"), [("", 2), ("1", 1), ("4", 1)])
def test_a_rank_takes_the_device_of_its_local_rank(monkeypatch, local_rank, index):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert default_index() == index


@pytest.mark.gpu
def test_cuda_tensors_are_averaged_behind_queued_work(cluster):
    def work(group):
        with torch.cuda.stream(torch.cuda.Stream()):
            large = torch.zeros(2048, 2048, device="cuda").T
            small = torch.full((3,), 2.0 * group.rank, device="cuda", dtype=torch.bfloat16)
            for _ in range(200):
                large += group.rank
            group.average([large, small])
            gathered = group.all_gather(small)
            return large.unique().tolist(), gathered[1].tolist(), gathered[1].device.type

    assert each(cluster([2]).connect_all(), work) == [([100], [1, 1, 1], "cuda")] * 2
