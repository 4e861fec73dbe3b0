"""Keeps a standby's state folder level with the controller's."""

import contextlib
from functools import partial

from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._net.checkpoint_transfer import deposit, fetch
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol import messages as m
from flodl_py._protocol.histories import History
from flodl_py.errors import ConfigError


def held_in(store: CheckpointStore) -> dict[str, History]:
    held = {}
    for run in store.names():
        with contextlib.suppress(ConfigError):  # `sync_run` says what is wrong with it
            if newest := store.newest(run):
                held[run] = newest.manifest.history
    return held


def sync_run(client: ControlClient, store: CheckpointStore, run: str) -> str:
    """Copies the run's newest checkpoint to the side that has less work. It blocks.

    Returns the path if that side was this one. It may raise OSError as well as FlodlError.
    """
    found, ours = client.ask(m.Inquire(run), m.CheckpointInfo), store.newest(run)
    theirs = found.manifest
    if not found.keeps_checkpoints or theirs == (ours and ours.manifest):
        return ""
    if theirs and theirs.finished and ours and ours.manifest.finished:
        return ""  # neither may displace the other
    if ours and (theirs is None or ours.manifest.history.outranks(theirs.history)):
        deposit(client, ours.manifest, ours.pieces)
        return ""
    assert theirs
    return str(store.take_in(theirs, partial(fetch, client, theirs)))
