"""The commands that ask something of a running controller."""

import asyncio
import sys
import threading
from dataclasses import replace
from functools import partial
from typing import TypeVar

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import get_logger
from flodl_py._base.text import counted
from flodl_py._net.address import Address
from flodl_py._net.control_client import ControlClient
from flodl_py._net.dialing import Dialer
from flodl_py._net.locating import find_controller, known_standbys
from flodl_py._protocol import control_messages as c
from flodl_py._protocol import messages as m
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.overview import Overview
from flodl_py._rendezvous.stored_salts import salt_for
from flodl_py.errors import FlodlError

_Answer = TypeVar("_Answer", bound=m.Message)

_NOTICE_S = 8.0
_ON_A_RANK = "If they were training, a rank's log says where it has saved the model."


def _ask(controller: Address, request: c.Request, kind: type[_Answer], if_slow: str) -> _Answer:
    deadlines = Deadlines.from_environment()
    impatient = replace(deadlines, connect_s=deadlines.silence_s)  # someone waits at a terminal
    notice = threading.Timer(_NOTICE_S, partial(print, if_slow, file=sys.stderr))
    salt = salt_for(controller)
    if standbys := known_standbys(controller):
        dialer = Dialer(salt, deadlines, get_logger("command"))
        controller = asyncio.run(find_controller(controller, standbys, dialer))
    with ControlClient(controller, salt, impatient, Service.CONTROLLER) as control:
        notice.start()
        try:
            return control.ask(request, kind)
        finally:
            notice.cancel()


def ask_for_status(controller: Address) -> Overview:
    return _ask(controller, c.AskStatus(), c.Status, "Waiting for the controller.").overview


def ask_for_code(controller: Address) -> str:
    return _ask(controller, c.AskInvitation(), c.Invited, "Waiting for the controller.").code


def ask_for_checkpoint(controller: Address) -> str:
    text = "Waiting for the training's next window. A run that did not call join() has none."
    return _ask(controller, c.AskCheckpoint(), c.Receipt, text).path


def ask_to_drain(controller: Address, host: str | None) -> str:
    """With no `host`, all of them. Returns what to tell the user."""
    text = "Waiting for the ranks to finish their window. They still leave if you interrupt this."
    done = _ask(controller, c.AskDrain(host), c.Drained, text)
    sentences = [_what_became_of_the_run(done)] if done.count else []
    if done.turned_away:
        sentences.append(
            f"{counted(done.turned_away, 'rank')} that had not joined will not be let in."
        )
    nobody = "No rank is running." if host is None else f"No rank is running on {host!r}."
    return " ".join(sentences) or nobody


def _what_became_of_the_run(done: c.Drained) -> str:
    left = f"{counted(done.count, 'rank')} left"
    if done.remaining:
        return f"{left}. The run goes on with {counted(done.remaining, 'rank')}."
    if done.failure:
        raise FlodlError(
            f"{left}, and the controller stored no checkpoint. {done.failure} Unless a rank's log "
            "names a folder on its own disk, their last windows are lost."
        )
    if done.finished:
        return f"{left}, and the training has finished. Its checkpoint is {done.checkpoint}."
    if done.checkpoint:
        return f"{left}, and the run has stopped. The same command resumes from {done.checkpoint}."
    if done.rescue:
        return f"{left}, and the run has stopped. {done.rescue}"
    why = "" if done.keeps_checkpoints else ", since the controller has no --state"
    return f"{left}, and the run has stopped. No new checkpoint was stored{why}. {_ON_A_RANK}"
