import pytest
import torch

from flodl_py.worker import Accelerator, _ternary, _tiles


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def acc(request):
    """An accelerator of each backend, so that both answer to the same references."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "cpu":
            patch.setattr(torch.backends.cuda, "is_built", lambda: False)
        accelerator = Accelerator("prefer_gpu" if request.param == "cpu" else "require_gpu")
    with accelerator:
        yield accelerator


@pytest.fixture(scope="class", params=["one tile", "many tiles"])
def tiling(request):
    """Shrink the tiles, so that small inputs cross every boundary that large ones do."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "many tiles":
            patch.setattr(_tiles, "CPU_TILE_BYTES", 256)
            patch.setattr(_tiles, "CUDA_TILE_BYTES", 256)
            patch.setattr(_ternary, "BLOCK_COLUMNS", 24)
            patch.setattr(_ternary, "RUN_COLUMNS", 8)
            patch.setattr(_ternary, "TABLE_MIN_ROWS", 1)
        yield


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Tiny tensors gain nothing from a thread pool, and on a busy machine they wait for it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
