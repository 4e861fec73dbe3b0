"""Reads the trees in a header without torch. `_training/state_codec.py` writes them."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

Path: TypeAlias = tuple[Any, ...]  # of keys and indices


class ArrayName(NamedTuple):
    name: str  # among a snapshot's arrays


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, object]]:
    match tree:
        case ["dict" | "counter", pairs]:
            for key, item in pairs:
                yield from leaves(item, (*path, str(key) if isinstance(key, list) else key))
        case ["list" | "tuple" | "set", items]:
            for index, item in enumerate(items):
                yield from leaves(item, (*path, index))
        case ["tensor" | "array" | "scalar", name]:
            yield path, ArrayName(name)
        case [_, text]:
            yield path, text
        case _:
            yield path, tree


def extra_arrays(tree: Any) -> dict[Path, str]:
    """Of `extra_state`, without what belongs to an optimizer or a scheduler in it."""
    found = dict(leaves(tree))
    marks = ("param_groups", "base_lrs", "_last_lr")
    others = {path[:at] for path in found for at, key in enumerate(path) if key in marks}
    return {
        path: leaf.name
        for path, leaf in found.items()
        if isinstance(leaf, ArrayName) and others.isdisjoint(path[:at] for at in range(len(path)))
    }
