"""The files of a checkpoint, and the one of them that holds no tensors. It needs no torch."""

import msgspec
from msgspec.structs import replace

from flodl_py._localsgd.snapshot import Header
from flodl_py._localsgd.transfer import Entry
from flodl_py._protocol.records import CHECKPOINT_VERSION
from flodl_py.errors import ConfigError

WEIGHTS_FILE, TENSORS_FILE = "model.safetensors", "training.safetensors"
HEADER_FILE = "training.json"
_FIRST_TO_COUNT_SAMPLES = 3


class _Versioned(msgspec.Struct):
    version: int


class HeaderFile(_Versioned):
    header: Header
    base: dict[str, Entry] = {}  # the tensors in the base's file


def encode_header(header: Header, base: dict[str, Entry]) -> bytes:
    state = header.replicated.at_rest()
    state.ledger.epoch_batches = 0  # the next ranks' batches may have another size
    return msgspec.json.encode(
        HeaderFile(CHECKPOINT_VERSION, replace(header, replicated=state), base)
    )


def decode_header(data: bytes, path: str) -> HeaderFile:
    version = msgspec.json.decode(data, type=_Versioned).version
    if not 1 <= version <= CHECKPOINT_VERSION:
        raise ConfigError(
            f"{path} has version {version}, but this flodl-py reads up to version "
            f"{CHECKPOINT_VERSION}. Install the release that wrote it, or a later one."
        )
    stored = msgspec.json.decode(data, type=HeaderFile)
    if version < _FIRST_TO_COUNT_SAMPLES:
        ledger = stored.header.replicated.ledger
        ledger.samples = max(ledger.epoch * (ledger.size or 0) + ledger.done, ledger.batches)
    return stored


def trained_in(header: Header) -> set[str]:
    """By this run or one that it started from. Version 1 knows only of the last window."""
    state = header.replicated
    return {*header.trained, *state.shared, *state.start.trained}


def stored_names(header: Header) -> dict[str, str]:
    """For each key of the model's `state_dict`, the name that its tensor is stored under."""
    return {
        header.keys.get(name, name): found.tied_to or name for name, found in header.tensors.items()
    }
