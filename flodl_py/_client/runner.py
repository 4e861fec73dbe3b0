"""Numbers one group's rounds and runs them. Every collective, vote and exchange goes through it."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from flodl_py._client.fault_injector import FaultInjector
from flodl_py._client.session import Reply, Session
from flodl_py._client.tensors import Stager, Tensor, like
from flodl_py._protocol.records import Call, Contribution
from flodl_py._reduce.dtypes import U8, Bytes
from flodl_py._reduce.layout import Layout, Spec, encode_schema
from flodl_py._reduce.packing import Packed

PLAIN = Contribution(0, 1.0)  # it gets its round's number when it is offered


class RoundRunner:
    """Its callers hold the group's lock."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.stager = Stager()
        self.faults = FaultInjector()
        self.former_members: set[int] = set()

    def run(self, call: Call, contribution: Contribution, source: Packed) -> Reply:
        contribution = replace(contribution, number=self.session.last.number + 1)
        members = self.session.last.members
        reply = self.session.run(call, contribution, source)
        if reply.outcome.members != members:
            self.former_members.update(set(members).difference(reply.outcome.members))
        if reply.outcome.failure:
            raise reply.outcome.failure.error()
        return reply

    def gather(self, tensor: Tensor) -> dict[int, Tensor]:
        schema, source = self.stager.pack([tensor], fetch=True, in_place=False)
        reply = self.run(Call("all_gather", schema), PLAIN, source)
        dtype, shape = source.layout.specs[0]
        if reply.result is None:
            return {rank: like(np.empty(shape, dtype), tensor) for rank in reply.outcome.ranks}
        rows = dict(zip(reply.order, reply.result.reshape(len(reply.order), -1), strict=True))
        return {
            rank: like(rows[rank].copy().view(dtype).reshape(shape), tensor)
            for rank in sorted(rows)
        }

    def all_to_all(self, blocks: Mapping[int, Sequence[Bytes]], longest: int) -> dict[int, Bytes]:
        """Views of what each rank sent this one, which are good until the next round.

        `longest` is the same on all ranks, and none sends more than that in all.
        """
        # Each starts at its neighbour, so that not all send to one host at once.
        targets = sorted(blocks, key=lambda target: (target <= self.session.rank, target))
        sends = tuple((target, sum(map(len, blocks[target]))) for target in targets)
        total = sum(nbytes for _, nbytes in sends)
        arrays = [array for target in targets for array in blocks[target]]
        arrays.append(np.zeros(longest - total, U8))  # untouched pages cost no memory
        source = Packed(arrays, Layout([Spec(U8, array.shape) for array in arrays]))
        call = Call("all_to_all", encode_schema([("uint8", (longest,))]))
        reply = self.run(call, Contribution(0, 1.0, total > 0, sends=sends), source)
        if reply.result is None:
            return {}
        pieces = np.split(reply.result, np.cumsum(reply.sizes[:-1], dtype=int))
        return dict(zip(reply.order, pieces, strict=True))
