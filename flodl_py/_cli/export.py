"""`flodl export`: a checkpoint's weights as one file, with every name of a tied tensor."""

import json
import os
import tempfile
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

from flodl_py._base.limits import MIB
from flodl_py._base.run_name import find_run_name
from flodl_py._base.variables import variable
from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py.errors import ConfigError

_WEIGHTS = "model.safetensors"
_LENGTH_BYTES = 8


def export_weights(state: Path, given_name: str | None, target: Path) -> str:
    """Returns a line that says what was written."""
    store, name = CheckpointStore(state), find_run_name(given_name)
    names = store.names()
    if len(names) == 1 and not (given_name or variable("FLODL_RUN")):
        name = names[0]
    checkpoint = store.newest(name)
    if checkpoint is None:
        others = f"It holds {', '.join(map(repr, names))}: choose with --run." if names else ""
        raise ConfigError(
            f"{state} holds no checkpoint of the run {name!r}. "
            + (others or "Name the folder that was given to --state.")
        )
    if checkpoint.path.parent.resolve() in target.resolve().parents:
        raise ConfigError(f"{target} is among the run's own checkpoints. Choose another place.")
    try:
        with (
            checkpoint.open(_WEIGHTS) as source,
            tempfile.TemporaryDirectory(prefix=".flodl-", dir=target.parent) as folder,
        ):
            draft = Path(folder) / _WEIGHTS
            with draft.open("wb") as out:
                count = _untie(source, out)
                out.flush()
                os.fsync(out.fileno())
            draft.replace(target)
    except OSError as error:
        raise ConfigError(f"Cannot write {target}: {error.strerror}.") from None
    kind = "finished" if checkpoint.manifest.finished else "unfinished"
    return f"Wrote {count} tensors of the {kind} run {name!r} to {target}."


def _untie(source: BufferedReader, out: IO[bytes]) -> int:
    """Streamed, since the safetensors package would hold the whole model in memory."""
    length = int.from_bytes(source.read(_LENGTH_BYTES), "little")
    stored: dict[str, Any] = json.loads(source.read(length))
    tied: dict[str, str] = json.loads(stored.pop("__metadata__")["tied"])
    stored |= {alias: stored[name] for alias, name in tied.items()}
    # By where the originals lie, which keeps the widest types first and so every tensor aligned.
    names = sorted(stored, key=lambda name: stored[name]["data_offsets"])
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    filled = 0
    for name in names:
        start, stop = stored[name]["data_offsets"]
        header[name] = stored[name] | {"data_offsets": [filled, filled + stop - start]}
        filled += stop - start
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    out.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name in names:
        start, stop = stored[name]["data_offsets"]
        source.seek(_LENGTH_BYTES + length + start)
        for offset in range(start, stop, MIB):
            out.write(source.read(min(MIB, stop - offset)))
    return len(names)
