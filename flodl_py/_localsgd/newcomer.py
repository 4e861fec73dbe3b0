"""A rank that catches up with one donor while the others train.

It loads the donor's snapshot, and takes the outer steps since then. The recovery that lets it in
then has little left to send. So if any of this fails, the others only wait longer.
"""

import math

import numpy as np

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import step_log, transfer
from flodl_py._localsgd.donor import LOG_FACTOR
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.pair import Pair, Request, Stock
from flodl_py._localsgd.resuming import load
from flodl_py._localsgd.snapshot import OPTIMIZER, RANDOM, UNLISTED, Header, TrainingSnapshot
from flodl_py._localsgd.spec import check_spec
from flodl_py._localsgd.spool import Spool
from flodl_py._protocol.records import Outcome
from flodl_py._reduce.dtypes import U8
from flodl_py.errors import ConfigError, ConnectionLostError, EvictedError, PeerFailedError

_NEAR_S = 0.5  # of fetching and replaying, which the others may as well wait for
_SETBACKS = 3  # after which it lets them wait for all that it lacks
_BROKEN = (PeerFailedError, ConnectionLostError, EvictedError)


def wanted_of(local: LocalState, contents: transfer.Contents, *, optimizer: bool) -> list[str]:
    """By a rank that is to take up this state. Raises if it is not its run's."""
    header: Header = contents.header
    advice = "Start every rank with one script."
    check_spec(local.spec, header.spec_for(local.spec), "the run", advice)
    needless = (OPTIMIZER,) * (not optimizer) + (RANDOM, UNLISTED) * (not local.is_fresh)
    return [name for name in contents.entries if not name.startswith(needless)]


class Newcomer:
    def __init__(self, local: LocalState) -> None:
        self.pin = 0  # the donor's that it goes on with
        self.is_loaded = False  # with some snapshot
        self.moving: tuple[str, ...] = ()  # as in its donor's `Stock`
        self.download = transfer.Download()
        self._local = local
        self._pair: Pair | None = None
        self._log: Spool | None = None  # once the pin's snapshot is loaded
        self._replayed = 0  # bytes of it
        self._setbacks = 0
        self._was_cut_off = False  # from its donor, which says nothing of whether it gains on it

    @property
    def has_given_up(self) -> bool:
        return self._setbacks >= _SETBACKS

    async def fetch(self, roll: Outcome, donor: int, pin: int) -> None:
        """Returns once it is near the others, or has to ask them again."""
        local = self._local
        await a.SitOut(True)
        is_resumed, self.pin = pin == self.pin, pin
        self._setbacks += self.is_loaded and not (is_resumed and self._was_cut_off)
        self._log, self._was_cut_off = self._log if is_resumed else None, False
        event = "catching up while the others train"
        await a.Log(
            "info", event, {"donor": donor} | ({"as": "before the break"} if is_resumed else {})
        )
        try:
            self._pair = pair = await Pair.open(roll, donor, local.rank, local.rank)
            if self._log is None:
                await self._load(pair)
            last_s = math.inf
            while not self.has_given_up:
                began = local.now
                if not await self._follow(pair) or (seconds := local.now - began) < _NEAR_S:
                    break
                self._setbacks += seconds >= last_s
                last_s = seconds
        except _BROKEN:
            self._was_cut_off = True
            await self._part()

    async def finish(self) -> None:
        """Once it is admitted, so that the log grows no more."""
        if pair := self._pair:
            try:
                if not self.has_given_up:
                    await self._follow(pair)
                await pair.tell(Request(is_done=True))
            except _BROKEN:
                self._was_cut_off = True
            await self._part()

    async def _load(self, pair: Pair) -> None:
        local, with_optimizer = self._local, self._local.lacks_optimizer
        await pair.tell(Request())
        contents = await transfer.hear_contents(pair.run, pair.donor)
        wanted = wanted_of(local, contents, optimizer=with_optimizer)
        held = (await a.Pack(with_optimizer=False)).arrays
        arrays, _ = await transfer.receive(
            pair.run, pair.donor, contents, held, wanted, self.download
        )
        await load(local, TrainingSnapshot(contents.header, arrays), with_optimizer=with_optimizer)
        # The settings and the schedule go on changing, so those of the last transfer count.
        local.lacks_optimizer, local.lacks_schedule, self.is_loaded = False, True, True
        nbytes = sum(entry.nbytes for entry in contents.entries.values())
        self._log = await a.OpenSpool(LOG_FACTOR * nbytes)
        self._replayed, self.download = 0, transfer.Download()

    async def _follow(self, pair: Pair) -> bool:
        """Take the steps that are in the log by now. Returns whether there may be more."""
        if (log := self._log) is None:
            return False
        await pair.tell(Request(log.size))
        stock = await pair.hear(Stock)
        self.moving = stock.moving
        for nbytes in transfer.piece_sizes(stock.log_bytes - log.size):
            await pair.run(a.RunRound("broadcast", [data := np.empty(nbytes, U8)], root=pair.donor))
            try:
                log.append([data])
            except ConfigError:  # the disk is full, so it gets the rest as all wait
                self._setbacks = _SETBACKS
                return False
        while self._replayed < log.size:
            if (offset := await step_log.replay(self._local, log, self._replayed)) is None:
                self.pin, self._log = 0, None
                return False
            self._replayed = offset
        if not stock.is_current:
            self._setbacks = _SETBACKS
        return stock.is_current

    async def _part(self) -> None:
        if pair := self._pair:
            self._pair = None
            await pair.close()
