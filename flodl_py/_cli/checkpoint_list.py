"""`flodl checkpoints`: what a state folder holds, and the names that `--from` takes."""

import time
from collections.abc import Iterator
from pathlib import Path

from flodl_py._base.text import figure
from flodl_py._controller.checkpoints import CheckpointStore, StoredCheckpoint
from flodl_py.errors import ConfigError

_HEADS = ("CHECKPOINT", "STORED", "EPOCH", "SAMPLES", "MB", "")


def list_checkpoints(state: Path, run: str | None) -> str:
    store = CheckpointStore(state)
    rows = [row for name in ([run] if run else store.names()) for row in _rows(store, name)]
    if not rows:
        names = ", ".join(map(repr, store.names()))
        raise ConfigError(
            f"{state} holds no checkpoint{f' of the run {run!r}' * bool(run)}. "
            + (f"It holds {names}." if names else "Name the folder that was given to --state.")
        )
    widths = [max(map(len, column)) for column in zip(_HEADS, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (_HEADS, *rows))


def _rows(store: CheckpointStore, run: str) -> Iterator[tuple[str, ...]]:
    for number, path in store.paths(run).items():
        try:
            yield f"{run}:{number}", *_facts(StoredCheckpoint.at(path))
        except (ConfigError, OSError):
            if path.exists():  # else a running controller has just removed it
                yield f"{run}:{number}", "", "", "", "", "its manifest cannot be read"


def _facts(checkpoint: StoredCheckpoint) -> tuple[str, ...]:
    manifest = checkpoint.manifest
    notes = {"finished": manifest.finished, "of another history": checkpoint.is_displaced}
    return (
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(checkpoint.stored_at)),
        "-" if manifest.epoch is None else f"{manifest.epoch:.2f}",
        "-" if manifest.samples is None else f"{manifest.samples:,}",
        figure(sum(file.nbytes for file in manifest.files.values()) / 1e6),
        ", ".join(note for note, holds in notes.items() if holds),
    )
