"""What a simulated rank's driver does about checkpoints."""

import msgspec
from msgspec.structs import replace

from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd.lazy_array import whole
from flodl_py._localsgd.snapshot import MODEL, OPTIMIZER
from flodl_py.errors import ConfigError, ConnectionLostError
from tests.simulation.daemons import DEADLINES, HOST_LATENCY_S
from tests.simulation.training.store import Checkpoint
from tests.simulation.training.tasks import sleep


class Checkpoints:
    def __init__(self, rank):
        self._rank, self._world, self._local = rank, rank.world, rank.local
        self._was_cut_off = False

    async def perform(self, action):
        match action:
            case c.Encode(snapshot):
                return self._encode(snapshot)
            case c.WriteLocally(manifest, snapshot):
                return await self._write_locally(Checkpoint(manifest, *self._encode(snapshot)))
            case c.FindRescue() | c.TellOfRescue():
                return None
        return await self._ask_the_controller(action)

    def on_signal(self):
        """As `StopGrace` does, it gives up on a controller that has gone."""
        if self._is_cut_off():
            self._world.reach("hung up after SIGTERM")
            self._rank.hang_up()
        self._rank.later(DEADLINES.grace_s, self.on_signal)

    def _is_cut_off(self):
        world, host = self._world, self._rank.slot.host
        is_down = any(not each.alive or each.frozen for each in (host.relay, world.controller))
        return is_down or any(route.up_at > world.clock.now for route in host.routes)

    def _encode(self, snapshot):
        if self._rank.slot.lacks_memory:
            self._rank.has_failed_to_save = True
            raise MemoryError
        header = replace(snapshot.header, replicated=snapshot.header.replicated.at_rest())
        arrays = {name: whole(array).copy() for name, array in snapshot.arrays.items()}
        self._world.checks.check_checkpoint(self._rank, arrays[MODEL + "tally"], header.replicated)
        arrays[OPTIMIZER][1] = False  # stale or not, it is the best that a resumed run has
        return msgspec.json.encode(header), arrays

    async def _write_locally(self, checkpoint):
        await sleep(self._rank, 0.05)
        if self._rank.slot.disk_is_full:
            self._rank.has_failed_to_save = True
            raise ConfigError("No space left on device")
        self._world.rescued.append(checkpoint)
        if self._local.replicated.saver != self._local.rank and self._local.is_current:
            self._world.reach("another rank saved")
        return c.Rescue("folder", "command")

    async def _ask_the_controller(self, action):
        world = self._world
        if isinstance(action, c.FindCheckpoint) and not self._local.is_fresh:
            world.on_moment("a last save", self._rank)
        await sleep(self._rank, 0.3 if isinstance(action, c.Upload) else 4 * HOST_LATENCY_S)
        if self._is_cut_off():
            self._was_cut_off = True
            raise ConnectionLostError("The relay cannot reach the controller.")
        match action:
            case c.FindCheckpoint(lineage):
                return world.store.find(lineage)
            case c.Download():
                return world.store.newest.open(), "state"
            case c.Upload(manifest, files):
                world.store.take(Checkpoint(manifest, *files))
                is_last = self._local.drain or manifest.finished or self._rank.script_is_over
                why = (
                    "after a wait"
                    if self._was_cut_off and is_last
                    else "at once"
                    if is_last
                    else "periodic"
                )
                if not is_last:
                    world.on_moment("a periodic save", self._rank)
                return world.reach("stored", why)
            case c.MarkFinished(lineage):
                return world.store.finished.add(lineage)
        raise AssertionError(f"no driver performs {action}")
