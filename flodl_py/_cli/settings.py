"""Each command's settings, checked. A flag beats the environment, which beats the file."""

import math
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

from flodl_py._base.arguments import check_choice
from flodl_py._base.limits import MAX_RANKS
from flodl_py._base.run_name import find_run_name
from flodl_py._base.variables import variable
from flodl_py._cli.config_file import ControllerFile, RelayFile, load_config, path_in
from flodl_py._controller.routing import RouteChoice
from flodl_py._net import address
from flodl_py._net.address import listen as listen_on
from flodl_py._relay.peer_port import Peering
from flodl_py.errors import ConfigError


@dataclass(frozen=True)
class ControllerSettings:
    world_size: int
    listen: address.Address
    state: Path | None
    max_wait_s: float | None
    checkpoint_every_s: float | None
    route: RouteChoice
    status: address.Address | None
    salt_file: Path | None


@dataclass(frozen=True)
class RelaySettings:
    controller: address.Address
    listen: address.Address
    name: str
    peering: Peering
    status: address.Address | None
    salt_file: Path | None


@dataclass(frozen=True)
class LaunchSettings:
    command: list[str]  # the script and its arguments
    ranks: int | None
    controller: address.Address | None
    max_restarts: int
    max_wait_s: float | None
    state: Path | None
    checkpoint_every_s: float | None
    run: str
    stop_grace_s: float | None
    name: str
    peering: Peering
    status: address.Address | None


def controller_settings(
    config: Path | None,
    *,
    world_size: int | None = None,
    listen: str | None = None,
    state: Path | None = None,
    max_wait: float | None = None,
    checkpoint_every: float | None = None,
    route: str | None = None,
    status: str | None = None,
) -> ControllerSettings:
    file = load_config(config, ControllerFile)

    def pick(key: str, flag: Any) -> tuple[Any, str]:
        """The value, and what to call it in an error."""
        if flag is None and getattr(file, key) is not None:
            return getattr(file, key), f"{key} in {config}"
        return flag, f"--{key.replace('_', '-')}"

    world_size, its_source = pick("world_size", world_size)
    if world_size is None:
        raise ConfigError("Say how many ranks form a run, with --world-size N.")
    where = _address({"--listen": listen, f"listen in {config}": file.listen}, listening=True)
    state = state or path_in(config, "state", file.state)
    route, source = pick("route", route)
    check_choice(source, route := "auto" if route is None else route, get_args(RouteChoice))
    return ControllerSettings(
        _rank_count(world_size, its_source),
        where or address.Address("0.0.0.0", address.CONTROLLER_PORT),
        state,
        _seconds(*pick("max_wait", max_wait)),
        _interval(*pick("checkpoint_every", checkpoint_every), state),
        cast(RouteChoice, route),
        _status(status, {f"status in {config}": file.status}, address.ANY_LOOPBACK_PORT),
        path_in(config, "salt_file", file.salt_file),
    )


def relay_settings(
    config: Path | None,
    *,
    controller: str | None = None,
    listen: str | None = None,
    name: str | None = None,
    peer_listen: str | None = None,
    advertise: str | None = None,
    dial_only: bool = False,
    status: str | None = None,
) -> RelaySettings:
    file = load_config(config, RelayFile)
    target = _address(
        {"--controller": controller}
        | _variable("FLODL_CONTROLLER")
        | {f"controller in {config}": file.controller}
    )
    if target is None:
        raise ConfigError("Say where the controller is, with --controller or FLODL_CONTROLLER.")
    where = _address(
        {"--listen": listen} | _variable("FLODL_RELAY") | {f"listen in {config}": file.listen},
        listening=True,
    )
    peering = _peering(
        {"--peer-listen": peer_listen, f"peer_listen in {config}": file.peer_listen},
        {"--advertise": advertise, f"advertise in {config}": file.advertise},
        dial_only or file.dial_only,
    )
    return RelaySettings(
        target,
        where or address.default_relay_address(target),
        address.host_name(name or file.name or socket.gethostname()),
        peering,
        _status(status, {f"status in {config}": file.status}, None),
        path_in(config, "salt_file", file.salt_file),
    )


def launch_settings(
    script: Path,
    arguments: list[str],
    ranks: int | None,
    controller: str | None,
    max_restarts: int,
    max_wait: float | None,
    state: Path | None,
    checkpoint_every: float | None,
    run: str | None,
    *,
    stop_grace: float | None = None,
    peer_listen: str | None = None,
    advertise: str | None = None,
    dial_only: bool = False,
    name: str | None = None,
    status: str | None = None,
) -> LaunchSettings:
    if not script.exists():
        raise ConfigError(f"There is no script at {script}. Options go before the script's name.")
    if max_restarts < 0:
        raise ConfigError(f"--max-restarts must not be negative, but is {max_restarts}.")
    target = _address({"--controller": controller} | _variable("FLODL_CONTROLLER"))
    its_flags = {
        "--max-wait": max_wait,
        "--state": state,
        "--checkpoint-every": checkpoint_every,
        "--status": status,
    }
    for flag, value in its_flags.items():
        if target and value is not None:
            raise ConfigError(f"Give {flag} to the controller at {target}: it decides for the run.")
    peering = _peering({"--peer-listen": peer_listen}, {"--advertise": advertise}, dial_only)
    if peering.listen:  # found out now, or the relay would be started again and again
        listen_on(peering.listen, "--peer-listen").close()
    return LaunchSettings(
        [str(script), *arguments],
        None if ranks is None else _rank_count(ranks, "-n"),
        target,
        max_restarts,
        _seconds(max_wait, "--max-wait"),
        state,
        _interval(checkpoint_every, "--checkpoint-every", state),
        find_run_name(run),
        _seconds(stop_grace, "--stop-grace"),
        address.host_name(name or socket.gethostname()),
        peering if target else Peering(dial_only=True),  # no other relay could join
        None if target else _status(status, {}, address.ANY_LOOPBACK_PORT),
    )


def controller_address(given: str | None) -> address.Address:
    """For the commands that ask a running controller. By default it is on this host."""
    target = _address({"--controller": given} | _variable("FLODL_CONTROLLER"))
    return target or address.Address("127.0.0.1", address.CONTROLLER_PORT)


def relay_address(controller: address.Address) -> tuple[address.Address, bool]:
    """Where this host's ranks would look for their relay, and whether the user said so."""
    named = _address(_variable("FLODL_RELAY"))
    return named or address.default_relay_address(controller), named is not None


def _status(
    flag: str | None, file: dict[str, str | None], default: address.Address | None
) -> address.Address | None:
    for source, text in ({"--status": flag} | _variable("FLODL_STATUS") | file).items():
        if text is not None:
            return address.parse_status(text, source)
    return default


def _peering(
    listen: dict[str, str | None], advertise: dict[str, str | None], dial_only: bool
) -> Peering:
    bound, public = _address(listen, listening=True), _address(advertise)
    if dial_only and (bound or public):
        raise ConfigError("A --dial-only relay takes neither --peer-listen nor --advertise.")
    if public and not bound:  # a free port could not be forwarded to
        bound = address.Address("::" if ":" in public.host else "0.0.0.0", public.port)
    return Peering(bound, public, dial_only)


def _variable(name: str) -> dict[str, str | None]:
    return {name: variable(name) or None}


def _address(sources: dict[str, str | None], *, listening: bool = False) -> address.Address | None:
    """From the first source that gives one."""
    for source, text in sources.items():
        if text is not None:
            return address.parse_address(text, source, listening=listening)
    return None


def _rank_count(count: int, what: str) -> int:
    if not 1 <= count <= MAX_RANKS:
        raise ConfigError(f"{what} must be from 1 to {MAX_RANKS}, but is {count}.")
    return count


def _seconds(seconds: float | None, flag: str) -> float | None:
    if seconds is not None and not (math.isfinite(seconds) and seconds > 0):
        raise ConfigError(f"{flag} must be a positive number of seconds, but is {seconds}.")
    return seconds


def _interval(seconds: float | None, source: str, state: Path | None) -> float | None:
    if seconds is not None and state is None:
        raise ConfigError(f"{source} needs --state DIR, where checkpoints are kept.")
    return _seconds(seconds, source)
