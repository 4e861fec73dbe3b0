"""The ranks of a host elect one to start their keeper: whichever binds its name first.

The name is in the abstract namespace of Unix sockets, so it is free again as the keeper dies, and
no file is left behind.
"""

import contextlib
import errno
import hmac
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import Salt
from flodl_py._rendezvous.daemon_handle import Lifeline, read_notice
from flodl_py._rendezvous.daemon_spec import Plan, is_same_user
from flodl_py.errors import ConfigError, ConnectionLostError, DeadlineError

_RETRY_S = 0.01


def keeper_name(plan: Plan, salt: Salt) -> str:
    """Every user can list these names, so the salt is only the key of a digest."""
    text = f"flodl keeper {os.geteuid()} {plan.lead is not None} {plan.label}"
    return "\0flodl-" + hmac.digest(salt.secret, text.encode(errors="replace"), "sha256")[:16].hex()


def find_or_start_keeper(plan: Plan, salt: Salt) -> Lifeline:
    """Returns once its daemons are up, or raises what stopped them."""
    name, patience_s = keeper_name(plan, salt), Deadlines.from_environment().patience_s
    give_up = time.monotonic() + patience_s
    while time.monotonic() < give_up:
        with contextlib.suppress(TimeoutError):
            if lifeline := _try_once(name, plan, salt, patience_s):
                return lifeline
        time.sleep(_RETRY_S)
    raise DeadlineError(
        f"The process that holds this host's relay did not answer within {patience_s:g} s. Check "
        "that it is not stopped, or raise FLODL_NET_TIMEOUT_SCALE."
    )


def _try_once(name: str, plan: Plan, salt: Salt, patience_s: float) -> Lifeline | None:
    """None if another rank's keeper is about to listen, or has just ended."""
    with contextlib.ExitStack() as on_error:
        sock = on_error.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        sock.settimeout(patience_s)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door:
            elected = _claim(door, name)
            try:
                sock.connect(name)  # before the keeper starts, so that it always has a rank
            except (ConnectionError, BlockingIOError):
                return None
            if elected:
                _start(door, plan, salt)
        if not is_same_user(sock):
            raise ConfigError(
                "Another user's process holds the name of this host's relay. Choose another salt, "
                "or start `flodl relay` and set FLODL_RELAY."
            )
        notice = read_notice(sock)
        if notice.failure:
            raise notice.failure.error()
        if notice.ready:
            sock.settimeout(None)
            on_error.pop_all()
            return Lifeline(sock, notice.ready)
    if elected:
        raise ConnectionLostError("This host's relay ended as it started. See the log above.")
    return None


def _claim(door: socket.socket, name: str) -> bool:
    try:
        door.bind(name)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return False
        raise
    door.listen(socket.SOMAXCONN)
    return True


def _start(door: socket.socket, plan: Plan, salt: Salt) -> None:
    arguments = [str(door.fileno()), msgspec.json.encode(plan).decode()]
    try:
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "flodl_py._daemon.host_daemon", *arguments],
            env=_environment(plan, salt),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[door.fileno()],
            start_new_session=True,  # a signal to this rank's group must not end the others' relay
        )
    except OSError as error:
        raise ConfigError(
            f"Cannot start this host's relay with {sys.executable!r}: {error.strerror}. Start "
            "`flodl relay` and set FLODL_RELAY."
        ) from None
    threading.Thread(target=keeper.wait, name="flodl keeper", daemon=True).start()


def _environment(plan: Plan, salt: Salt) -> dict[str, str]:
    # The script may have found this package through a path of its own.
    paths = [*sys.path, str(Path(__file__).parents[2])]
    watched = plan.lead and plan.lead.extras.status  # and the log says at which address
    return {"FLODL_LOG_LEVEL": "info" if watched else "warning", **os.environ} | {
        "FLODL_SALT": salt.secret.hex(),
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(path for path in paths if path and isinstance(path, str)),
    }
