"""An all-to-all that all ranks agree on: swap sizes, vote, and only then move rows.

A rank never leaves in the middle. It keeps its error, votes no or sees the chunks through, and
raises once its peers can no longer be waiting for it.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from flodl_py._base.arguments import checked_whole
from flodl_py._base.limits import MAX_NOTE_BYTES
from flodl_py._client.chunk_schedule import ChunkPart, ChunkSchedule
from flodl_py._client.exchange_buffers import ExchangeBuffers, RowType
from flodl_py._client.runner import RoundRunner
from flodl_py._client.tensors import Tensor
from flodl_py._client.votes import Ending, FirstError, Ready, Sizes, collect_votes, encode, gone
from flodl_py.errors import ConfigError, FlodlError, SchemaMismatchError

_UNADDRESSED = -1  # in a table of row counts, where 0 is an empty tensor


class Exchange:
    """One rank's side of one exchange. The caller holds the group's lock."""

    def __init__(self, runner: RoundRunner, of_agreement: FirstError | None) -> None:
        self._runner = runner
        self._rank = runner.session.rank
        self._members = runner.session.last.members
        self._in_agreement = of_agreement is not None
        self._first_error = of_agreement or FirstError(self._rank)

    def run(self, tensors: Mapping[int, Tensor], max_chunk_bytes: int | None) -> dict[int, Tensor]:
        buffers, cap_bytes = self._stage(tensors, max_chunk_bytes)
        sizes = self._swap_sizes(buffers)
        assert buffers is not None  # or this rank has voted no
        try:
            return self._transfer(buffers, sizes, cap_bytes)
        except BaseException:
            buffers.release()
            raise

    def _transfer(
        self, buffers: ExchangeBuffers, sizes: Mapping[int, Sizes], cap_bytes: int | None
    ) -> dict[int, Tensor]:
        row, rows = self._agreed_row(sizes), self._table(buffers, sizes)
        schedule = ChunkSchedule(rows, row.nbytes if row else 0)

        halvings = 0
        try:
            self._runner.faults.check("reserve")
            halvings = schedule.halvings_for(self._rank, cap_bytes)
            if row:
                mine = {source: to[self._rank] for source, to in rows.items() if self._rank in to}
                buffers.reserve(self._rank, row, mine, any(s.is_torch for s in sizes.values()))
        except Exception as error:
            self._first_error.fail(error)
        may_fail = buffers.is_on_device or self._runner.faults.is_armed("chunk")
        ready = Ready(self._first_error.complaint, halvings, may_fail)
        votes = collect_votes(self._runner, self._first_error, ready, "exchange()").values()

        for parts in schedule.chunks(max(theirs.halvings for theirs in votes)):
            self._move(buffers, parts)
        return self._finish(buffers, confirm=any(theirs.may_fail for theirs in votes))

    def _stage(
        self, tensors: Mapping[int, Tensor], max_chunk_bytes: int | None
    ) -> tuple[ExchangeBuffers | None, int | None]:
        try:
            self._runner.faults.check("start")
            cap_bytes = _checked_cap(max_chunk_bytes)
            buffers = ExchangeBuffers(tensors, self._runner.stager)
            if strangers := sorted(buffers.outgoing.keys() - self._members):
                if strangers[0] in self._runner.former_members:
                    raise gone(strangers[0], self._first_error.step).error()
                raise ConfigError(
                    f"A destination must be one of the members {self._members!s:.200}, "
                    f"but is {strangers[0]}."
                )
        except Exception as error:
            self._first_error.fail(error)
            return None, None
        return buffers, cap_bytes

    def _swap_sizes(self, buffers: ExchangeBuffers | None) -> dict[int, Sizes]:
        vote = Sizes(self._first_error.complaint)
        if buffers and buffers.row and not vote.complaint:
            rows = {target: len(array) for target, array in buffers.outgoing.items()}
            vote = Sizes(None, buffers.row.dtype, buffers.row.shape, buffers.is_torch, rows)
            if len(encode(vote)) > MAX_NOTE_BYTES:
                vote = replace(vote, rows=None)
        return collect_votes(self._runner, self._first_error, vote, "exchange()")

    def _agreed_row(self, sizes: Mapping[int, Sizes]) -> RowType | None:
        ranks: dict[RowType, int] = {}
        for rank in self._members:
            if sizes[rank].dtype:
                ranks.setdefault(RowType(sizes[rank].dtype, sizes[rank].row_shape), rank)
        if len(ranks) > 1:
            sides = "; ".join(f"{row} on rank {rank}" for row, rank in list(ranks.items())[:2])
            raise self._first_error.fail(
                SchemaMismatchError(
                    f"The ranks exchange different rows: {sides}. No row has moved. "
                    "Make every rank pass one dtype, and one shape after axis 0."
                )
            )
        return next(iter(ranks), None)

    def _table(
        self, buffers: ExchangeBuffers, sizes: Mapping[int, Sizes]
    ) -> dict[int, dict[int, int]]:
        """How many rows each source has for each destination."""
        rows = {rank: vote.rows for rank, vote in sizes.items() if vote.rows is not None}
        if len(rows) == len(sizes):
            return rows
        members, outgoing = self._members, buffers.outgoing
        counts = [len(outgoing[rank]) if rank in outgoing else _UNADDRESSED for rank in members]
        try:
            gathered = self._runner.gather(np.array(counts, np.int64))
        except FlodlError as error:
            raise self._first_error.fail(error) from None
        if lost := set(members) - gathered.keys():
            raise self._first_error.fail(gone(min(lost), self._first_error.step).error())
        return {
            source: {
                target: count
                for target, count in zip(members, gathered[source].tolist(), strict=True)
                if count != _UNADDRESSED
            }
            for source in members
        }

    def _move(self, buffers: ExchangeBuffers, parts: list[ChunkPart]) -> None:
        """One chunk. A rank that has failed still sends its rows, and drops those that it gets."""
        loads, blocks, places = Counter[int](), {}, {}
        for source, target, start, stop in parts:
            loads[source] += stop - start
            if source == self._rank:
                blocks[target] = [buffers.sources[target][start:stop]]
            elif target == self._rank:
                places[source] = buffers.targets[source][start:stop]
        try:
            received = self._runner.all_to_all(blocks, max(loads.values()))
        except FlodlError as error:  # it has ended the exchange on all ranks, or this rank's link
            raise self._first_error.fail(error) from None
        except Exception:  # the round may not have been offered, so only leaving frees the peers
            self._runner.session.close(clean=False)
            raise
        if self._first_error.error:
            return
        try:
            for source, place in places.items():
                place[:] = received[source]
            self._runner.faults.check("chunk")
        except Exception as error:
            self._first_error.fail(error)

    def _finish(self, buffers: ExchangeBuffers, *, confirm: bool) -> dict[int, Tensor]:
        first_error, result = self._first_error, {}
        if not first_error.error:
            try:
                result = buffers.deliver(self._rank)
            except Exception as error:
                first_error.fail(error)
        # Within an agreement, the next vote tells the peers. Their rows are right either way.
        if confirm and not self._in_agreement:
            collect_votes(self._runner, first_error, Ending(first_error.complaint), "exchange()")
        if first_error.error:
            raise first_error.error
        return result


def _checked_cap(max_chunk_bytes: int | None) -> int | None:
    if max_chunk_bytes is None:
        return None
    if (cap_bytes := checked_whole(max_chunk_bytes, "max_chunk_bytes")) < 1:
        raise ConfigError(f"max_chunk_bytes must be None or at least 1, but is {cap_bytes}.")
    return cap_bytes
