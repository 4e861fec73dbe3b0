"""When and where the state is saved: now and then, and before the last ranks that hold it go."""

from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd.connection import UNREACHABLE, run_round
from flodl_py._localsgd.local_state import Drain, LocalState, Saving
from flodl_py._localsgd.procedure import T
from flodl_py._protocol.records import Manifest
from flodl_py.errors import FlodlError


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

    async def note_window(self) -> None:
        """As a window closes. If an upload is under way, its call for a checkpoint may be stale."""
        if self._upload and await a.Poll(self._upload):
            self._upload = None
        self._was_uploading = self._upload is not None

    async def save_in_background(self) -> None:
        if not self._was_uploading and (checkpoint := await self._make()):
            self._upload = await a.Spawn(_upload(*checkpoint))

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

        async def offer() -> Saving | None:
            """None if the controller does not take it."""
            nonlocal made
            if state.finished:
                await c.MarkFinished(state.lineage)
            found = await c.FindCheckpoint(state.lineage)
            if not found.keeps_checkpoints:
                return None if script_ends else Saving.NEEDLESS
            if not (found.manifest and found.manifest.outranks(self._manifest())):
                if not (made := made or await self._make()):
                    return Saving.FAILED
                await c.Upload(*made)
            return Saving.ON_DISK

        await a.ScrubOptimizer()
        try:
            result = await (persistently(local, offer) if insists else offer())
        except Exception as error:
            await _log_failure("cannot store the checkpoint", error)
            result = None
        local.saving = result or await self._write_locally(made or await self._make())

    async def _write_locally(self, checkpoint: tuple[Manifest, c.Files] | None) -> Saving:
        if checkpoint is None:
            return Saving.FAILED
        try:
            folder = await c.WriteLocally(*checkpoint)
        except Exception as error:
            await _log_failure("cannot save the state on this rank's own disk", error)
            return Saving.FAILED
        ledger, is_finished = self._local.replicated.ledger, checkpoint[0].finished
        advice = "Give it to `flodl export`" + ("." if is_finished else ", or to --state to go on.")
        fields = {"folder": folder, "epoch": ledger.epoch, "samples": ledger.done, "advice": advice}
        await a.Log("warning", "saved the state on this rank's own disk", fields)
        return Saving.ON_DISK

    def _manifest(self) -> Manifest:
        state = self._local.replicated
        return Manifest(self._local.spec.run, state.lineage, state.windows, state.finished, {})

    async def _make(self) -> tuple[Manifest, c.Files] | None:
        try:
            local, snapshot = self._local, await a.Pack(with_optimizer=True)
            spec = snapshot.header.spec
            spec = replace(spec, options=spec.options | local.launch.length)
            snapshot.header = replace(snapshot.header, spec=spec)
            return self._manifest(), await c.Encode(snapshot)
        except Exception as error:
            await a.Log("error", "cannot make a checkpoint", {"why": repr(error)})
            return None


async def _upload(manifest: Manifest, files: c.Files) -> None:
    try:
        await c.Upload(manifest, files)
    except Exception as error:
        await _log_failure("cannot store the checkpoint", error)


def _log_failure(event: str, error: Exception) -> a.Log:
    return a.Log("error", event, {"why": str(error) or repr(error)})
