"""An all-to-all that all ranks agree on: swap sizes, vote, and only then move rows.

A rank never leaves in the middle. It keeps its error, votes no or sees the chunks through, and
raises once its peers can no longer be waiting for it.
"""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from flodl_py._base.arguments import checked_whole
from flodl_py._base.limits import MAX_NOTE_BYTES
from flodl_py._client.chunk_schedule import Part, Timetable
from flodl_py._client.exchange_buffers import Cargo, Row
from flodl_py._client.tensors import Tensor
from flodl_py._client.votes import Ending, Ready, Sizes, Standing, encode, gone, peer_failed, vote
from flodl_py.errors import ConfigError, FlodlError, SchemaMismatchError

if TYPE_CHECKING:
    from flodl_py._client.group import Group

_UNADDRESSED = -1  # in a table of row counts, where 0 is an empty tensor


class Exchange:
    """One rank's side of one exchange. The caller holds the group's lock."""

    def __init__(self, group: "Group") -> None:
        self._group = group
        self._rank = group.rank
        self._members = group.members
        self._standing = group._standing or Standing(group.rank)

    def run(self, tensors: Mapping[int, Tensor], max_chunk_bytes: int | None) -> dict[int, Tensor]:
        cargo, cap_bytes = self._load(tensors, max_chunk_bytes)
        sizes = self._swap_sizes(cargo)
        assert cargo is not None  # or this rank has voted no
        try:
            return self._carry(cargo, sizes, cap_bytes)
        except BaseException:
            cargo.release()
            raise

    def _carry(
        self, cargo: Cargo, sizes: Mapping[int, Sizes], cap_bytes: int | None
    ) -> dict[int, Tensor]:
        row, rows = self._agreed_row(sizes), self._table(cargo, sizes)
        timetable = Timetable(rows, row.nbytes if row else 0)

        halvings = 0
        try:
            self._group._tripwire.cross("reserve")
            halvings = timetable.halvings_for(self._rank, cap_bytes)
            if row:
                mine = {source: to[self._rank] for source, to in rows.items() if self._rank in to}
                cargo.reserve(self._rank, row, mine, any(s.is_torch for s in sizes.values()))
        except Exception as error:
            self._standing.fail(error)
        may_fail = cargo.is_on_device or self._group._tripwire.is_armed("chunk")
        ready = Ready(self._standing.complaint, halvings, may_fail)
        votes = vote(self._group, self._standing, ready, "exchange()").values()

        for parts in timetable.chunks(max(theirs.halvings for theirs in votes)):
            self._move(cargo, parts)
        return self._finish(cargo, confirm=any(theirs.may_fail for theirs in votes))

    def _load(
        self, tensors: Mapping[int, Tensor], max_chunk_bytes: int | None
    ) -> tuple[Cargo | None, int | None]:
        try:
            self._group._tripwire.cross("start")
            cap_bytes = _checked_cap(max_chunk_bytes)
            cargo = Cargo(tensors, self._group._stager)
            if strangers := sorted(cargo.outgoing.keys() - self._members):
                if strangers[0] in self._group._former_members:
                    raise peer_failed(gone(strangers[0], self._standing.step))
                raise ConfigError(
                    f"A destination must be one of the members {self._members!s:.200}, "
                    f"but is {strangers[0]}."
                )
        except Exception as error:
            self._standing.fail(error)
            return None, None
        return cargo, cap_bytes

    def _swap_sizes(self, cargo: Cargo | None) -> dict[int, Sizes]:
        ballot = Sizes(self._standing.complaint)
        if cargo and cargo.row and not ballot.complaint:
            rows = {target: len(array) for target, array in cargo.outgoing.items()}
            ballot = Sizes(None, cargo.row.dtype, cargo.row.shape, cargo.is_torch, rows)
            if len(encode(ballot)) > MAX_NOTE_BYTES:
                ballot = replace(ballot, rows=None)
        return vote(self._group, self._standing, ballot, "exchange()")

    def _agreed_row(self, sizes: Mapping[int, Sizes]) -> Row | None:
        ranks: dict[Row, int] = {}
        for rank in self._members:
            if sizes[rank].dtype:
                ranks.setdefault(Row(sizes[rank].dtype, sizes[rank].row_shape), rank)
        if len(ranks) > 1:
            sides = "; ".join(f"{row} on rank {rank}" for row, rank in list(ranks.items())[:2])
            raise self._standing.fail(
                SchemaMismatchError(
                    f"The ranks exchange different rows: {sides}. No row has moved. "
                    "Make every rank pass one dtype, and one shape after axis 0."
                )
            )
        return next(iter(ranks), None)

    def _table(self, cargo: Cargo, sizes: Mapping[int, Sizes]) -> dict[int, dict[int, int]]:
        """How many rows each source has for each destination."""
        rows = {rank: ballot.rows for rank, ballot in sizes.items() if ballot.rows is not None}
        if len(rows) == len(sizes):
            return rows
        members, outgoing = self._members, cargo.outgoing
        counts = [len(outgoing[rank]) if rank in outgoing else _UNADDRESSED for rank in members]
        try:
            gathered = self._group._gather(np.array(counts, np.int64))
        except FlodlError as error:
            raise self._standing.fail(error) from None
        if lost := set(members) - gathered.keys():
            raise self._standing.fail(peer_failed(gone(min(lost), self._standing.step)))
        return {
            source: {
                target: count
                for target, count in zip(members, gathered[source].tolist(), strict=True)
                if count != _UNADDRESSED
            }
            for source in members
        }

    def _move(self, cargo: Cargo, parts: list[Part]) -> None:
        """One chunk. A rank that has failed still sends its rows, and drops those that it gets."""
        loads, blocks, places = Counter[int](), {}, {}
        for source, target, start, stop in parts:
            loads[source] += stop - start
            if source == self._rank:
                blocks[target] = [cargo.sources[target][start:stop]]
            elif target == self._rank:
                places[source] = cargo.targets[source][start:stop]
        try:
            received = self._group._all_to_all(blocks, max(loads.values()))
        except FlodlError as error:  # it has ended the exchange on all ranks, or this rank's link
            raise self._standing.fail(error) from None
        except Exception:  # the round may not have been offered, so only leaving frees the peers
            self._group._session.close(clean=False)
            raise
        if self._standing.error:
            return
        try:
            for source, place in places.items():
                place[:] = received[source]
            self._group._tripwire.cross("chunk")
        except Exception as error:
            self._standing.fail(error)

    def _finish(self, cargo: Cargo, *, confirm: bool) -> dict[int, Tensor]:
        standing, result = self._standing, {}
        if not standing.error:
            try:
                result = cargo.deliver(self._rank)
            except Exception as error:
                standing.fail(error)
        # Within an agreement, the next vote tells the peers. Their rows are right either way.
        if confirm and standing is not self._group._standing:
            vote(self._group, standing, Ending(standing.complaint), "exchange()")
        if standing.error:
            raise standing.error
        return result


def _checked_cap(max_chunk_bytes: int | None) -> int | None:
    if max_chunk_bytes is None:
        return None
    if (cap_bytes := checked_whole(max_chunk_bytes, "max_chunk_bytes")) < 1:
        raise ConfigError(f"max_chunk_bytes must be None or at least 1, but is {cap_bytes}.")
    return cap_bytes
