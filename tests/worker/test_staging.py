import numpy as np
import pytest
import torch

from flodl_py.worker import _staging
from flodl_py.worker._capabilities import default_index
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
            if nbytes == 13:
                raise RuntimeError("out of locked memory\nframe #0: c10::Error")
        return empty(nbytes, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", allocate)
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
    assert pins == [100]
    assert capfd.readouterr().err.count("pageable") == 1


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
