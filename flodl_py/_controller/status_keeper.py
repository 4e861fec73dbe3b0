"""The status of one controller: it is told what happens, stores that, and sums up each run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from flodl_py._base.logs import get_logger
from flodl_py._controller.ending import ending_of
from flodl_py._controller.history import History, load_history, store_history
from flodl_py._controller.journal import Journal
from flodl_py._controller.machine import Controller
from flodl_py._controller.status_report import build_overview
from flodl_py._protocol.overview import Ending, Overview, time_in_words
from flodl_py._protocol.records import Manifest, RoundSummary
from flodl_py.errors import ConfigError

_TICK_S = 0.5
_STORE_EVERY_S = 2.0  # unless there has been an event
_LAST_WORDS_S = 3.0  # for which a rank that has left may still turn out to have failed
_NAMED_RANKS = 16


class StatusKeeper:
    def __init__(self, machine: Controller, state: Path | None, inherited: History | None) -> None:
        """Before the machine's first actions are carried out, which must go to `log`.

        A standby has `inherited` the history of the controller before it.
        """
        self._machine = machine
        self._state = state
        history, refusal = History(), ""
        try:
            history = load_history(state) if state else history
        except ConfigError as error:  # no reason to keep a run from going on
            refusal = str(error)
        if inherited:
            history = inherited
            if not machine.has_run and history.run and history.run.ended_at is None:
                history.run = None  # it has ended since the copy, in a way that nobody here knows
        self._journal = journal = Journal(history)
        self.log = get_logger("controller", journal.add_event)
        if refusal:
            self.log.warning("cannot read the history", why=refusal)
        if not machine.has_run:
            journal.end_run(is_orphaned=True)
        self._stores_in = None if refusal else state
        self._stored = self._mark()
        self._cannot_store = False
        self._summed_up = self._ending()

    def overview(self) -> Overview:
        now = asyncio.get_running_loop().time()
        return build_overview(self._machine, self._journal, now, self._ending())

    def history_for_a_standby(self) -> bytes:
        """With only the last training, since standbys ask often."""
        history = self._journal.history
        last = dict(list(history.trainings.items())[-1:])
        return msgspec.json.encode(msgspec.structs.replace(history, trainings=last))

    def add_round(self, done: RoundSummary) -> None:
        trains = any(member.trains for member in self._machine.roster.members.values())
        for rank in self._journal.add_round(done, trains=trains):
            why = self._journal.recent.by_rank[rank].progress.why_rejected
            self.log.warning("window rejected", rank=rank, why=why)

    def note_finish(self, lineage: str) -> None:
        self._journal.note_finish(lineage)

    def note_newest(self, manifest: Manifest) -> None:
        self._journal.note_newest(manifest)

    def note_failure(self, rank: int, line: str, age_s: float) -> None:
        if self._journal.note_failure(rank, line, age_s):
            self.log.error("rank raised an error", rank=rank, why=line)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        stop = asyncio.Event()
        task = asyncio.create_task(self._keep(stop))
        try:
            yield
        finally:
            stop.set()
            await task

    async def _keep(self, stop: asyncio.Event) -> None:
        now, is_last = asyncio.get_running_loop().time, False
        stored_at = now()
        while not is_last:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _TICK_S)
            is_last = stop.is_set()
            self._sum_up(waits=not is_last)
            is_due = is_last or now() - stored_at >= _STORE_EVERY_S
            if (mark := self._mark()) != self._stored and (is_due or mark[0] != self._stored[0]):
                await self._store()
                self._stored, stored_at = mark, now()

    def _mark(self) -> tuple[int, int]:
        totals = self._journal.totals
        return sum(totals.events.values()), totals.rounds

    async def _store(self) -> None:
        if not self._stores_in:
            return
        frozen = msgspec.Raw(msgspec.json.encode(self._journal.history))
        try:
            await asyncio.to_thread(store_history, self._stores_in, frozen)
        except OSError as error:
            if not self._cannot_store:
                self.log.warning("cannot store the history", why=error.strerror)
            self._cannot_store = True
        else:
            self._cannot_store = False

    def _ending(self) -> Ending | None:
        run = self._journal.history.run
        return ending_of(run, self._journal.training, self._state) if run else None

    def _sum_up(self, *, waits: bool) -> None:
        """In the log, once a training has ended, and again if it then turns out to have failed."""
        run, training, told = self._journal.history.run, self._journal.training, self._summed_up
        if not (run and run.trains and (ending := self._ending())):
            return
        may_change = ending.kind != "finished" and self._journal.clock() - ending.at < _LAST_WORDS_S
        if (waits and may_change) or (told and (told.at, told.kind) == (ending.at, ending.kind)):
            return
        self._summed_up, fields = ending, {"why": ending.why}
        if training:
            ranks = [view for view in ending.ranks if view.samples][:_NAMED_RANKS]
            fields |= {
                "run": training.name,
                "took": time_in_words(training.elapsed_s),
                "samples": f"{sum(view.samples or 0 for view in ending.ranks):,}",
                "ranks": "; ".join(f"rank {r.rank} on {r.host}: {r.samples:,}" for r in ranks),
                "export": ending.export or "",
            }
        write = self.log.error if ending.kind == "failed" else self.log.info
        write(f"run {ending.kind}", **{key: text for key, text in fields.items() if text})
