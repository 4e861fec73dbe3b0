"""Checking a plan against a checkpoint, then reading what it gives this rank."""

from flodl_py.placement._checkpoint import Checkpoint, as_checkpoint
from flodl_py.placement._errors import PlacementError, about
from flodl_py.placement._files import PathLike
from flodl_py.placement._placements import Omit, Selection, positions
from flodl_py.placement._plan import PlacementPlan
from flodl_py.placement._reader import Array, TensorPart, read_parts


def load(path: PathLike | Checkpoint, plan: PlacementPlan) -> dict[str, Array]:
    """Read this rank's part of each tensor into a writable, C-contiguous array of its own.

    `path` is a safetensors file, an index of shards, or a folder that holds either. The whole plan
    is checked before any tensor is read. Tensors that this rank does not hold are left out.
    """
    if not isinstance(plan, PlacementPlan):
        raise PlacementError(f"expected a PlacementPlan, not {plan!r:.80}; see read_plan for files")
    parts = locate(as_checkpoint(path), plan)
    return dict(zip(parts, read_parts(list(parts.values())), strict=True))


def locate(checkpoint: Checkpoint, plan: PlacementPlan) -> dict[str, TensorPart]:
    """What `load` would read, from headers alone."""
    with about(checkpoint.path):
        plan.check_coverage(checkpoint)
    # Shapes are checked in every file that is opened anyway. Other shards need not exist here.
    opened = {checkpoint.path, *(checkpoint.file(n) for n in checkpoint if plan.is_local(n))}
    parts = {}
    for name in checkpoint:
        if checkpoint.file(name) not in opened:
            continue
        tensor = checkpoint[name]
        with about(tensor.path):
            held = plan.resolve(name, tensor.shape)
        if isinstance(held, Omit):
            continue
        part = TensorPart.whole(tensor)
        parts[name] = part.take(held.axis, positions(held)) if isinstance(held, Selection) else part
    return parts
