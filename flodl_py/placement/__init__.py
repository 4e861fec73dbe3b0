"""Load one rank's part of a safetensors checkpoint, without torch and without reading the rest."""

from flodl_py.placement._bindings import Alias, Binding, load_bindings, place_bindings
from flodl_py.placement._checkpoint import Checkpoint
from flodl_py.placement._errors import CheckpointError, CoverageError, PlacementError
from flodl_py.placement._layout import TensorLayout
from flodl_py.placement._load import load
from flodl_py.placement._placements import Indices, Local, Omit, OnRank, Range, Replicated, Shard
from flodl_py.placement._plan import PlacementPlan
from flodl_py.placement._plan_file import read_plan
from flodl_py.placement._recipes import Recipe

__all__ = [
    "Alias",
    "Binding",
    "Checkpoint",
    "CheckpointError",
    "CoverageError",
    "Indices",
    "Local",
    "Omit",
    "OnRank",
    "PlacementError",
    "PlacementPlan",
    "Range",
    "Recipe",
    "Replicated",
    "Shard",
    "TensorLayout",
    "load",
    "load_bindings",
    "place_bindings",
    "read_plan",
]
