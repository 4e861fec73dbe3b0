"""The rounds between a donor and one newcomer, which run apart from the run's."""

from msgspec import Struct, msgpack
from msgspec.structs import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.procedure import T
from flodl_py._protocol.records import Outcome
from flodl_py.errors import PeerFailedError


class Request(Struct, frozen=True, array_like=True):
    """The newcomer's note."""

    offset: int | None = None  # in the donor's log, or None for the snapshot
    is_done: bool = False


class Stock(Struct, frozen=True, array_like=True):
    """The donor's answer to a request for its log."""

    log_bytes: int
    is_current: bool  # the log has not been given up
    moving: tuple[str, ...] = ()  # the arrays of `extra_state` that change with every step


class Pair:
    def __init__(self, handle: object, donor: int, other: int) -> None:
        self.donor = donor
        self._handle = handle
        self._other = other

    @staticmethod
    async def open(roll: Outcome, donor: int, newcomer: int, own: int) -> "Pair":
        handle = await a.OpenPair((min(donor, newcomer), max(donor, newcomer)), roll.number)
        return Pair(handle, donor, newcomer if own == donor else donor)

    async def run(self, round_: a.RunRound) -> Outcome:
        # A newcomer has nothing in hand, so a signal may end its wait.
        outcome = await replace(round_, pair=self._handle, follows=self._other == self.donor)
        if self._other not in outcome.ranks:
            raise PeerFailedError(f"Rank {self._other} is gone.", self._other)
        return outcome

    async def tell(self, note: Request | Stock) -> None:
        await self.run(a.RunRound("barrier", note=msgpack.encode(note)))

    async def hear(self, kind: type[T]) -> T:
        outcome = await self.run(a.RunRound("barrier"))
        return msgpack.decode(outcome.notes[self._other], type=kind)

    async def close(self) -> None:
        await a.ClosePair(self._handle)
