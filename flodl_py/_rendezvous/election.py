"""The ranks of a host elect one to start their host daemon: whichever binds its name first."""

import contextlib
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
from flodl_py._rendezvous.daemon_handle import DaemonHandle, read_notice
from flodl_py._rendezvous.daemon_socket import claim, is_same_user, socket_address
from flodl_py._rendezvous.daemon_spec import HostDaemonSpec
from flodl_py.errors import ConfigError, ConnectionLostError, DeadlineError

_RETRY_S = 0.01


def daemon_name(spec: HostDaemonSpec, salt: Salt) -> str:
    """Every user can list these names, so the salt is only the key of a digest."""
    text = f"flodl daemon {os.geteuid()} {spec.lead is not None} {spec.label}"
    return socket_address(
        hmac.digest(salt.secret, text.encode(errors="replace"), "sha256")[:16].hex()
    )


def find_or_start_daemon(spec: HostDaemonSpec, salt: Salt) -> DaemonHandle:
    """Returns once its daemons are up, or raises what stopped them."""
    name, patience_s = daemon_name(spec, salt), Deadlines.from_environment().patience_s
    give_up = time.monotonic() + patience_s
    while time.monotonic() < give_up:
        with contextlib.suppress(TimeoutError):
            if handle := _try_once(name, spec, salt, patience_s):
                return handle
        time.sleep(_RETRY_S)
    raise DeadlineError(
        f"The process that holds this host's relay did not answer within {patience_s:g} s. Check "
        "that it is not stopped, or raise FLODL_NET_TIMEOUT_SCALE."
    )


def _try_once(
    name: str, spec: HostDaemonSpec, salt: Salt, patience_s: float
) -> DaemonHandle | None:
    """None if another rank's daemon is about to listen, or has just ended."""
    with contextlib.ExitStack() as on_error:
        sock = on_error.enter_context(socket.socket(socket.AF_UNIX))
        sock.settimeout(patience_s)
        with socket.socket(socket.AF_UNIX) as listener:
            elected = claim(listener, name)
            try:
                sock.connect(name)  # before the host daemon starts, so that it always has a rank
            except (ConnectionError, BlockingIOError):
                return None
            if elected:
                _start(listener, spec, salt)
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
            return DaemonHandle(sock, notice.ready)
    if elected:
        raise ConnectionLostError("This host's relay ended as it started. See the log above.")
    return None


def _start(listener: socket.socket, spec: HostDaemonSpec, salt: Salt) -> None:
    arguments = [str(listener.fileno()), msgspec.json.encode(spec).decode()]
    try:
        daemon = subprocess.Popen(
            [sys.executable, "-P", "-m", "flodl_py._daemon.host_daemon", *arguments],
            env=_environment(spec, salt),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # a signal to this rank's group must not end the others' relay
        )
    except OSError as error:
        raise ConfigError(
            f"Cannot start this host's relay with {sys.executable!r}: {error.strerror}. Start "
            "`flodl relay` and set FLODL_RELAY."
        ) from None
    threading.Thread(target=daemon.wait, name="flodl host daemon", daemon=True).start()


def _environment(spec: HostDaemonSpec, salt: Salt) -> dict[str, str]:
    # The script may have found this package through a path of its own.
    paths = [*sys.path, str(Path(__file__).parents[2])]
    watched = spec.lead and spec.lead.extras.status  # and the log says at which address
    return {"FLODL_LOG_LEVEL": "info" if watched else "warning", **os.environ} | {
        "FLODL_SALT": salt.secret.hex(),
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(path for path in paths if path and isinstance(path, str)),
    }
