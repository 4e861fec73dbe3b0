"""The commands that ask something of a running controller."""

import sys
import threading
from dataclasses import replace
from functools import partial

from flodl_py.client.visits import Visit
from flodl_py.wire import messages as m
from flodl_py.wire.address import Address
from flodl_py.wire.deadlines import Deadlines
from flodl_py.wire.handshake import Service
from flodl_py.wire.salt import require_salt

_NOTICE_S = 8.0


def _visit(controller: Address) -> Visit:
    deadlines = Deadlines.from_environment()
    impatient = replace(deadlines, connect_s=deadlines.silence_s)  # someone waits at a terminal
    return Visit(controller, require_salt(), impatient, Service.CONTROLLER)


def ask_for_checkpoint(controller: Address) -> str:
    text = "Waiting for the training's next window. A run that did not call join() has none."
    notice = threading.Timer(_NOTICE_S, partial(print, text, file=sys.stderr))
    notice.start()
    try:
        with _visit(controller) as visit:
            return visit.ask(m.AskCheckpoint(), m.Receipt).path
    finally:
        notice.cancel()
