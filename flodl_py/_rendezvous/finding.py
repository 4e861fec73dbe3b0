"""Chooses a rank's relay. Daemons that a process starts last as long as it does."""

import threading
from collections.abc import Callable, Hashable

from flodl_py._base.salt import Salt, find_salt, parse_salt, require_salt
from flodl_py._net.address import parse_address
from flodl_py._rendezvous.daemon_spec import Extras
from flodl_py._rendezvous.daemons import daemons_for_one
from flodl_py._rendezvous.detection import Detected, Launcher, default_group
from flodl_py._rendezvous.relays import GivenRelay, ManagedRelay, RelayOfController, RelaySource
from flodl_py._rendezvous.slurm import relay_of_step
from flodl_py._rendezvous.stored_salts import salt_for
from flodl_py.errors import ConfigError

_managed: dict[Hashable, ManagedRelay] = {}
_lock = threading.Lock()  # a cancelled `connect_async` may still be in its rendezvous


def _once(key: Hashable, make: Callable[[], ManagedRelay]) -> ManagedRelay:
    with _lock:
        if key not in _managed:
            _managed[key] = make()
        return _managed[key]


def named_relay(
    found: Detected, given_salt: str | bytes | None = None, *, lasts: bool = True
) -> RelaySource | None:
    """FLODL_RELAY, else one for FLODL_CONTROLLER. Unless it `lasts`, the caller closes it."""
    if found.relay:
        relay = parse_address(found.relay, "FLODL_RELAY")
        if given_salt is None and found.controller and not find_salt():
            return GivenRelay(relay, salt_for(parse_address(found.controller, "FLODL_CONTROLLER")))
        return GivenRelay(relay, require_salt(given_salt))
    if not found.controller:
        return None
    controller = parse_address(found.controller, "FLODL_CONTROLLER")
    key = controller, salt_for(controller) if given_salt is None else require_salt(given_salt)
    return _once(key, lambda: RelayOfController(*key)) if lasts else RelayOfController(*key)


def relay_of_launch(launcher: Launcher, given_salt: str | bytes | None) -> ManagedRelay:
    """With a controller of the ranks' own."""
    extras = Extras.from_environment()
    if launcher.size > 1 and launcher.meets_by is None:
        raise launcher.cannot_meet()
    salt = find_salt() if given_salt is None else parse_salt(given_salt, "salt")

    def start() -> ManagedRelay:
        if launcher.size <= 1:
            return daemons_for_one(salt, extras)
        if launcher.meets_by == "step":
            return relay_of_step(launcher.size, salt, extras)
        return _meet(launcher, salt, extras)

    return _once((launcher.size, salt), start)


def relay_of_replicas(*, connects: bool) -> ManagedRelay:
    """Other processes may connect each time, so each call meets anew and ends the last daemons."""
    if (launcher := default_group()) is None:
        raise ConfigError(
            "Replicas meet through torch's default group, but there is none. Call "
            "torch.distributed.init_process_group first, or set FLODL_CONTROLLER."
        )
    if last := _managed.pop("replicas", None):
        last.close()
    salt, extras = find_salt(), Extras.from_environment()
    return _once("replicas", lambda: _meet(launcher, salt, extras, connects=connects))


def _meet(
    launcher: Launcher, salt: Salt | None, extras: Extras, *, connects: bool = True
) -> ManagedRelay:
    try:
        from flodl_py._rendezvous.torch_store import rendezvous_on_store
    except ImportError as error:
        raise ConfigError(
            f"The ranks would meet at MASTER_ADDR, on torch's store, but that fails: {error}. "
            "Install torch, or start `flodl controller` and set FLODL_CONTROLLER."
        ) from None
    return rendezvous_on_store(launcher, salt, extras, connects=connects)
