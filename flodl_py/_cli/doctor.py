"""`flodl doctor`: is this machine ready to join a run, and what would the run gain?"""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from statistics import fmean
from typing import Literal, NamedTuple, get_args

import uvloop

from flodl_py._base.limits import GIB, MIB, Sizing
from flodl_py._base.salt import Salt
from flodl_py._base.text import counted, duration, figure, printable
from flodl_py._base.version import installed_version
from flodl_py._cli.prediction import Prediction, Training, predict
from flodl_py._cli.probes import find_unreachable, locate, measure_link, shake_hands, why_silent
from flodl_py._cli.requests import ask_for_status
from flodl_py._cli.settings import relay_address
from flodl_py._controller.routing import DAEMON_BYTES_PER_S
from flodl_py._net.address import Address, parse_address
from flodl_py._net.locating import names_loopback
from flodl_py._net.shared_memory import create_segment
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.overview import Overview, gain_in_words
from flodl_py._protocol.records import Bandwidth
from flodl_py._reduce.wires import LOSSY, Wire
from flodl_py._rendezvous.routes import is_here
from flodl_py._rendezvous.stored_salts import salt_for
from flodl_py.errors import AuthenticationError, ConnectionLostError, FlodlError, ProtocolError

_ROUND_TRIPS = 2  # the offer and the plan, then the last chunk and the commit
# In a process of its own, since a broken driver can take the caller down with it.
_ACCELERATOR = """
from flodl_py.worker import Accelerator
with Accelerator() as found:
    report = found.capabilities
    print(f"{len(report.usable_devices)} x {report.device_name}" if not found.fallback else
          f"the CPU: {found.fallback.detail}")
"""


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def examine(addresses: Sequence[Address], parameters: int, training: Training | None) -> bool:
    """Prints each finding as it is made. Returns whether none was a failure."""
    is_well = True
    for verdict, subject, text in _findings(addresses, parameters, training):
        print(f"{verdict:<5} {subject:<14} {printable(text)}", flush=True)
        is_well &= verdict != "FAIL"
    return is_well


def _findings(
    addresses: Sequence[Address], parameters: int, training: Training | None
) -> Iterator[Finding]:
    yield _accelerator()
    yield _shared_memory(parameters)
    silent = uvloop.run(why_silent(addresses)) if len(addresses) > 1 else {}
    controller = min(addresses, key=silent.__contains__)
    for address in addresses if len(addresses) > 1 else ():
        if address in silent:
            yield Finding("note", "address", f"{address} does not answer: {silent[address]}")
        else:
            advice = f", so give --controller {address}" * (address == controller)
            yield Finding("ok", "address", f"{address} answers{advice}")
    try:
        salt = salt_for(controller)
    except FlodlError as error:
        yield Finding("FAIL", "salt", str(error))
        salt = None
    try:
        # Without a salt any will do, since being refused shows that someone is there.
        current = uvloop.run(locate(controller, salt or Salt.generate()))
    except AuthenticationError as error:
        yield Finding("ok", "controller", f"{controller} answers")
        yield from [Finding("FAIL", "salt", str(error))] if salt else []
    except ProtocolError as error:
        yield Finding("FAIL", "protocol", f"{controller} answers. {error}")
    except FlodlError as error:
        advice = "Start `flodl controller`, or check --controller and any firewall."
        yield Finding("FAIL", "controller", f"Cannot reach {controller}: {error}. {advice}")
    else:
        assert salt
        yield from _cluster(controller, current, salt, parameters, training)


def _accelerator() -> Finding:
    if not find_spec("torch"):
        return Finding("note", "accelerator", "torch is not installed, which only ranks need")
    report = subprocess.run([sys.executable, "-c", _ACCELERATOR], capture_output=True, text=True)
    if report.returncode:
        cause = report.stderr.strip().rpartition("\n")[2] or f"exit status {report.returncode}"
        return Finding("FAIL", "accelerator", f"torch does not start: {cause}")
    text = report.stdout.strip().rpartition("\n")[2]
    return Finding("note" if text.startswith("the CPU") else "ok", "accelerator", text)


def _shared_memory(parameters: int) -> Finding:
    needed = Sizing().ring_bytes + 4 * parameters
    try:
        create_segment(needed)
    except OSError as error:
        text = f"{error.strerror}. Rounds of this size will take the slower socket."
        return Finding("note", "shared memory", text)
    free = shutil.disk_usage("/dev/shm").free
    text = f"{figure(free / GIB)} GiB free in /dev/shm, and a relay needs {needed / MIB:,.0f} MiB"
    return Finding("ok", "shared memory", text)


def _cluster(
    named: Address, controller: Address, salt: Salt, parameters: int, training: Training | None
) -> Iterator[Finding]:
    overview, ours = ask_for_status(named), installed_version()
    hosts = counted(len(overview.hosts), "host")
    yield Finding("ok", "controller", f"{controller} answers: {overview.state}, with {hosts}")
    yield Finding("ok", "salt", "the same as the controller's")
    if overview.version == ours:
        yield Finding("ok", "version", f"{ours}, as on the controller")
    else:
        text = f"{ours} here, but {overview.version} on the controller. Install the same on both."
        yield Finding("FAIL", "version", text)
    yield _relay(named, salt)
    yield from _peers(overview, salt, is_here(controller.host))
    link = uvloop.run(measure_link(controller, salt))
    rate, trip = figure(link.bytes_per_s * 8e-6), duration(link.round_trip_s)
    text = f"{rate} Mbit/s to the controller, with a round trip of {trip}"
    if is_here(controller.host) and not any(host.link_mbit_per_s for host in overview.hosts):
        advice = "Unless that is a tunnel, run this on another machine to measure a network."
        yield Finding("note", "link", f"{text}. {advice}")
    else:
        yield Finding("ok", "link", text)
    yield from _forecast(link, overview, parameters, training)


def _relay(controller: Address, salt: Salt) -> Finding:
    address, is_named = relay_address(controller)
    try:
        uvloop.run(shake_hands(Service.RELAY, address, salt))
    except FlodlError as error:
        if isinstance(error, ConnectionLostError) and not is_named:
            return Finding("note", "relay", f"none at {address}; `flodl run` starts its own")
        return Finding("FAIL", "relay", f"{address}: {error}")
    return Finding("ok", "relay", f"{address} answers")


def _peers(overview: Overview, salt: Salt, shares_loopback: bool) -> Iterator[Finding]:
    """Those that a relay here would dial. One on the controller's loopback dials the others."""
    listening = [
        host
        for host in overview.hosts
        if host.address
        and (shares_loopback or not names_loopback(parse_address(host.address, "A host's address")))
    ]
    unreachable = uvloop.run(find_unreachable(listening, salt))
    for host, why in unreachable:
        text = (
            f"cannot dial {host.name!r} at {host.address}: {why}. Rounds work, but may be slower."
        )
        yield Finding("note", "other hosts", text)
    if listening and not unreachable:
        yield Finding("ok", "other hosts", f"{counted(len(listening), 'relay')} can be dialled")


def _seconds_a_byte(link: Bandwidth, overview: Overview, hosts: int) -> float:
    """As on the mesh, where each host sends 2 (H - 1) / H payloads and the slowest sends one."""
    others = [host.link_mbit_per_s / 8e-6 for host in overview.hosts if host.link_mbit_per_s]
    rates = [min(rate, DAEMON_BYTES_PER_S) for rate in (link.bytes_per_s, *others)]
    return max(2 * (hosts - 1) / hosts / fmean(rates), 1 / min(rates))


def _forecast(
    link: Bandwidth, overview: Overview, parameters: int, training: Training | None
) -> Iterator[Finding]:
    hosts = max(len(overview.hosts), 2)
    if training and len(training.steps_s) > 1:
        hosts = len(training.steps_s)
    elif training:
        training = replace(training, steps_s=training.steps_s * hosts)
    latency_s, byte_s = _ROUND_TRIPS * link.round_trip_s, _seconds_a_byte(link, overview, hosts)
    transfers_s = {
        wire: byte_s * (LOSSY[wire].nbytes(parameters) if wire in LOSSY else 4 * parameters)
        for wire in get_args(Wire)
    }
    times = ", ".join(f"{duration(latency_s + s)} as {wire}" for wire, s in transfers_s.items())
    yield Finding(
        "ok", "sync time", f"{parameters:,} parameters on {hosts} hosts: at least {times}"
    )
    if training:
        yield from _gain(training, predict(training, parameters, latency_s, transfers_s["int8"]))
    else:
        yield Finding("note", "gain", "give --parameters N and --step-time SECONDS to predict it")


def _gain(training: Training, found: Prediction) -> Iterator[Finding]:
    strategy = found.strategy
    run = f"{counted(training.steps, 'step')} with batches of {training.batch}"
    if strategy.is_alone or found.useful_speedup <= 1:
        yield Finding("note", "gain", f"estimated for {run}: none, so train on the fastest alone")
    else:
        useful = f"{found.useful_speedup:.2f}x as fast to the same loss as the fastest alone"
        yield Finding("ok", "gain", f"estimated for {run}: {useful}")
        choice = f'policy="auto" would choose: {strategy}, with wire="{strategy.wire}"'
        yield Finding("ok", "strategy", choice)
    for step_s, rests, count, gain in found.machines:
        if strategy.is_alone and not rests:
            continue
        who = "a machine" if count == 1 else f"each of {count} machines"
        words = "would rest, and " * rests + gain_in_words(gain, rests=rests)
        yield Finding(
            "note" if rests or gain < 0 else "ok",
            "machine",
            f"{who} at {step_s:g} s a step {words}",
        )
