"""Keeps a standby's state folder level with the controller's."""

import contextlib
from functools import partial

from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._net.checkpoint_transfer import deposit, fetch
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol import control_messages as c
from flodl_py._protocol.histories import History
from flodl_py._protocol.records import Manifest
from flodl_py.errors import ConfigError


def held_in(store: CheckpointStore) -> dict[str, History]:
    held = {}
    for run in store.names():
        with contextlib.suppress(ConfigError):  # `sync_run` says what is wrong with it
            if newest := store.newest(run):
                held[run] = newest.manifest.history
    return held


def sync_run(client: ControlClient, store: CheckpointStore, run: str) -> str:
    """Gives each side what it lacks of the run's latest. It blocks.

    Returns the path of its newest here if any came. It may raise OSError as well as FlodlError.
    """
    found, ours = client.ask(c.Inquire(run), c.CheckpointInfo), store.newest(run)
    if not found.keeps_checkpoints:
        return ""
    theirs = found.manifest
    if ours and (theirs is None or _displaces(ours.manifest, theirs)):
        deposit(client, ours.manifest, ours.pieces)
        return ""
    path = _copy(client, store, theirs)
    if found.displaced:  # as that of a training that is under way may be
        later = client.ask(c.Inquire(f"{run}:{found.displaced}"), c.CheckpointInfo)
        path = _copy(client, store, later.manifest) or path
    return path


def _displaces(one: Manifest, other: Manifest) -> bool:
    return not other.finished and one.history.outranks(other.history)


def _copy(client: ControlClient, store: CheckpointStore, manifest: Manifest | None) -> str:
    if manifest is None or store.holds(manifest):
        return ""
    return str(store.take_in(manifest, partial(fetch, client, manifest)))
