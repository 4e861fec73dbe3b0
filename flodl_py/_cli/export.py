"""`flodl export`: a checkpoint's weights as one file, under the keys of their `state_dict`."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from flodl_py._base.run_name import find_run_name
from flodl_py._base.variables import variable
from flodl_py._cli.export_choice import Choice, choose
from flodl_py._cli.tensor_files import Slice, copy_tensors, slices_of
from flodl_py._controller.checkpoints import CheckpointStore, StoredCheckpoint
from flodl_py._localsgd.checkpoint_format import HEADER_FILE, decode_header
from flodl_py.errors import ConfigError

_PEFT_FILE = "adapter_model.safetensors"
_PEFT_NOTE = (
    " They have the model's own keys, which PeftModel.from_pretrained does not take. Load them "
    "with load_state_dict(..., strict=False), and then call save_pretrained."
)


def export_weights(
    state: Path, given_name: str | None, target: Path, *, trainable: bool, part: str | None
) -> str:
    """Returns a line that says what was written."""
    checkpoint = _find(state, given_name)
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
    return f"Wrote {what} of the {kind} run {checkpoint.path.parent.name!r} to {target}.{note}"


def _find(state: Path, given_name: str | None) -> StoredCheckpoint:
    store, name = CheckpointStore(state), find_run_name(given_name)
    names = store.names()
    if len(names) == 1 and not (given_name or variable("FLODL_RUN")):
        name = names[0]
    if checkpoint := store.newest(name):
        return checkpoint
    others = f"It holds {', '.join(map(repr, names))}: choose with --run." if names else ""
    raise ConfigError(
        f"{state} holds no checkpoint of the run {name!r}. "
        + (others or "Name the folder that was given to --state.")
    )


def _write(checkpoint: StoredCheckpoint, chosen: Choice, target: Path) -> None:
    with ExitStack() as stack:
        files: dict[str, dict[str, Slice]] = {
            name: slices_of(stack.enter_context(checkpoint.open(name)))
            for name in sorted({file for file, _ in chosen.values()})
        }
        folder = tempfile.TemporaryDirectory(prefix=".flodl-", dir=target.parent)
        draft = Path(stack.enter_context(folder)) / "draft"
        with draft.open("wb") as out:
            copy_tensors({key: files[file][name] for key, (file, name) in chosen.items()}, out)
            out.flush()
            os.fsync(out.fileno())
        draft.replace(target)
