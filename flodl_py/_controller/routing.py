"""Who owns a round's chunks: the controller (star), or the relays by their links (mesh).

Costs are in seconds for each byte of the payload. Of H hosts, one that owns a share f sends and
receives 1 + (H - 2) f payloads. The centre of a star carries one for each host.

The owner of a chunk carries its rounding errors. Where the controller has no room for them, and
the relays have no links, they own the chunks all the same and the controller only forwards.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Literal, TypeAlias

from flodl_py._controller.hosts import Hosts
from flodl_py._protocol.records import CONTROLLER

RouteChoice: TypeAlias = Literal["auto", "star", "mesh"]

DAEMON_BYTES_PER_S = 400e6  # about what one daemon can encrypt and fold, each way
ALIKE = 0.7  # speeds this close differ by noise, as likely as not
_STAR_HANDICAP = 1.05  # at a tie the mesh wins, since it encrypts fewer bytes
_BRIEF_S = 0.01  # on the links; a round that takes longer is bound by them, however small
_SMALLEST_SHARE = 0.1  # of an equal one
_REMEMBERED_HOST_SETS = 16


@dataclass(frozen=True)
class Route:
    shares: dict[str, float]  # by owner; they add up to 1
    detoured: tuple[str, ...]
    cost: float
    round_trip_s: float
    slowest: float  # link, in bytes a second

    def seconds(self, nbytes: float) -> float:
        return self.round_trip_s + self.cost * nbytes


class Router:
    def __init__(self, hosts: Hosts, choice: RouteChoice, brief_bytes: int) -> None:
        self.large_rounds = 0  # it rises whenever one is planned or begun
        self._hosts = hosts
        self._choice = choice
        self._brief_bytes = brief_bytes
        self._version = hosts.version
        self._known: dict[tuple[str, ...], tuple[Route, Route | None, Route]] = {}

    def route(
        self, hosts: tuple[str, ...], nbytes: float, *, controller_may_own: bool = True
    ) -> Route:
        """For two hosts or more, whose payload is `nbytes` on the wire."""
        star, mesh, forwarded = self._routes(hosts)
        if not controller_may_own:
            return mesh or forwarded
        is_brief = nbytes <= self._brief_bytes and nbytes * star.cost <= _BRIEF_S
        if mesh is None or (self._choice == "auto" and is_brief):
            return star
        is_quicker = mesh.seconds(nbytes) < _STAR_HANDICAP * star.seconds(nbytes)
        return mesh if is_quicker or self._choice == "mesh" else star

    def interlinked(self, hosts: tuple[str, ...]) -> tuple[str, ...]:
        """Some of these, each of which has a fair link to all the others."""
        _, mesh, _ = self._routes(hosts)
        return tuple(mesh.shares) if mesh else ()

    def _routes(self, hosts: tuple[str, ...]) -> tuple[Route, Route | None, Route]:
        if self._version != self._hosts.version or len(self._known) > _REMEMBERED_HOST_SETS:
            self._version, self._known = self._hosts.version, {}
        if hosts not in self._known:
            speeds = self._speeds(hosts)
            star = self._star(hosts, speeds)
            forwarded = self._forwarded(hosts, speeds, star)
            self._known[hosts] = star, self._mesh(hosts, speeds), forwarded
        return self._known[hosts]

    def _speeds(self, hosts: tuple[str, ...]) -> dict[str, float]:
        found = {node: each.bytes_per_s for node, each in self._hosts.bandwidths.items()}
        usual = median_low(found.values()) if found else DAEMON_BYTES_PER_S
        local = [h.id for h in self._hosts.by_id.values() if h.is_local]
        shared = max((found[node] for node in (CONTROLLER, *local) if node in found), default=usual)
        found |= dict.fromkeys((CONTROLLER, *local), shared)
        speeds = {node: found.get(node, usual) for node in (CONTROLLER, *hosts)}
        level = DAEMON_BYTES_PER_S
        for node in sorted(speeds, key=speeds.__getitem__, reverse=True):
            level = speeds[node] = level if speeds[node] >= ALIKE * level else speeds[node]
        return speeds

    def _star(self, hosts: tuple[str, ...], speeds: Mapping[str, float]) -> Route:
        known = [self._hosts.by_id[host] for host in hosts]
        remote = sum(not host.is_local for host in known)
        slowest = min(speeds.values())
        cost = max(remote / speeds[CONTROLLER], len(hosts) / DAEMON_BYTES_PER_S, 1 / slowest)
        return Route({CONTROLLER: 1.0}, (), cost, max(h.round_trip_s for h in known), slowest)

    def _forwarded(self, hosts: tuple[str, ...], speeds: Mapping[str, float], star: Route) -> Route:
        """With an owner on the controller's machine, the links carry just what a star's do."""
        if local := [host for host in hosts if self._hosts.by_id[host].is_local]:
            return replace(star, shares={local[0]: 1.0}, detoured=hosts)
        fan = len(hosts) - 2
        shares = _fill(list(hosts), dict.fromkeys(hosts, 1.0), speeds, fan)
        cost = max(
            2 * (len(hosts) - 1) / speeds[CONTROLLER],
            *((1 + fan * shares.get(host, 0.0)) / speeds[host] for host in hosts),
        )
        return Route(shares, hosts, cost, 2 * star.round_trip_s, star.slowest)

    def _mesh(self, hosts: tuple[str, ...], speeds: Mapping[str, float]) -> Route | None:
        """An owner needs a link to every host that is not detoured.

        So each candidate detours one more host, the one with the fewest links.
        """
        links = {host: self._hosts.neighbours(host).intersection(hosts) for host in hosts}
        candidates = []
        while len(links) > 1:
            if owners := [host for host in links if len(links[host]) == len(links) - 1]:
                detoured = tuple(host for host in hosts if host not in links)
                candidates.append(self._slices(hosts, owners, detoured, speeds))
                if len(owners) == len(links):
                    break
            loner = min(links, key=lambda host: len(links[host]))
            for other in links.pop(loner):
                links[other].discard(loner)
        return min(candidates, key=lambda route: route.cost, default=None)

    def _slices(
        self,
        hosts: tuple[str, ...],
        owners: list[str],
        detoured: tuple[str, ...],
        speeds: Mapping[str, float],
    ) -> Route:
        known, fan = self._hosts.by_id, len(hosts) - 2
        forwarded = 2 * len(detoured)  # payloads that leave the controller: parts, and results
        floors = {host: 1.0 + forwarded * known[host].is_local for host in hosts}
        shares = _fill(owners, floors, speeds, fan)
        loads = {host: floors[host] + fan * shares.get(host, 0.0) for host in hosts}
        cost = max(load / speeds[node] for node, load in (*loads.items(), (CONTROLLER, forwarded)))
        found = self._hosts.bandwidths
        round_trip_s = max(
            (found[host] if host in found else known[host]).round_trip_s for host in hosts
        )
        round_trip_s += max((known[host].round_trip_s for host in detoured), default=0.0)
        return Route(shares, detoured, cost, round_trip_s, min(speeds[host] for host in hosts))


def _fill(
    owners: list[str], floors: Mapping[str, float], speeds: Mapping[str, float], fan: int
) -> dict[str, float]:
    """The shares with which all owners finish together. One too slow to help gets none."""
    if not fan:  # two hosts send the same bytes whoever owns them
        return dict.fromkeys(owners, 1 / len(owners))
    owners = sorted(owners, key=lambda host: floors[host] / speeds[host])
    while True:
        cost = (fan + sum(floors[host] for host in owners)) / sum(speeds[host] for host in owners)
        shares = {host: (cost * speeds[host] - floors[host]) / fan for host in owners}
        if shares[owners[-1]] * len(owners) >= _SMALLEST_SHARE:
            return shares
        owners.pop()
