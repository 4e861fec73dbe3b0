"""Ranks that meet on a store start a controller on rank 0's host, and a relay on each."""

import contextlib
import secrets
import socket

from flodl_py._base.salt import Salt
from flodl_py._net.address import Address, is_loopback
from flodl_py._rendezvous.daemon_spec import Extras, HostDaemonSpec, Lead
from flodl_py._rendezvous.participant import ControllerEndpoint, Participant, RankInfo
from flodl_py._rendezvous.relays import ManagedRelay
from flodl_py._rendezvous.routes import LOOPBACK, address_towards, is_here
from flodl_py._rendezvous.typed_store import TypedStore
from flodl_py.errors import ConfigError, FlodlError


def start_daemons(
    store: TypedStore,
    rank: int,
    size: int,
    salt: Salt | None,
    extras: Extras,
    *,
    connects: bool = True,
    address: str | None = None,
) -> ManagedRelay:
    """Every rank calls this, and each that `connects` counts. The controller is up by then.

    Other hosts reach this one at `address`, if it is given.
    """
    store_host = store.host or socket.gethostname()
    own = address or address_towards(store_host)
    participant = Participant(store, rank, own, salt, connects=connects)
    if rank == 0:
        return _lead(store, participant, size, extras, is_named=bool(address))
    result, endpoint, salt = participant.await_result()
    if result.beside_the_controller:  # it may have to start that again
        return ManagedRelay(_leading_spec(result.rendezvous_id, endpoint, extras), salt)
    controller = Address(store_host if endpoint.hosts_the_store else endpoint.host, endpoint.port)
    return ManagedRelay(HostDaemonSpec(result.rendezvous_id, controller), salt)


def daemons_for_one(salt: Salt | None, extras: Extras) -> ManagedRelay:
    spec = HostDaemonSpec(secrets.token_hex(8), Address(LOOPBACK, 0), Lead(1, True, extras))
    return ManagedRelay(spec, salt or Salt.generate())


def _leading_spec(label: str, at: ControllerEndpoint, extras: Extras) -> HostDaemonSpec:
    return HostDaemonSpec(label, Address(at.host, at.port), Lead(at.world_size, at.alone, extras))


def _lead(
    store: TypedStore, participant: Participant, size: int, extras: Extras, *, is_named: bool
) -> ManagedRelay:
    infos = participant.collect_infos(size)
    with contextlib.ExitStack() as on_error:
        try:
            salt, endpoint = participant.agree_on_salt(infos), _choose_endpoint(store, infos)
            endpoint.hosts_the_store &= not is_named  # whose name may lead over another network
            relay = ManagedRelay(_leading_spec(participant.rendezvous_id, endpoint, extras), salt)
            on_error.callback(relay.close)
            relay.locate()
        except FlodlError as error:
            participant.refuse(infos, error)
            raise
        endpoint.port = relay.spec.controller.port
        participant.post_results(infos, endpoint, salt)
        on_error.pop_all()
    return relay


def _choose_endpoint(store: TypedStore, infos: list[RankInfo]) -> ControllerEndpoint:
    primaries = [info for info in infos if info.connects]
    remote = [info for info in primaries if info.host != infos[0].host]
    own = _own_address(store, infos[0], remote) if remote else LOOPBACK
    if own is None:
        raise ConfigError(
            "The ranks are on several hosts, but rank 0 knows no address of its own that the "
            "others can reach. Set MASTER_ADDR to one on every host."
        )
    hosts_the_store = store.host is not None and is_here(store.host)
    return ControllerEndpoint(own, 0, hosts_the_store, len(primaries), alone=not remote)


def _own_address(store: TypedStore, own: RankInfo, remote: list[RankInfo]) -> str | None:
    """One that other hosts can dial. A host's own name often stands for loopback."""
    if own.address and not is_loopback(own.address):
        return own.address
    for info in remote:
        if info.address and (found := address_towards(info.address)) and not is_loopback(found):
            return found
    # If all reach one store over loopback, they are only other users or containers of this host.
    return own.address if store.host else None
