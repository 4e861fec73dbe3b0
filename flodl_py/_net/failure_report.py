"""Tells the controller, for its status, with what a rank has failed."""

import atexit
import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol.control_messages import RankFailed, Receipt
from flodl_py.errors import FlodlError

_LONGEST_LINE = 255


def report_failure(relay: Address, salt: Salt, rank: int, line: str, age_s: float) -> None:
    """It waits little and raises nothing, since the rank's own output has the same and more."""
    usual = Deadlines.from_environment()
    brief_s = usual.redial_s
    deadlines = replace(usual, connect_s=0, handshake_s=brief_s, patience_s=brief_s)
    text = line[:_LONGEST_LINE].encode(errors="replace").decode()
    with contextlib.suppress(FlodlError), ControlClient(relay, salt, deadlines) as control:
        control.ask(RankFailed(rank, text, age_s), Receipt)


def report_uncaught_error(relay: Address, salt: Salt, rank: Callable[[], int]) -> None:
    """If one ends this process. A generator that the script's loop drops is never told why."""
    atexit.unregister(_at_exit)  # of an earlier training
    earlier = getattr(sys, "last_value", None)
    atexit.register(_at_exit, relay, salt, rank, os.getpid(), time.monotonic(), earlier)


def _at_exit(
    relay: Address, salt: Salt, rank: Callable[[], int], pid: int, began: float, earlier: object
) -> None:
    error = getattr(sys, "last_value", None)  # which Python sets as it prints the traceback
    if isinstance(error, Exception) and error is not earlier and os.getpid() == pid:
        lines = "".join(traceback.format_exception_only(error)).splitlines()
        line = next(line for line in lines if not line.startswith(" "))  # past a SyntaxError's code
        report_failure(relay, salt, rank(), line, time.monotonic() - began)
