"""Numbers one group's rounds and runs them. Every collective, vote and exchange goes through it."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from flodl_py._base.limits import Sizing
from flodl_py._client.fault_injector import FaultInjector
from flodl_py._client.session import Reply, Session
from flodl_py._client.tensors import Stager, Tensor, like
from flodl_py._protocol.records import Call, Contribution
from flodl_py._reduce.dtypes import U8, Array, Bytes
from flodl_py._reduce.layout import encode_schema, stripes
from flodl_py._reduce.ops import ReduceOp
from flodl_py._reduce.packing import Packed

PLAIN = Contribution(0, 1.0)  # it gets its round's number when it is offered
NO_PAYLOAD = Packed.of([])
_ALL_TO_ALL = Call("all_to_all", encode_schema([]))


class RoundRunner:
    """Its callers hold the group's lock."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.stager = Stager()
        self.faults = FaultInjector()
        self.former_members: set[int] = set()
        self.exchanged_bytes = 0  # that the last exchange brought this rank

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

    def scatter(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        schema, source = self.stager.pack([tensor], fetch=True, in_place=False)
        (dtype, shape), nbytes = source.layout.specs[0], source.layout.nbytes
        slices = len(self.session.last.members)
        if nbytes and shape and not shape[0] % slices:  # else the round fails, on all ranks
            whole, spans = source.read(0, nbytes), stripes(nbytes, slices, Sizing.stripe_bytes)
            source = Packed.of([whole[start:stop] for start, stop in spans])
        reply = self.run(Call(op, schema, slices=slices), PLAIN, source)
        own = np.empty(0, U8) if reply.result is None else reply.result.copy()
        return like(own.view(dtype).reshape(shape[0] // slices, *shape[1:]), tensor)

    def all_to_all(
        self, blocks: Mapping[int, Array], call: Call = _ALL_TO_ALL, own: Contribution = PLAIN
    ) -> dict[int, Bytes] | None:
        """Views of what each rank sent this one, which are good until the next round.

        None if `call` is a vote whose blocks did not go.
        """
        # Each starts at its neighbour, so that not all send to one host at once.
        rank = self.session.rank
        targets = sorted((t for t in blocks if blocks[t].nbytes), key=lambda t: (t <= rank, t))
        sends = tuple([(target, blocks[target].nbytes) for target in targets])
        source = Packed.of([blocks[target] for target in targets])
        reply = self.run(call, replace(own, sends=sends), source)
        if reply.spans is None:
            return None
        result = np.empty(0, U8) if reply.result is None else reply.result
        return {source: result[start:stop] for source, start, stop in reply.spans}
