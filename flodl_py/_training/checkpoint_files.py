"""A snapshot as the files of a checkpoint."""

import json
from collections.abc import Mapping

import msgspec
import safetensors.torch
from msgspec.structs import replace

from flodl_py._localsgd.snapshot import MODEL, Header, TrainingSnapshot
from flodl_py.errors import ConfigError
from flodl_py.worker._staging import as_array, as_tensor

_VERSION = 1
_WEIGHTS, _TENSORS, _HEADER = "model.safetensors", "training.safetensors", "training.json"


class _Versioned(msgspec.Struct):
    version: int
    header: msgspec.Raw


def encode(snapshot: TrainingSnapshot) -> dict[str, bytes]:
    spec = replace(snapshot.header.spec, options={})
    header = replace(snapshot.header, spec=spec, replicated=snapshot.header.replicated.at_rest())
    stored = msgspec.to_builtins(header)
    # These are no part of version 1, and a resumed run works them out anew.
    del stored["progress"]["planner"], stored["progress"]["ledger"]["epoch_batches"]
    tensors = {name: as_tensor(array) for name, array in snapshot.arrays.items()}
    weights = {
        n.removeprefix(MODEL): tensors.pop(n) for n in snapshot.arrays if n.startswith(MODEL)
    }
    tied = {name: found.tied_to for name, found in spec.tensors.items() if found.tied_to}
    return {
        _WEIGHTS: safetensors.torch.save(weights, {"format": "pt", "tied": json.dumps(tied)}),
        _TENSORS: safetensors.torch.save(tensors),
        _HEADER: msgspec.json.encode(
            _Versioned(_VERSION, msgspec.Raw(msgspec.json.encode(stored)))
        ),
    }


def decode(files: Mapping[str, bytes], path: str) -> TrainingSnapshot:
    stored = msgspec.json.decode(files[_HEADER], type=_Versioned)
    if stored.version != _VERSION:
        raise ConfigError(
            f"{path} has version {stored.version}, but this flodl-py reads version {_VERSION}. "
            "Install the release that wrote it, or a later one."
        )
    tensors = {MODEL + name: t for name, t in safetensors.torch.load(files[_WEIGHTS]).items()}
    tensors |= safetensors.torch.load(files[_TENSORS])
    arrays = {name: as_array(tensor) for name, tensor in tensors.items()}
    return TrainingSnapshot(msgspec.json.decode(stored.header, type=Header), arrays)
