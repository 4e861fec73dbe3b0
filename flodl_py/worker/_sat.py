"""Kernels for a population of SAT walkers: clause flags, the best walker, and its assignment."""

import torch
from torch import Tensor

from flodl_py.errors import ConfigError
from flodl_py.worker._arguments import (
    BITS,
    INDICES,
    Array,
    KernelCall,
    integer,
    output,
    output_buffers,
    readable,
)
from flodl_py.worker._tiles import row_tiles


def best_call(
    assignment: Array, scores: Array, clauses: Array, out: object, device: torch.device
) -> KernelCall:
    assignment = _assignment(assignment)
    scores = readable("scores", scores, INDICES, (len(assignment),))
    clauses = readable("clauses", clauses, INDICES, ("clauses", "literals"))
    flags, best_score, best_walker = output_buffers(out, "flags", "best_score", "best_walker")
    outputs = {
        "flags": output("flags", flags, BITS, (len(assignment), len(clauses)), device),
        "best_score": output("best_score", best_score, (scores.dtype,), (), device),
        "best_walker": output("best_walker", best_walker, INDICES, (), device),
    }
    reads = {"assignment": assignment, "scores": scores, "clauses": clauses}
    return KernelCall("sat_best", _best, reads, outputs)


def _best(
    assignment: Tensor,
    scores: Tensor,
    clauses: Tensor,
    flags: Tensor,
    best_score: Tensor,
    best_walker: Tensor,
) -> None:
    _clause_flags(assignment, clauses, flags)
    lowest, walker = scores.min(dim=0)  # torch gives the first of equal minima on every device
    best_score.copy_(lowest)
    best_walker.copy_(walker)


def _clause_flags(assignment: Tensor, clauses: Tensor, flags: Tensor) -> None:
    walkers, variables = assignment.shape
    # `truth` has a row for each literal, and a last row, always false, for those out of range.
    never = 2 * variables
    literals = clauses.long()
    literals = literals.masked_fill((literals < 0) | (literals >= never), never)
    for tile in row_tiles(walkers, 3 * variables + 2 * len(clauses), flags.device):
        values = (assignment[tile] != 0).T
        truth = values.new_zeros(never + 1, values.shape[1])
        truth[0:never:2] = values
        truth[1:never:2] = ~values
        satisfied = values.new_zeros(len(clauses), values.shape[1])
        for position in literals.unbind(dim=1):
            satisfied |= truth.index_select(0, position)
        flags[tile] = satisfied.T


def extract_call(
    assignment: Array, best_walker: int | Array, out: Array | None, device: torch.device
) -> KernelCall:
    assignment = _assignment(assignment)
    if getattr(best_walker, "ndim", 0) or isinstance(best_walker, Tensor):
        # It stays a tensor: `sat_best` may not have produced it yet.
        walker = readable("best_walker", best_walker, INDICES)
        if walker.numel() != 1:
            raise ConfigError(f"best_walker must have one element, got {walker.numel()}")
    else:
        number = integer("best_walker", best_walker)
        walker = torch.full((), number if 0 <= number < len(assignment) else 0, device=device)
    values = output("out", out, (assignment.dtype,), assignment.shape[1:], device)
    reads = {"assignment": assignment, "best_walker": walker}
    return KernelCall("sat_extract", _extract, reads, {"out": values})


def _extract(assignment: Tensor, walker: Tensor, values: Tensor) -> None:
    walker = walker.view(1).long()
    walker = walker.masked_fill((walker < 0) | (walker >= len(assignment)), 0)
    values.copy_(assignment.index_select(0, walker)[0])


def _assignment(value: Array) -> Tensor:
    assignment = readable("assignment", value, BITS, ("walkers", "variables"))
    if len(assignment) == 0:
        raise ConfigError("assignment must have at least one walker, got 0 rows")
    return assignment
