"""What a plan means in chunks and arithmetic. Owners and hosts must derive the same."""

from functools import lru_cache

from flodl_py.reduce.fold import Fold
from flodl_py.reduce.layout import Chunk, layout_of
from flodl_py.wire.records import Plan


def fold_of(plan: Plan) -> Fold:
    return Fold(plan.call.op, plan.call.wire, plan.divisor, plan.narrow_result)


def chunks_of(plan: Plan) -> tuple[Chunk, ...]:
    """None at all if nobody contributes."""
    if not any(share.scales for share in plan.shares):
        return ()
    return _chunks(plan.call.schema, plan.chunk_bytes)


@lru_cache(maxsize=16)
def _chunks(schema: bytes, chunk_bytes: int) -> tuple[Chunk, ...]:
    return tuple(layout_of(schema).chunks(chunk_bytes))
