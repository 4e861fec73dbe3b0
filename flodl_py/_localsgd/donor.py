"""A rank that brings newcomers up to date in the background, while it trains on.

It pins a snapshot by copying it to a spool, and appends each outer step that it takes afterwards.
"""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import step_log, transfer
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.pair import Pair, Request, Stock
from flodl_py._localsgd.snapshot import MODEL, Header, TrainingSnapshot
from flodl_py._localsgd.spool import Spool, copy_to
from flodl_py._protocol.records import Outcome
from flodl_py._reduce.wires import Wire
from flodl_py.errors import FlodlError

LOG_FACTOR = 4  # times the snapshot, past which a newcomer is not gaining on the log
_KEPT_SILENCES = 6  # for which a pin waits for a newcomer whose link broke
_SAMPLED_STEPS = 3  # in a row, since a copy of the best weights may happen to change with one


@dataclass
class _Pin:
    number: int  # of the roll call that it followed
    snapshot: TrainingSnapshot
    spool: Spool
    log_start: int
    stock: Stock = field(default_factory=lambda: Stock(0, is_current=True))
    contents: transfer.Contents | None = None
    bytes_per_s: dict[int, float] = field(default_factory=dict)  # to each that is not done
    tasks: list[a.Task] = field(default_factory=list)
    used_at: float = 0.0
    samples: dict[int, dict[str, int]] = field(default_factory=dict)  # of `extra_state`, by step


class Donor:
    def __init__(self, local: LocalState) -> None:
        self._local = local
        self._pin: _Pin | None = None

    @property
    def pinned(self) -> int:
        """The number of its pin, or 0."""
        return self._pin.number if self._pin and self._pin.stock.is_current else 0

    async def pin(self, roll: Outcome, *, is_resumed: bool, with_optimizer: bool) -> int:
        """Returns its number, or 0 if there is no room for one."""
        await self._forget_ended_tasks()
        if (pin := self._pin) and self.pinned and (is_resumed or pin.tasks):
            if pin.snapshot.header.optimizer is not None or not with_optimizer:
                return pin.number
            pin.stock = replace(pin.stock, is_current=False)
        snapshot, shared = await a.Pack(with_optimizer), set(self._local.replicated.shared)
        # A frozen weight is read from the model as it is sent. The last transfer mends a change.
        frozen = {MODEL + name for name in self._local.weights if name not in shared}
        frozen = set() if self._local.is_sharded else frozen
        changing = {name: each for name, each in snapshot.arrays.items() if name not in frozen}
        try:
            spool = await a.OpenSpool((1 + LOG_FACTOR) * sum(x.nbytes for x in changing.values()))
            arrays = snapshot.arrays | copy_to(spool, changing)
        except FlodlError as error:
            await a.Log("warning", "all ranks wait for a newcomer to catch up", {"why": str(error)})
            return 0
        header = msgspec.msgpack.decode(msgspec.msgpack.encode(snapshot.header), type=Header)
        self._pin = _Pin(roll.number, TrainingSnapshot(header, arrays), spool, spool.size)
        return roll.number

    async def serve(self, roll: Outcome, newcomers: Collection[int], bytes_per_s: float) -> None:
        local, pin = self._local, self._pin
        assert pin
        pin.used_at = local.now
        for rank in newcomers:
            pair = await Pair.open(roll, local.rank, rank, local.rank)
            pin.bytes_per_s.setdefault(rank, bytes_per_s)
            pin.tasks.append(await a.Spawn(_serve(pin, pair, rank)))

    async def slowest_link(self) -> float:
        """In bytes a second, to a newcomer that it serves or waits for. With none, it is 0."""
        await self._forget_ended_tasks()
        if (pin := self._pin) is None:
            return 0.0
        if pin.tasks:
            pin.used_at = self._local.now
        rates = list(pin.bytes_per_s.values())
        if (
            rates
            and self._local.now - pin.used_at < _KEPT_SILENCES * self._local.deadlines.silence_s
        ):
            return min(rates) * pin.stock.is_current
        self._pin = None
        return 0.0

    async def log(self, step: a.OuterStep, wire: Wire) -> None:
        """Before it is taken."""
        if not ((pin := self._pin) and pin.stock.is_current):
            return
        record = step_log.record(step, wire, await a.ReadDigest(), self._local.replicated)
        try:
            pin.spool.append(record)
        except FlodlError:  # the disk is full, and the newcomer will get the rest as all wait
            pin.stock = replace(pin.stock, is_current=False)
        else:
            nbytes = pin.spool.size - pin.log_start
            pin.stock = Stock(nbytes, nbytes <= LOG_FACTOR * pin.log_start, pin.stock.moving)

    async def note_batch(self) -> None:
        """As the script asks for one."""
        pin, steps = self._pin, self._local.counter.all_steps
        if pin is None or steps in pin.samples or len(pin.samples) == _SAMPLED_STEPS:
            return
        pin.samples[steps] = last = await a.SampleExtraState()
        seen = {name: {each.get(name) for each in pin.samples.values()} for name in last}
        moving = (name for name in last if len(seen[name]) == _SAMPLED_STEPS)
        pin.stock = replace(pin.stock, moving=tuple(moving))

    async def _forget_ended_tasks(self) -> None:
        if self._pin:
            self._pin.tasks = [task for task in self._pin.tasks if not await a.Poll(task)]


async def _serve(pin: _Pin, pair: Pair, newcomer: int) -> None:
    sent, seconds = 0, 0.0  # over all pieces, since a small one's time is mostly waiting

    async def timed(round_: a.RunRound) -> Outcome:
        nonlocal sent, seconds
        began, nbytes = await a.ReadClock(), sum(array.nbytes for array in round_.arrays)
        outcome = await pair.run(round_)
        took_s = await a.ReadClock() - began
        if round_.op == "broadcast" and nbytes >= transfer.FIRST_PIECE_BYTES and took_s > 0:
            sent, seconds = sent + nbytes, seconds + took_s
            pin.bytes_per_s[newcomer] = sent / seconds
        return outcome

    with contextlib.suppress(FlodlError):  # it comes to another roll call, if it lives
        while not (request := await pair.hear(Request)).is_done:
            if request.offset is None:
                pin.contents = pin.contents or transfer.Contents.of(pin.snapshot)
                await transfer.send(timed, pair.donor, pin.contents, pin.snapshot.arrays)
                continue
            await pair.tell(stock := pin.stock)  # only now, since the log grows while it waits
            offset = pin.log_start + request.offset
            for nbytes in transfer.piece_sizes(stock.log_bytes - request.offset):
                data, offset = pin.spool.read(offset, nbytes), offset + nbytes
                await timed(a.RunRound("broadcast", [data], root=pair.donor))
        pin.bytes_per_s.pop(newcomer, None)
    await pair.close()
