"""When and where the state is saved: now and then, and before the last ranks that hold it go."""

import contextlib
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd.connection import UNREACHABLE, run_round
from flodl_py._localsgd.local_state import Drain, LocalState, Saving
from flodl_py._localsgd.procedure import T
from flodl_py._localsgd.snapshot import TrainingSnapshot
from flodl_py._protocol.records import Manifest
from flodl_py.errors import FlodlError

_PAUSE_PER_COST = 30  # so that checkpoints which fail take about 3% of the time


async def persistently(local: LocalState, request: Callable[[], Awaitable[T]]) -> T:
    """Waits for a controller that is away, unless the process may be about to be killed."""
    give_up_at = local.now + local.deadlines.patience_s
    while True:
        try:
            return await request()
        except UNREACHABLE:
            if local.now >= give_up_at or local.drain is Drain.SIGNAL:
                raise
        await a.Sleep(local.deadlines.heartbeat_s)


class Saver:
    """Any failure to save is logged and never raised: the weights are still in this process."""

    def __init__(self, local: LocalState) -> None:
        self._local = local
        self._upload: a.Task | None = None
        self._was_uploading = False
        self._retry_at = float("-inf")

    async def note_window(self) -> None:
        """As a window closes. If an upload is under way, its call for a checkpoint may be stale."""
        if self._upload and await a.Poll(self._upload):
            self._upload = None
        self._was_uploading = self._upload is not None

    async def save_in_background(self) -> None:
        local, began = self._local, self._local.now
        if self._was_uploading or began < self._retry_at:
            return
        if checkpoint := await self._make():
            self._upload = await a.Spawn(_upload(*checkpoint))
        else:  # and the controller goes on asking at every window
            pause_s = max(local.deadlines.late_notice_s, _PAUSE_PER_COST * (local.now - began))
            self._retry_at = local.now + pause_s

    async def wait(self) -> None:
        if self._upload:
            await a.Wait(self._upload)

    async def save_together(self, *, script_ends: bool) -> None:
        """For the ranks of a last window. They try in turn, and none goes before it is saved."""
        local, turn = self._local, self._local.replicated.saver
        while True:
            if turn == local.rank:
                await self.save_last(script_ends=script_ends)
            if local.last_round is None or len(local.last_round.members) == 1:
                break
            try:
                note = msgspec.msgpack.encode(local.saving)
                told = await run_round(local, a.RunRound("barrier", note=note))
            except FlodlError:  # so it cannot count on the others
                break
            results = {r: msgspec.msgpack.decode(n, type=Saving) for r, n in told.notes.items()}
            untried = [rank for rank, result in results.items() if result is Saving.UNTRIED]
            if max(results.values()) > Saving.FAILED or not untried:
                local.saving = max(results.values())
                return
            turn = min(untried)
        if local.saving is Saving.UNTRIED:
            await self.save_last(script_ends=script_ends)

    async def save_last(self, *, script_ends: bool, insists: bool = True) -> None:
        """With the controller, or else on this rank's own disk. `local.saving` says how it went.

        If the `script_ends` here, it gets no chance to save the model itself.
        """
        await self.wait()
        local, state, made = self._local, self._local.replicated, None
        keeps_none = False

        async def offer() -> Saving | None:
            """None if the controller does not take it."""
            nonlocal made, keeps_none
            if state.finished:
                await c.MarkFinished(state.lineage)
            found = await c.FindCheckpoint(state.lineage)
            if keeps_none := not found.keeps_checkpoints:
                return None if script_ends else Saving.NEEDLESS
            if found.manifest and found.manifest.history.supersedes(manifest_of(local).history):
                return Saving.ON_DISK
            while made := made or await self._make():
                with contextlib.suppress(c.BaseWantedError):
                    await c.Upload(*made)
                    return Saving.ON_DISK
                made = None
            return None

        await a.ScrubOptimizer()
        try:
            result = await (persistently(local, offer) if insists else offer())
        except Exception as error:
            await _log_failure("cannot store the checkpoint", error)
            result = None
        made = None  # whose room on the disk may be needed
        if result is None and (rescue := await save_on_own_disk(local)):
            result = Saving.ON_DISK
            if keeps_none:
                with contextlib.suppress(FlodlError):
                    await c.TellOfRescue(
                        f"The controller has no --state, so rank {local.rank} has saved the "
                        f"training on its own disk. On its host, run: {rescue.command}"
                    )
        local.saving = result or Saving.FAILED

    async def _make(self) -> tuple[Manifest, c.Files] | None:
        try:
            with contextlib.suppress(c.BaseWantedError):
                return manifest_of(self._local), await c.Encode(await _pack(self._local))
            return manifest_of(self._local), await c.Encode(await _pack(self._local))
        except Exception as error:
            await _log_failure("cannot make a checkpoint", error)
            return None


def manifest_of(local: LocalState) -> Manifest:
    state, ledger = local.replicated, local.replicated.ledger
    epoch = (
        None if state.steps else ledger.epoch + (ledger.done / ledger.size if ledger.size else 0)
    )
    place = state.lineage, state.windows, state.finished
    return Manifest(local.spec.run, *place, {}, ledger.samples, state.branches, epoch)


async def save_on_own_disk(local: LocalState) -> c.Rescue | None:
    state, ledger = local.replicated, local.replicated.ledger
    if local.lacks_optimizer and not state.finished:  # of ranks that share a disk, the first writes
        await a.Sleep(local.deadlines.heartbeat_s)
    try:
        digest = state.digest(await a.ReadDigest())
        rescue = await c.WriteLocally(manifest_of(local), await _pack(local), digest)
    except Exception as error:
        await _log_failure("cannot save the state on this rank's own disk", error)
        return None
    fields = {"folder": rescue.folder, "epoch": ledger.epoch, "samples": ledger.done}
    event = "saved the state on this rank's own disk"
    await a.Log("warning", event, fields | {"command": rescue.command})
    return rescue


async def _pack(local: LocalState) -> TrainingSnapshot:
    snapshot = await a.Pack(with_optimizer=True)
    spec = snapshot.header.spec
    spec = replace(spec, options=spec.options | local.launch.length)
    snapshot.header = replace(snapshot.header, spec=spec)
    return snapshot


async def _upload(manifest: Manifest, files: c.Files) -> None:
    try:
        await c.Upload(manifest, files)
    except c.BaseWantedError:
        pass  # the controller asks again at once
    except Exception as error:
        await _log_failure("cannot store the checkpoint", error)


def _log_failure(event: str, error: Exception) -> a.Log:
    return a.Log("error", event, {"why": str(error) or repr(error)})
