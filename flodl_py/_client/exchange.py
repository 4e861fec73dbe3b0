"""An all-to-all that all ranks agree on, and whose rows move only once all have room for them.

Each rank names the room that it has as the sizes are swapped. If that is enough everywhere, the
rows go in the same round. Otherwise the ranks make room, vote, and move the rows in chunks.

A rank never leaves in the middle. It keeps its error, votes no or sees the chunks through, and
raises once its peers can no longer be waiting for it.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from msgspec.structs import replace

from flodl_py._base.arguments import checked_whole
from flodl_py._base.limits import MAX_NOTE_BYTES
from flodl_py._client.chunk_schedule import ChunkPart, ChunkSchedule
from flodl_py._client.exchange_buffers import ExchangeBuffers, RowType
from flodl_py._client.runner import RoundRunner
from flodl_py._client.tensors import Tensor
from flodl_py._client.votes import (
    Ending,
    FirstError,
    Ready,
    Sizes,
    collect_votes,
    collect_votes_and_blocks,
    encode,
    gone,
    votes_of,
)
from flodl_py._protocol.records import Call
from flodl_py._reduce.dtypes import NAMES, Array, Bytes
from flodl_py._reduce.layout import encode_schema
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
        sizes, arrived = self._swap_sizes(buffers, cap_bytes)
        assert buffers is not None  # or this rank has voted no
        try:
            row, rows = self._agreed_row(sizes), self._table(buffers, sizes)
            mine = {source: to[self._rank] for source, to in rows.items() if self._rank in to}
            self._runner.exchanged_bytes = sum(mine.values()) * row.nbytes if row else 0
            uses_torch = any(theirs.is_torch for theirs in sizes.values())
            reserve = partial(buffers.reserve, self._rank, row, mine, uses_torch)
            if arrived is None:
                schedule = ChunkSchedule(rows, row.nbytes if row else 0)
                self._move_in_chunks(buffers, schedule, reserve, cap_bytes)
            else:
                self._take(buffers, arrived, reserve)
            return self._finish(buffers, confirm=any(theirs.may_fail for theirs in sizes.values()))
        except BaseException:
            buffers.release()
            raise

    def _take(
        self, buffers: ExchangeBuffers, arrived: Mapping[int, Bytes], reserve: Callable[[], None]
    ) -> None:
        """The rows have come with the sizes."""
        try:
            reserve()
            for source, block in arrived.items():
                buffers.targets[source][:] = block
        except Exception as error:
            self._first_error.fail(error)

    def _move_in_chunks(
        self,
        buffers: ExchangeBuffers,
        schedule: ChunkSchedule,
        reserve: Callable[[], None],
        cap_bytes: int | None,
    ) -> None:
        halvings = 0
        try:
            self._runner.faults.check("reserve")
            halvings = schedule.halvings_for(self._rank, cap_bytes)
            reserve()
            buffers.flatten(self._rank)
        except Exception as error:
            self._first_error.fail(error)
        ready = Ready(self._first_error.complaint, halvings)
        votes = collect_votes(self._runner, self._first_error, ready, "exchange()").values()
        for parts in schedule.chunks(max(theirs.halvings for theirs in votes)):
            self._move(buffers, parts)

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

    def _swap_sizes(
        self, buffers: ExchangeBuffers | None, cap_bytes: int | None
    ) -> tuple[dict[int, Sizes], dict[int, Bytes] | None]:
        runner, blocks, room_bytes = self._runner, {}, None
        vote = Sizes(self._first_error.complaint, may_fail=runner.faults.is_armed("chunk"))
        if buffers and buffers.row and not vote.complaint:
            rows = {target: len(array) for target, array in buffers.outgoing.items()}
            may_fail = vote.may_fail or buffers.is_on_device
            vote = Sizes(None, *buffers.row, buffers.is_torch, rows, may_fail)
            if len(encode(vote)) > MAX_NOTE_BYTES:
                vote = replace(vote, rows=None)
        if buffers and vote.rows is not None and not vote.complaint:
            blocks = {to: array for to, array in buffers.outgoing.items() if to != self._rank}
            room_bytes = buffers.likely_room(self._rank, runner.exchanged_bytes, cap_bytes)
        first_error = self._first_error
        return collect_votes_and_blocks(runner, first_error, vote, "exchange()", blocks, room_bytes)

    def _agreed_row(self, sizes: Mapping[int, Sizes]) -> RowType | None:
        ranks: dict[RowType, int] = {}
        for rank in self._members:
            if sizes[rank].dtype:
                ranks.setdefault(RowType(sizes[rank].dtype, sizes[rank].row_shape), rank)
        if len(ranks) > 1:
            sides = "; ".join(f"{row} on rank {rank}" for row, rank in list(ranks.items())[:2])
            raise self._first_error.fail(
                SchemaMismatchError(
                    f"The ranks exchange different rows: {sides}. No row was delivered. "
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
        blocks, places = {}, {}
        for source, target, start, stop in parts:
            if source == self._rank:
                blocks[target] = buffers.sources[target][start:stop]
            elif target == self._rank:
                places[source] = buffers.targets[source][start:stop]
        try:
            received = self._runner.all_to_all(blocks) or {}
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
                result = buffers.deliver()
            except Exception as error:
                first_error.fail(error)
        # Within an agreement, the next vote tells the peers. Their rows are right either way.
        if confirm and not self._in_agreement:
            collect_votes(self._runner, first_error, Ending(first_error.complaint), "exchange()")
        if first_error.error:
            raise first_error.error
        return result


def exchange_with_room(
    runner: RoundRunner, tensors: Mapping[int, Tensor], deliver: Callable[[dict[int, Array]], None]
) -> None:
    """For ranks that have room already, and so need no vote. Each also addresses itself.

    `deliver` gets what each rank has sent, this one's first. That is good until it returns.
    """
    rank = runner.session.rank
    first_error = FirstError(rank)
    try:
        arrays = runner.stager.arrays(list(tensors.values()), fetch=True, in_place=False)
    except Exception as error:  # the vote fails the peers' round, and tells them why
        first_error.fail(error)
        collect_votes(runner, first_error, Ending(first_error.complaint), "all_to_all")
        raise
    blocks, dtype = dict(zip(tensors, arrays, strict=True)), arrays[0].dtype
    own, call = blocks.pop(rank), Call("all_to_all", encode_schema([(NAMES[dtype], (0,))]))
    try:
        arrived = runner.all_to_all(blocks, call) or {}
    except SchemaMismatchError as error:
        raise first_error.verdict(votes_of(runner.session.last), set()) or error from None
    deliver({rank: own} | {source: got.view(dtype) for source, got in arrived.items()})


def _checked_cap(max_chunk_bytes: int | None) -> int | None:
    if max_chunk_bytes is None:
        return None
    if (cap_bytes := checked_whole(max_chunk_bytes, "max_chunk_bytes")) < 1:
        raise ConfigError(f"max_chunk_bytes must be None or at least 1, but is {cap_bytes}.")
    return cap_bytes
