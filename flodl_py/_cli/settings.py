"""Each command's settings, checked. A flag beats the environment, which beats the file."""

import math
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

from flodl_py._base.arguments import check_choice
from flodl_py._base.limits import MAX_RANKS
from flodl_py._base.run_name import find_origin, find_run_name
from flodl_py._base.variables import variable
from flodl_py._cli.config_file import ControllerFile, RelayFile, load_config, path_in
from flodl_py._controller.routing import RouteChoice
from flodl_py._net import address
from flodl_py._net.address import Address, parse_address, parse_status
from flodl_py._relay.peer_port import Peering
from flodl_py.errors import ConfigError


@dataclass(frozen=True)
class ControllerSettings:
    world_size: int
    listen: Address
    state: Path | None
    max_wait_s: float | None
    checkpoint_every_s: float | None
    route: RouteChoice
    status: Address | None
    salt_file: Path | None


@dataclass(frozen=True)
class RelaySettings:
    controller: Address
    listen: Address
    name: str
    peering: Peering
    status: Address | None
    salt_file: Path | None
    state: Path | None  # with one, it stands by


@dataclass(frozen=True)
class LaunchSettings:
    command: list[str]  # the script and its arguments
    ranks: int | None
    controller: Address | None
    max_restarts: int
    max_wait_s: float | None
    state: Path | None
    checkpoint_every_s: float | None
    run: str
    origin: str  # the run to start from, or ""
    stop_grace_s: float | None
    name: str
    peering: Peering
    status: Address | None

    @property
    def stands_by(self) -> bool:
        return bool(self.controller and self.state)


@dataclass(frozen=True)
class _Sources:
    """A command's flags, by the names of its parameters, and its config file."""

    flags: Mapping[str, Any]
    config: Path | None = None
    file: ControllerFile | RelayFile | None = None

    def pick(self, key: str, variable_name: str = "") -> tuple[Any, str]:
        """The value from the first source that gives one, and what to call it in an error."""
        if self.flags.get(key) is None:
            if variable_name and (text := variable(variable_name)):
                return text, variable_name
            if (value := getattr(self.file, key, None)) is not None:
                return value, f"{key} in {self.config}"
        return self.flags.get(key), f"--{key.replace('_', '-')}"

    def address(self, key: str, variable_name: str = "", listening: bool = False) -> Address | None:
        text, source = self.pick(key, variable_name)
        return None if text is None else parse_address(text, source, listening=listening)

    def controller(self) -> Address | None:
        return self.address("controller", "FLODL_CONTROLLER")

    def status(self, default: Address | None) -> Address | None:
        text, source = self.pick("status", "FLODL_STATUS")
        return default if text is None else parse_status(text, source)

    def peering(self, dial_only: bool) -> Peering:
        bound, public = self.address("peer_listen", listening=True), self.address("advertise")
        if dial_only and (bound or public):
            raise ConfigError("A --dial-only relay takes neither --peer-listen nor --advertise.")
        if public and not bound:  # a free port could not be forwarded to
            bound = Address("::" if ":" in public.host else "0.0.0.0", public.port)
        return Peering(bound, public, dial_only)


def controller_settings(config: Path | str | None, **flags: Any) -> ControllerSettings:
    file = load_config(config := _path(config), ControllerFile)
    given = _Sources(flags, config, file)
    world_size, its_source = given.pick("world_size")
    if world_size is None:
        in_file = f", or with world_size in {config}" if config else ""
        raise ConfigError(f"Say how many ranks form a run, with --world-size N{in_file}.")
    where = given.address("listen", listening=True)
    state = _path(flags.get("state")) or path_in(config, "state", file.state)
    route, source = given.pick("route")
    check_choice(source, route := "auto" if route is None else route, get_args(RouteChoice))
    return ControllerSettings(
        _rank_count(world_size, its_source),
        where or Address("0.0.0.0", address.CONTROLLER_PORT),
        state,
        _seconds(*given.pick("max_wait")),
        _interval(*given.pick("checkpoint_every"), state),
        cast(RouteChoice, route),
        given.status(address.ANY_LOOPBACK_PORT),
        path_in(config, "salt_file", file.salt_file),
    )


def relay_settings(config: Path | str | None, **flags: Any) -> RelaySettings:
    file = load_config(config := _path(config), RelayFile)
    given = _Sources(flags, config, file)
    if (target := given.controller()) is None:
        in_file = f", or with controller in {config}" if config else ""
        raise ConfigError(
            f"Say where the controller is, with --controller or FLODL_CONTROLLER{in_file}."
        )
    where = given.address("listen", "FLODL_RELAY", listening=True)
    peering = given.peering(flags.get("dial_only") or file.dial_only)
    return RelaySettings(
        target,
        where or address.default_relay_address(target),
        address.host_name(flags.get("name") or file.name or socket.gethostname()),
        peering,
        given.status(None),
        path_in(config, "salt_file", file.salt_file),
        _path(flags.get("state")) or path_in(config, "state", file.state),
    )


def launch_settings(ranks: int | None, max_restarts: int, **flags: Any) -> LaunchSettings:
    given, script, state = _Sources(flags), Path(flags["script"]), _path(flags["state"])
    if not script.exists():
        raise ConfigError(f"There is no script at {script}. Options go before the script's name.")
    if max_restarts < 0:
        raise ConfigError(f"--max-restarts must not be negative, but is {max_restarts}.")
    target = given.controller()
    for value, flag in map(given.pick, ("max_wait", "checkpoint_every", "status")):
        if target and value is not None:
            raise ConfigError(f"Give {flag} to the controller at {target}: it decides for the run.")
    origin = find_origin(run := find_run_name(flags["run"]), flags["origin"])
    if origin and not (target or state):
        raise ConfigError(f"To start from {origin!r}, give --state with the folder that holds it.")
    peering = given.peering(flags["dial_only"])
    if peering.listen:  # found out now, or the relay would be started again and again
        address.listen(peering.listen, "--peer-listen").close()
    return LaunchSettings(
        [str(script), *(flags["arguments"] or ())],
        None if ranks is None else _rank_count(ranks, "-n"),
        target,
        max_restarts,
        _seconds(*given.pick("max_wait")),
        state,
        _interval(*given.pick("checkpoint_every"), state),
        run,
        origin,
        _seconds(*given.pick("stop_grace")),
        address.host_name(flags["name"] or socket.gethostname()),
        peering if target else Peering(dial_only=True),  # no other relay could join
        None if target else given.status(address.ANY_LOOPBACK_PORT),
    )


def controller_address(flag: str | None) -> Address:
    """For the commands that ask a running controller. By default it is on this host."""
    target = _Sources({"controller": flag}).controller()
    return target or Address("127.0.0.1", address.CONTROLLER_PORT)


def controller_addresses(flag: str | None, source: str = "--controller") -> list[Address]:
    """For the commands that try several addresses of one controller, with commas between."""
    if flag is None:
        return [controller_address(None)]
    return [parse_address(text, source) for text in flag.split(",")]


def relay_address(controller: Address) -> tuple[Address, bool]:
    """Where this host's ranks would look for their relay, and whether the user said so."""
    named = _Sources({}).address("relay", "FLODL_RELAY")
    return named or address.default_relay_address(controller), named is not None


def _path(given: Path | str | None) -> Path | None:
    return None if given is None else Path(given)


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
