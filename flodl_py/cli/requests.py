"""The commands that ask something of a running controller."""

from dataclasses import replace

from flodl_py.client.visits import Visit
from flodl_py.wire import messages as m
from flodl_py.wire.address import Address
from flodl_py.wire.deadlines import Deadlines
from flodl_py.wire.handshake import Service
from flodl_py.wire.salt import require_salt


def _visit(controller: Address) -> Visit:
    deadlines = Deadlines.from_environment()
    impatient = replace(deadlines, connect_s=deadlines.silence_s)  # someone waits at a terminal
    return Visit(controller, require_salt(), impatient, Service.CONTROLLER)


def ask_for_checkpoint(controller: Address) -> str:
    with _visit(controller) as visit:
        return visit.ask(m.AskCheckpoint(), m.Receipt).path
