"""A helper process that tells the relay, for as long as it is true, that a rank still runs.

It is started only where the relay cannot see the rank's process. A thread would not do: it falls
silent whenever the rank holds the GIL.
"""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address
from flodl_py._net.blocking import BlockingChannel
from flodl_py._net.process import state_of
from flodl_py._protocol.messages import Heartbeat, Leave, ProxyHello
from flodl_py.errors import FlodlError


def start_heartbeat_proxy(relay: Address, salt: Salt, session: int) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as proxy; proxy.main()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the rank
    )
    assert process.stdin
    with process.stdin as pipe:  # the salt stays off the command line
        pipe.write(json.dumps([relay, salt.secret.hex(), session, os.getpid()]).encode())
    return process


def main() -> None:
    relay, salt, session, pid = json.load(sys.stdin)
    deadlines = Deadlines.from_environment()
    channel = BlockingChannel(Address(*relay), deadlines)
    with contextlib.suppress(FlodlError, psutil.NoSuchProcess):
        rank = psutil.Process(pid)
        channel.connect(Salt(bytes.fromhex(salt)))
        channel.send(ProxyHello(session))
        while (state := state_of(rank)) != "dead":
            if state == "running":
                channel.send(Heartbeat())
            time.sleep(deadlines.heartbeat_s)
        channel.send_last(Leave(clean=False))
