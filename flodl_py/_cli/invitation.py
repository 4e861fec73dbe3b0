"""Bringing another machine in: what a controller advises, `flodl invite` and `flodl accept`."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import uvloop

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import Logger
from flodl_py._base.salt import Salt, find_salt
from flodl_py._cli.own_addresses import candidates
from flodl_py._cli.probes import locate
from flodl_py._cli.requests import ask_for_code
from flodl_py._net.address import CONTROLLER_PORT, Address
from flodl_py._net.blocking import BlockingSocket
from flodl_py._net.locating import names_loopback
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.invitation import parse_code, redeem
from flodl_py._protocol.parsing import Feeder, Parser
from flodl_py._rendezvous import stored_salts
from flodl_py.errors import AuthenticationError, ConfigError, ConnectionLostError, FlodlError


def _quoted(addresses: Iterable[Address]) -> str:
    return shlex.quote(",".join(map(str, addresses)))


def advise(log: Logger, listening: Address, own_salt: Salt | None) -> None:
    """For a controller that starts. One that made its `own_salt` leaves it for commands here."""
    if own_salt:
        try:
            stored_salts.store_own_salt(listening.port, own_salt)
        except ConfigError as error:
            log.warning("commands on this machine will need FLODL_SALT_FILE", why=str(error))
    found = candidates(listening)
    addresses = [address for address, _ in found]
    for address, via in found:
        log.info("other machines may reach it", address=str(address), via=via)
    if len(found) > 1:
        command = f"flodl doctor --controller {_quoted(addresses)}"
        log.info("to see which address answers, run this there", command=command)
    first = _quoted(addresses[:1])
    # Without a flag, the line that it prints has every address.
    has_all = len(found) > 1 and listening.port == CONTROLLER_PORT
    inviting = "flodl invite" if has_all else f"flodl invite --controller {first}"
    log.info(
        "run this on each machine",
        command=f"flodl run --controller {first} train.py",
        after=f"pasting there what `{inviting}` prints here",
    )


def invite(controller: Address, *, is_named: bool) -> tuple[str, str | None]:
    """The line to paste, and any warning. Of a controller not named, it has every address."""
    code, salt = ask_for_code(controller), stored_salts.salt_for(controller)
    addresses = [uvloop.run(locate(controller, salt))]  # only that one knows the code
    if addresses == [controller] and not is_named:
        addresses = [each.address for each in candidates(controller._replace(host="0.0.0.0"))]
    line = f"flodl accept {_quoted(addresses)} {code}"
    if not all(map(_leads_to_any_machine_itself, addresses)):
        return line, None
    return line, (
        f"On another machine, {addresses[0]} leads here only through a tunnel. Without one, put "
        "this machine's name or address in the line."
    )


def _leads_to_any_machine_itself(address: Address) -> bool:
    host = address.host.lower()
    return host in ("0.0.0.0", "::") or names_loopback(address._replace(host=host))


def accept(addresses: Sequence[Address], code: str) -> str:
    """Returns what to tell the user."""
    secret, overridden = parse_code(code), find_salt()
    stored_salts.check_writable()  # before the code is spent
    failures: list[FlodlError] = []
    for address in addresses:
        try:
            salt = _fetch_salt(address, secret)
        except FlodlError as error:
            failures.append(error)
        else:
            path = stored_salts.store_salt(address, salt, aliases=addresses)
            return _report(address, path, salt, overridden)
    refusals = [error for error in failures if isinstance(error, AuthenticationError)]
    raise refusals[0] if refusals else ConnectionLostError("\n".join(map(str, failures)))


def _report(controller: Address, path: Path, salt: Salt, overridden: Salt | None) -> str:
    lines = [f"The salt of {controller} is stored in {path}."]
    if overridden and overridden != salt:
        lines.append("Unset FLODL_SALT and FLODL_SALT_FILE, which give another and come first.")
    lines.append(f"To train: flodl run --controller {_quoted([controller])} train.py")
    return "\n".join(lines)


def _fetch_salt(controller: Address, code: bytes) -> Salt:
    deadlines, received = Deadlines.from_environment(), []
    impatient = replace(deadlines, connect_s=deadlines.silence_s)  # someone waits at a terminal
    sock = BlockingSocket(controller, impatient, Service.CONTROLLER, "the address in the line")

    def parse() -> Parser[None]:
        received.append((yield from redeem(sock.write, code)))
        yield memoryview(bytearray(1))  # a parser never ends

    try:
        sock.connect()
        feeder = Feeder(parse())
        while not received:
            feeder.advance(sock.read_into(feeder.buffer()))
    finally:
        sock.close()
    return received[0]
