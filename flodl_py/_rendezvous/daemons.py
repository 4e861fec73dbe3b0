"""Ranks that meet on a store start a controller on rank 0's host, and a relay on each."""

import contextlib
import secrets
import socket

from flodl_py._base.salt import Salt
from flodl_py._net.address import Address, is_loopback
from flodl_py._rendezvous.daemon_spec import Extras, Lead, Plan
from flodl_py._rendezvous.participant import Attendee, Card, Site
from flodl_py._rendezvous.relays import KeptRelay
from flodl_py._rendezvous.routes import LOOPBACK, address_towards, is_here
from flodl_py._rendezvous.typed_store import Board
from flodl_py.errors import ConfigError, FlodlError


def start_daemons(
    board: Board, rank: int, size: int, salt: Salt | None, extras: Extras, *, speaks: bool = True
) -> KeptRelay:
    """Every rank calls this, and each that `speaks` will connect. The controller is up by then."""
    store_host = board.host or socket.gethostname()
    attendee = Attendee(board, rank, address_towards(store_host), salt, speaks=speaks)
    if rank == 0:
        return _lead(board, attendee, size, extras)
    orders, site, salt = attendee.await_orders()
    if orders.beside_the_controller:  # it may have to start that again
        return KeptRelay(_leading_plan(orders.meeting, site, extras), salt)
    controller = Address(store_host if site.hosts_the_store else site.host, site.port)
    return KeptRelay(Plan(orders.meeting, controller), salt)


def daemons_for_one(salt: Salt | None, extras: Extras) -> KeptRelay:
    plan = Plan(secrets.token_hex(8), Address(LOOPBACK, 0), Lead(1, True, extras))
    return KeptRelay(plan, salt or Salt.generate())


def _leading_plan(meeting: str, site: Site, extras: Extras) -> Plan:
    return Plan(meeting, Address(site.host, site.port), Lead(site.world_size, site.alone, extras))


def _lead(board: Board, attendee: Attendee, size: int, extras: Extras) -> KeptRelay:
    cards = attendee.collect_cards(size)
    with contextlib.ExitStack() as on_error:
        try:
            salt, site = attendee.agree_on_salt(cards), _choose_site(board, cards)
            relay = KeptRelay(_leading_plan(attendee.meeting, site, extras), salt)
            on_error.callback(relay.close)
            relay.locate()
        except FlodlError as error:
            attendee.refuse(cards, error)
            raise
        site.port = relay.plan.controller.port
        attendee.give_orders(cards, site, salt)
        on_error.pop_all()
    return relay


def _choose_site(board: Board, cards: list[Card]) -> Site:
    speakers = [card for card in cards if card.speaks]
    remote = [card for card in speakers if card.host != cards[0].host]
    own = _own_address(board, cards[0], remote) if remote else LOOPBACK
    if own is None:
        raise ConfigError(
            "The ranks are on several hosts, but rank 0 knows no address of its own that the "
            "others can reach. Set MASTER_ADDR to one on every host."
        )
    hosts_the_store = board.host is not None and is_here(board.host)
    return Site(own, 0, hosts_the_store, len(speakers), alone=not remote)


def _own_address(board: Board, own: Card, remote: list[Card]) -> str | None:
    """One that other hosts can dial. A host's own name often stands for loopback."""
    if own.address and not is_loopback(own.address):
        return own.address
    for card in remote:
        if card.address and (found := address_towards(card.address)) and not is_loopback(found):
            return found
    # If all reach one store over loopback, they are only other users or containers of this host.
    return own.address if board.host else None
