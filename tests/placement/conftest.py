import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from flodl_py.placement import _reader


@pytest.fixture
def save(tmp_path):
    """Write tensors with the safetensors package, and return the file's path."""

    def write(tensors, name="model.safetensors", metadata=None):
        save_file(tensors, tmp_path / name, metadata)
        return tmp_path / name

    return write


@pytest.fixture
def tensors():
    return {
        "wte.weight": np.arange(48, dtype=np.float32).reshape(8, 6),
        "h.0.mlp.weight": np.arange(24, dtype=np.float16).reshape(4, 6),
        "h.1.mlp.weight": -np.arange(24, dtype=np.float16).reshape(4, 6),
        "ln.bias": np.arange(6, dtype=np.int64),
    }


@pytest.fixture
def model(save, tensors):
    return save(tensors)


@pytest.fixture
def indexed(tmp_path, save, tensors):
    """The same tensors in a folder: the layers in one shard, the rest in another."""
    files = {n: "layers.safetensors" if n.startswith("h.") else "rest.safetensors" for n in tensors}
    for shard in set(files.values()):
        save({name: tensors[name] for name in tensors if files[name] == shard}, shard)
    index = {"metadata": {"total_size": 336}, "weight_map": files}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


@pytest.fixture
def reads(monkeypatch):
    """The (tensor name, bytes) of each read from a file."""
    log = []
    fill = _reader._fill

    def logged(part, out):
        log.append((part.tensor.name, out.nbytes))
        fill(part, out)

    monkeypatch.setattr(_reader, "_fill", logged)
    return log
