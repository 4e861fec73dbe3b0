"""Warns, once each, of ways in which the ranks differ that would silently change the model."""

from collections import Counter
from collections.abc import Mapping

from flodl_py._base.text import name_ranks
from flodl_py._localsgd import actions as a
from flodl_py._localsgd.buffers import BufferChange
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.report import WindowReport

_NAMED_TENSORS = 8


class Differences:
    def __init__(self, local: LocalState) -> None:
        self._local = local
        self._told: set[str] = set()
        self._leader: int | None = None  # one that says it will go is replaced at once

    async def compare(self, reports: Mapping[int, WindowReport], *, was_exact: bool) -> None:
        local = self._local
        if self._leader not in (None, *(local.last_round.members if local.last_round else ())):
            await self._warn(
                "the leader is gone, and the other ranks train on",
                fix="None, if it died. If its script stops early, call run.stop() to end them all.",
            )
        self._leader = local.replicated.leader
        if notice := local.replicated.ledger.notice:
            await self._warn_if_leader(notice)
        if len(set((epochs := {r: each.epochs for r, each in reports.items()}).values())) > 1:
            await self._warn_if_leader(
                "the ranks ask for different numbers of epochs, so some leave before the end",
                epochs=str(epochs),
            )
        digests = {r: each.data for r, each in reports.items() if each.samples and each.data}
        if odd := [rank for rank in digests if digests[rank] != digests[min(digests)]]:
            await self._warn_if_leader(
                "the ranks' data differ, so samples are repeated or missed, and one rank may train "
                "on what another holds out",
                odd=name_ranks(odd),
                fix="Seed any random_split, and change the dataset or sampler alike on all ranks.",
            )
        gpus = Counter(each.gpu for each in reports.values() if each.gpu)
        if sharing := [rank for rank, each in reports.items() if gpus[each.gpu] > 1]:
            await self._warn_if_leader(
                "ranks share a GPU, so they only take turns on it",
                sharing=name_ranks(sharing),
                fix='Start one rank for each GPU, and put the model on "cuda" or cuda:LOCAL_RANK.',
            )
        firsts = [each.first_input for each in reports.values() if each.first_input]
        if len(set(firsts)) < len(firsts):
            await self._warn_if_leader(
                "two ranks gave the model the same first batch, so they may repeat all samples",
                fix="Add run.rank to the seed of your own generator, or read by the step's number.",
            )
        if sum(each.leads == "milestone" for each in reports.values()) > 1:
            await self._warn_if_leader(
                "two ranks changed the rate or froze weights at their own steps in one window, and "
                "only one's change is kept",
                fix='Set them from the number of every step, give scheduler_period, or use "auto".',
            )
        batches = max(each.batches for each in reports.values())
        rates = {r: x.rates for r, x in reports.items() if x.rates and x.batches == batches}
        if was_exact and len(set(rates.values())) > 1:
            await self._warn_if_leader(
                "the ranks' learning rates differ, so the result is not one process's; "
                "set the rate from what all ranks see alike, and not from a slice's loss",
                rates=str(rates),
            )

    async def note_counters(self, buffers: BufferChange, batches: int) -> None:
        """Before the outer step of a window that several ranks have trained."""
        for name, growth in buffers.counts():
            # A count of steps is right where every rank takes them all.
            least = batches + bool(self._local.share)
            if batches and growth >= least:
                await self._warn_if_leader(
                    "a buffer that counts takes the ranks' largest value, and not their sum",
                    buffer=name,
                    fix="For a total, work it out from the epoch or the step.",
                )

    async def note_unused_loader(self) -> None:
        if len(self._local.replicated.ledger.workers) > 1:
            await self._warn(
                "the script trained an epoch without run.loader, so each rank takes all samples",
                fix="Keep one loader, and change its dataset, sampler or batch size in place.",
            )

    async def note_tensors(self) -> None:
        """At an epoch's end, by which all scripts should have made the same changes."""
        if names := await a.FindOddTensors():
            await self._warn(
                "another rank's script has added, resized or removed tensors, but not this one's",
                tensors=", ".join(names[:_NAMED_TENSORS]),
                fix="Make the change before join(), or whenever it is missing: a rank that rests, "
                "joins late or resumes does not run every epoch.",
            )

    async def _warn(self, event: str, **fields: str) -> None:
        if event not in self._told:
            self._told.add(event)
            await a.Log("warning", event, fields)

    async def _warn_if_leader(self, event: str, **fields: str) -> None:
        if self._local.is_leader:
            await self._warn(event, **fields)
        self._told.add(event)
