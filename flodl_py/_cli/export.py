"""`flodl export`: a checkpoint's weights as one file, under the keys of their `state_dict`."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from flodl_py._base.limits import MIB
from flodl_py._base.run_name import find_run_name
from flodl_py._base.variables import variable
from flodl_py._cli.export_choice import Choice, choose
from flodl_py._controller.checkpoints import CheckpointStore, StoredCheckpoint
from flodl_py._localsgd.checkpoint_format import HEADER_FILE, decode_header
from flodl_py._localsgd.tensor_file import Span, decode_head, encode_head
from flodl_py.errors import ConfigError

_PEFT_FILE = "adapter_model.safetensors"
_PEFT_NOTE = (
    " They have the model's own keys, which PeftModel.from_pretrained does not take. Load them "
    "with load_state_dict(..., strict=False), and then call save_pretrained."
)


def export_weights(
    state: Path,
    given_name: str | None,
    target: Path,
    *,
    trainable: bool,
    part: str | None,
    number: int | None = None,
) -> str:
    """Returns a line that says what was written."""
    checkpoint = _find(state, given_name, number)
    if checkpoint.path.parent.resolve() in target.resolve().parents:
        raise ConfigError(f"{target} is among the run's own checkpoints. Choose another place.")
    with checkpoint.open(HEADER_FILE) as file:
        stored = decode_header(file.read(), str(checkpoint.path))
    chosen = choose(stored, trainable=trainable, part=part)
    try:
        _write(checkpoint, chosen, target)
    except OSError as error:
        raise ConfigError(f"Cannot write {target}: {error.strerror}.") from None
    what = f"{len(chosen)} {'trained ' * trainable}tensors{f' of {part!r}' * bool(part)}"
    kind = "finished" if checkpoint.manifest.finished else "unfinished"
    note = _PEFT_NOTE * (target.name == _PEFT_FILE)
    note += _note_of_other_histories(state, checkpoint) if number is None else ""
    what += "" if number is None else f" from checkpoint {number}"
    return f"Wrote {what} of the {kind} run {checkpoint.path.parent.name!r} to {target}.{note}"


def _note_of_other_histories(state: Path, newest: StoredCheckpoint) -> str:
    """One that was stored later has lost, but is likely the one that the user has just trained."""
    if not (number := CheckpointStore(state).later_displaced(newest.path.parent.name)):
        return ""
    return (
        " Another history of this run was stored later, and did not displace this one. To export "
        f"that one, add --checkpoint {number}."
    )


def _find(state: Path, given_name: str | None, number: int | None) -> StoredCheckpoint:
    store, name = CheckpointStore(state), find_run_name(given_name)
    names = store.names()
    if len(names) == 1 and not (given_name or variable("FLODL_RUN")):
        name = names[0]
    if checkpoint := store.find(name if number is None else f"{name}:{number}"):
        return checkpoint
    others = f"It holds {', '.join(map(repr, names))}: choose with --run." if names else ""
    raise ConfigError(
        f"{state} holds no checkpoint of the run {name!r}. "
        + (others or "Name the folder that was given to --state.")
    )


def _write(checkpoint: StoredCheckpoint, chosen: Choice, target: Path) -> None:
    with ExitStack() as stack:
        names = sorted({file for file, _ in chosen.values()})
        files = {name: stack.enter_context(checkpoint.open(name)) for name in names}
        heads = {name: _spans_in(file) for name, file in files.items()}
        spans = {key: heads[file][name] for key, (file, name) in chosen.items()}
        head, order = encode_head(spans, {"format": "pt"})
        folder = tempfile.TemporaryDirectory(prefix=".flodl-", dir=target.parent)
        draft = Path(stack.enter_context(folder)) / "draft"
        with draft.open("wb") as out:
            out.write(head)
            for key in order:
                _copy(files[chosen[key][0]], spans[key], out)
            out.flush()
            os.fsync(out.fileno())
        draft.replace(target)


def _spans_in(file: IO[bytes]) -> dict[str, Span]:
    return decode_head(lambda offset, count: os.pread(file.fileno(), count, offset))


def _copy(file: IO[bytes], span: Span, out: IO[bytes]) -> None:
    file.seek(span.start)
    for done in range(0, span.nbytes, MIB):
        out.write(file.read(min(MIB, span.nbytes - done)))
