"""Which tensors a run has, once a script has added, resized or removed one."""

from msgspec import Struct

from flodl_py._localsgd.spec import Description


def is_outside(name: str) -> bool:
    """Of the model, though an optimizer trains it."""
    return name.startswith(".")


class Inventory(Struct, frozen=True):
    """Stored in checkpoints."""

    tensors: dict[str, Description]  # under every name
    weights: tuple[str, ...]  # that can have a gradient


class Amendment(Struct, frozen=True):
    """What one rank would have the run's tensors be. The values of the `new` ones follow it."""

    inventory: Inventory
    new: tuple[str, ...]
    trained: tuple[str, ...]  # of those
