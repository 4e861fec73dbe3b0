"""Brings every rank that is present to the same state: at the start, for a late joiner, for a rank
that fell behind, and at the end. A muster is an admit, a roll call and, if needed, a transfer.
"""

from collections import Counter
from collections.abc import Mapping

import msgspec
import xxhash

from flodl_py._base.logs import get_logger
from flodl_py._localsgd.ledger import RankProfile
from flodl_py._localsgd.spec import check_spec
from flodl_py._training import transfer
from flodl_py._training.checkpoints import Archive
from flodl_py._training.link import BEHIND, Link, RunOverError
from flodl_py._training.replica import MODEL
from flodl_py._training.signals import Drain
from flodl_py._training.state import OPTIMIZER, Parcel, State
from flodl_py.errors import PeerFailedError, SchemaMismatchError

_ROLL_CALL_GRACES = 10  # every rank is on its way to it, so only a stalled one misses it
_STRAY_ROUNDS = 3  # spoiled by a rank that came in by connect() and not by join()


class Standing(msgspec.Struct, frozen=True):
    """A rank's note in a roll call."""

    profile: RankProfile
    current: bool  # it has missed no window
    windows: int  # -1 if it is fresh
    digest: int
    terms: int
    finished: bool
    lacks_optimizer: bool
    stored_the_end: bool


def elect(standings: Mapping[int, Standing]) -> int:
    """The donor: furthest on, and then with the majority, so that only the odd one out changes."""
    best = max((s.current, s.windows) for s in standings.values())
    able = {rank: s for rank, s in standings.items() if (s.current, s.windows) == best}
    versions = {rank: s.digest if s.current else s.terms for rank, s in able.items()}
    votes = Counter(versions.values())
    return min(able, key=lambda rank: (-votes[versions[rank]], able[rank].lacks_optimizer, rank))


class Muster:
    def __init__(self, link: Link, state: State, archive: Archive, drain: Drain) -> None:
        self.current = False
        self._link = link
        self._state = state
        self._archive = archive
        self._drain = drain
        self._log = get_logger("training")
        self._terms = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(state.terms))
        self._stored_the_end = False

    def fall_behind(self, error: Exception) -> None:
        if self.current:
            self._log.warning("this rank fell behind, and will catch up", why=str(error))
        self.current = False

    def hold(self, grace_s: float) -> None:
        """Returns with this rank current. If the training has finished, every member has it all."""
        admitted, strays = False, 0
        while True:
            try:
                if not admitted:
                    self._get_in(grace_s)
                admitted = False
                if self._attend():
                    return
            except BEHIND as error:
                if isinstance(error, RunOverError) or self._link.rank < 0:
                    raise
                self.fall_behind(error)
            except PeerFailedError:  # raised on every rank alike, so all call the roll again
                admitted = True
            except _Stray as stray:
                admitted, strays = True, strays + 1
                if strays > _STRAY_ROUNDS:
                    raise stray.error from None

    def _get_in(self, grace_s: float) -> None:
        link, progress = self._link, self._state.progress
        if self.current and not progress.finished:
            link.call("admit", grace_s=grace_s)
            return
        if self.current and progress.saver == link.rank and not self._stored_the_end:
            self._archive.store_last(insists=True)
            self._stored_the_end = True
        if self.current:  # the training is over, so the script should get to its end
            self._drain.withdraw()
        with self._drain.at_once():  # it has nothing in hand, and may wait long
            if link.is_open:
                link.call("admit", follows=True)
            else:
                link.open(self._archive.refuse_if_finished)

    def _attend(self) -> bool:
        link, state = self._link, self._state
        if not self.current and not state.is_fresh:
            state.drop_work()
        grace_s = _ROLL_CALL_GRACES * link.deadlines.grace_s
        try:
            roll = link.call("barrier", note=self._standing(), grace_s=grace_s)
        except SchemaMismatchError as error:
            raise _Stray(error) from None
        standings = {r: msgspec.msgpack.decode(n, type=Standing) for r, n in roll.notes.items()}
        donor = elect(standings)
        theirs = standings[donor]
        if not theirs.current and roll.absent:
            return False  # a rank that is away may be further on, and the next admit waits for it
        if not theirs.current and donor == link.rank:
            self._archive.resume()
        restarting = {
            rank
            for rank, s in standings.items()
            if not s.current or s.digest != theirs.digest or s.lacks_optimizer
        }
        present = roll.ranks
        if restarting - {donor} or (theirs.finished and len(standings) > 1):
            with_optimizer = any(s.lacks_optimizer for r, s in standings.items() if r != donor)
            present = self._transfer(donor, link.rank in restarting, with_optimizer)
        if link.rank in restarting:
            state.drop_work()
        profiles = {rank: standings[rank].profile for rank in present}
        members = {*present, *roll.absent}
        state.progress.enrol(state.options.policy, profiles, restarting, members)
        self.current, state.is_fresh, state.lacks_optimizer = True, False, False
        all_here = not (roll.absent or roll.knocking)
        stored = any(standing.stored_the_end for standing in standings.values())
        return not state.progress.finished or (all_here and stored)

    def _standing(self) -> Standing:
        state = self._state
        return Standing(
            state.meter.profile(),
            self.current,
            -1 if state.is_fresh else state.progress.windows,
            state.digest(),
            self._terms,
            state.progress.finished,
            state.lacks_optimizer,
            self._stored_the_end,
        )

    def _transfer(self, donor: int, restarts: bool, with_optimizer: bool) -> tuple[int, ...]:
        link, state = self._link, self._state
        if link.rank == donor:
            parcel = state.pack(with_optimizer=with_optimizer)
            contents = transfer.announce(link, donor, parcel)
            return transfer.deliver(link, donor, contents, parcel.arrays, [])[1]
        contents = transfer.announce(link, donor, None)
        header, wanted = contents.header, []
        if restarts:
            check_spec(state.terms, header.terms, "the run", "Start every rank with one script.")
            if not state.is_fresh and header.progress.lineage != state.progress.lineage:
                raise RunOverError("This rank's training is over, and another has taken its place.")
            wanted = [
                n for n in contents.entries if state.lacks_optimizer or not n.startswith(OPTIMIZER)
            ]
        elif header.progress.finished:  # a frozen tensor may have been written to in place
            wanted = [name for name in contents.entries if name.startswith(MODEL)]
        held = state.replica.arrays() if wanted else {}
        arrays, present = transfer.deliver(link, donor, contents, held, wanted)
        if restarts:
            if header.progress.windows:
                self._log.info("caught up", donor=donor, epoch=header.progress.ledger.epoch)
            state.unpack(Parcel(header, arrays))
        elif wanted:
            state.replica.adopt(held | arrays, state.progress.shared)
        return present


class _Stray(Exception):
    def __init__(self, error: SchemaMismatchError) -> None:
        self.error = error
